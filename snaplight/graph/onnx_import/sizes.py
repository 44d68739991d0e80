"""Arithmetic on sizes that are known only at run time, and what their bounds say about them.

A size is a polynomial with one spelling, so `==` says that two are equal in every run. An order comparison
gives the answer that holds in every run, or raises `Unsettled`. So code that is written for integers is
either right for sizes too, or refuses them.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from tvm import ir, tirx

MOST_POINTS = 2**24  # combinations of sizes that are tried to settle one question


class Unsettled(ValueError):
    """The answer differs from run to run."""


@dataclass(eq=False)
class Variable:
    name: str
    least: int
    most: int

    @functools.cached_property
    def var(self) -> ir.Var:
        return tirx.Var(self.name, "int64")

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    """Rounded down."""

    numerator: Extent
    denominator: Extent

    def __str__(self) -> str:
        return f"({_grouped(self.numerator)} // {_grouped(self.denominator)})"


Factors: TypeAlias = tuple[Variable | Quotient, ...]
Term: TypeAlias = tuple[Factors, Any]  # the coefficient is a Fraction only in a size that was cast to float


@dataclass(frozen=True)
class Size:
    terms: tuple[Term, ...]  # highest degree first

    @staticmethod
    def of(factor: Variable | Quotient) -> Size:
        return Size((((factor,), 1),))

    def __add__(self, other: Any) -> Any:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Any) -> Any:
        return _sum((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __floor__(self) -> Any:
        return self * denominator_of(self) // denominator_of(self)

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __lt__(self, other: Any) -> bool:
        return _settle(self, "<", other, lambda difference: difference < 0)

    def __le__(self, other: Any) -> bool:
        return _settle(self, "<=", other, lambda difference: difference <= 0)

    def __gt__(self, other: Any) -> bool:
        return _settle(self, ">", other, lambda difference: difference > 0)

    def __ge__(self, other: Any) -> bool:
        return _settle(self, ">=", other, lambda difference: difference >= 0)

    def __bool__(self) -> bool:
        return not equals(self, 0)

    def __index__(self) -> int:
        raise Unsettled(f"the size {self} must be fixed here")

    def __repr__(self) -> str:
        parts = (
            " * ".join([str(n)] * (n != 1 or not factors) + list(map(str, factors)))
            for factors, n in self.terms
        )
        return " + ".join(parts).replace("+ -", "- ").replace("- 1 * ", "- ")


Extent: TypeAlias = int | Size
_IN_SCOPE: ContextVar[Sequence[Variable]] = ContextVar("variables", default=())


@contextlib.contextmanager
def in_scope(variables: Sequence[Variable]) -> Iterator[None]:
    """Within this, `from_tir` knows the variables."""
    token = _IN_SCOPE.set(variables)
    try:
        yield
    finally:
        _IN_SCOPE.reset(token)


_OPERATORS = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
}


def from_tir(expr: ir.Expr) -> Extent:
    if isinstance(expr, tirx.IntImm):
        return expr.value
    if type(expr) in _OPERATORS:
        return _OPERATORS[type(expr)](from_tir(expr.a), from_tir(expr.b))
    if not isinstance(expr, ir.Var):
        raise Unsettled(f"the size {expr} is not a simple function of the inputs' sizes")
    for variable in _IN_SCOPE.get():
        if variable.var.same_as(expr):
            return Size.of(variable)
    raise ValueError("the shape of its output depends on the data")


def to_tir(extent: Extent) -> ir.Expr:
    if not isinstance(extent, Size):
        return tirx.const(int(extent), "int64")
    return _evaluate(extent, lambda variable: variable.var)


def at_bounds(extent: Extent) -> int:
    return _evaluate(extent, lambda variable: variable.most)


def is_fixed(extents: Iterable[Any]) -> bool:
    return not any(isinstance(extent, Size) for extent in extents)


def denominator_of(size: Any) -> int:
    return math.lcm(*(Fraction(n).denominator for _, n in _terms(size)))


def equals(a: Any, b: Any) -> bool:
    """Unlike `==`, False means that they differ in every run."""
    if not isinstance(difference := a - b, Size):
        return difference == 0
    values = _values(difference)
    if values.min() > 0 or values.max() < 0 or not values.any():
        return not values.any()
    raise _unsettled(a, "=", b)


def always(a: Any, b: Any) -> bool:
    """Whether `a <= b` in every run."""
    return bool(_values(b - a).min() >= 0)


def smaller(a: Any, b: Any) -> Any:
    return a if always(a, b) else b if a >= b else a


def larger(a: Any, b: Any) -> Any:
    return -smaller(-a, -b)


def require_positive(extent: Extent) -> None:
    """Raise the least value of the one variable in `extent`, as a window that must fit its input does."""
    if isinstance(extent, Size) and len(variables := _variables(extent)) == 1:
        [variable] = variables
        points = np.arange(variable.least, min(variable.most, MOST_POINTS) + 1)
        fitting = points[_evaluate(extent, lambda _: points) > 0]
        if not fitting.size:
            raise ValueError(f"its output is empty for every {variable} up to {variable.most}")
        variable.least = int(fitting[0])


def _terms(value: Any) -> tuple[Term, ...]:
    if isinstance(value, Size):
        return value.terms
    return (((), value if isinstance(value, Fraction) else operator.index(value)),) if value else ()


def _sum(terms: Iterable[Term]) -> Any:
    """A plain number if no variable is left."""
    totals: dict[Factors, Any] = defaultdict(int)
    for factors, coefficient in terms:
        totals[tuple(sorted(factors, key=str))] += coefficient
    kept = {factors: int(n) if n == int(n) else n for factors, n in totals.items() if n}
    if not any(kept):
        return kept.get((), 0)
    return Size(tuple(sorted(kept.items(), key=lambda term: (-len(term[0]), list(map(str, term[0]))))))


def _floor_divide(a: Any, b: Any) -> Any:
    if isinstance(b, Size):
        if (exact := _exact_quotient(a, b)) is not None:
            return exact
        return Size.of(Quotient(a, b)) if b > 0 else -a // -b
    if b < 0:
        return -a // -b
    # Whole multiples of the divisor leave the quotient, and common factors cancel.
    whole = _sum((factors, n // b) for factors, n in a.terms if n % b == 0 or not factors)
    if not isinstance(rest := a - whole * b, Size):
        return whole
    if (common := math.gcd(b, *(n for factors, n in rest.terms if factors))) > 1:
        return whole + _sum((factors, n // common) for factors, n in rest.terms) // (b // common)
    for factors, n in rest.terms:
        if n == 1 and len(factors) == 1 and isinstance(inner := factors[0], Quotient):
            others = rest - Size.of(inner)
            return whole + (inner.numerator + others * inner.denominator) // (inner.denominator * b)
    return whole + Size.of(Quotient(rest, b))


def _exact_quotient(a: Any, b: Size) -> Any:
    """By long division. None if there is a remainder."""
    quotient, (divisors, divisor) = 0, b.terms[0]
    while terms := _terms(a):
        factors, n = list(terms[0][0]), terms[0][1]
        if n % divisor or any(factors.count(one) < divisors.count(one) for one in divisors):
            return None
        for one in divisors:
            factors.remove(one)
        step = _sum([(tuple(factors), n // divisor)])
        quotient, a = quotient + step, a - step * b
    return quotient


def _evaluate(value: Any, value_of: Callable[[Variable], Any]) -> Any:
    def factor(one: Variable | Quotient) -> Any:
        if isinstance(one, Variable):
            return value_of(one)
        return _evaluate(one.numerator, value_of) // _evaluate(one.denominator, value_of)

    total = 0
    for factors, n in _terms(value):
        product = math.prod(map(factor, factors)) * abs(n)
        total = total + product if n > 0 else total - product
    return total


def _variables(value: Any) -> dict[Variable, bool]:
    """Each, with whether the value is linear in it."""
    found: dict[Variable, bool] = {}
    for factors, _ in _terms(value):
        for one in factors:
            if isinstance(one, Variable):
                found[one] = found.get(one, True) and factors.count(one) == 1
            else:
                found |= dict.fromkeys(_variables(one.numerator) | _variables(one.denominator), False)
    return found


def _values(value: Any) -> np.ndarray:
    """Among these are its least and its greatest. Along a variable where it is linear, those are the ends."""
    ranges = {
        one: (one.least, one.most) if linear else range(one.least, one.most + 1)
        for one, linear in _variables(value).items()
    }
    if math.prod(map(len, ranges.values())) > MOST_POINTS:
        return np.array([-np.inf, np.inf])
    grids = dict(zip(ranges, np.ix_(*(np.array(one, float) for one in ranges.values())), strict=True))
    return np.asarray(_evaluate(value * denominator_of(value), grids.__getitem__), float)


def _settle(a: Any, sign: str, b: Any, holds: Callable[[np.ndarray], np.ndarray]) -> bool:
    answers = holds(_values(a - b))
    if answers.any() != answers.all():
        raise _unsettled(a, sign, b)
    return bool(answers.all())


def _unsettled(a: Any, sign: str, b: Any) -> Unsettled:
    ranges = ", ".join(f"{one} from {one.least} to {one.most}" for one in _variables(a - b))
    return Unsettled(f"whether {a} {sign} {b} differs from run to run, with {ranges}")


def _grouped(extent: Extent) -> str:
    return f"({extent})" if " " in str(extent) else str(extent)
