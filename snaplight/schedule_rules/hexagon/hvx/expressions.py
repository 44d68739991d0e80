"""Chooses the instructions for an int32 or 8-bit expression over up to 128 lanes."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Callable

from tvm import ir, tirx
from tvm.ir.prim.expr import RShift
from tvm.sym import Analyzer

from snaplight.analysis.expressions import (
    COMPARISONS,
    Expr,
    cast,
    dtype_of,
    index,
    shape_of,
)
from snaplight.analysis.stages import Declined
from snaplight.analysis.windows import BYTES
from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.instructions import VECTOR_BYTES, WORD_BYTES, Vector
from snaplight.schedule_rules.hexagon.hvx.program import Program
from snaplight.schedule_rules.hexagon.hvx.quantizing import Rounding
from snaplight.schedule_rules.hexagon.hvx.shuffles import widened

LOW_BITS = 7  # of a multiplier that is split into two signed bytes
HIGH_PRODUCT_SHIFT = 15  # what `vmpyo` drops of a 32 by 16-bit product
TRUNCATING = "vpackeh", "vshufeh", "vpackeb", "vshuffeb"  # from words to bytes, for `_narrowed`
OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    **{kind.__name__: kind for kind in (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max)},
    **{"BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor},
    **{"LShift": operator.lshift, "RShift": operator.rshift},
}


class Lanes(abc.ABC):
    """Bytes fill one vector. Words fill up to four `parts`: by turns if `interleaved`, else 32 in a row."""

    def __init__(self, program: Program, parts: int, interleaved: bool) -> None:
        self.program, self.parts, self.interleaved = program, parts, interleaved

    @abc.abstractmethod
    def leaf(self, expr: Expr) -> list[Expr] | None:
        """The parts of an expression that is not to be taken apart: vectors of words, or scalars."""

    def byte_leaf(self, expr: Expr) -> Vector | None:
        return None

    def float_leaf(self, expr: Expr) -> list[Vector] | None:
        """The bits of a float32 tensor's elements."""
        return None

    def vectors(self, expr: Expr) -> list[Vector]:
        """The lanes as they lie in memory, unless they are interleaved words."""
        return [self.bytes(expr)] if dtype_of(expr) in BYTES else self.words(expr)

    def words(self, expr: Expr) -> list[Vector]:
        if dtype_of(expr) not in ("int32", *BYTES):
            raise Declined(f"it computes in {dtype_of(expr)}")
        if parts := self.leaf(expr):
            return [hvx.splat(part) for part in parts]
        if dtype_of(expr) in BYTES:
            return self._widened(self.bytes(expr), dtype_of(expr) == "int8")
        if isinstance(expr, tirx.Cast) and dtype_of(expr.value) == "int64":
            return self._high_product(expr.value)
        if isinstance(expr, tirx.Cast) and dtype_of(expr.value) == "float32":
            return self._rounded(Rounding.of(expr.value))
        if isinstance(expr, tirx.Cast) and dtype_of(expr.value) in BYTES and dtype_of(expr) == "int32":
            return self.words(expr.value)
        if isinstance(expr, tirx.Select) and isinstance(expr.condition, COMPARISONS):
            return self._selected(expr.condition, expr.true_value, expr.false_value)
        if isinstance(expr, RShift) and (shifts := self.leaf(expr.b)):  # a scalar saves a vector register
            names = ("vasrwv" if hvx.is_vector(one) else "vasrw" for one in shifts)
            return list(map(self.program.let, map(hvx.call, names, self.words(expr.a), shifts)))
        return self._each(_operator(expr), expr.a, expr.b)

    def bytes(self, expr: Expr) -> Vector:
        dtype = dtype_of(expr)
        if (vector := self.byte_leaf(expr)) is not None:
            return vector
        if self.leaf(expr):
            return self._narrowed(self.words(expr), *TRUNCATING)
        if isinstance(expr, ir.TensorLoad):
            return self._looked_up(expr)
        if isinstance(expr, tirx.Cast):
            return self.bytes(expr.value) if dtype_of(expr.value) in BYTES else self._cast(expr.value, dtype)
        return self.program.let(hvx.lanewise(_operator(expr), dtype, self.bytes(expr.a), self.bytes(expr.b)))

    def _each(self, combine: Callable[..., Expr], *operands: Expr) -> list[Vector]:
        return [self.program.let(combine(*one)) for one in zip(*map(self.words, operands), strict=True)]

    def _selected(self, test: Expr, chosen: Expr, other: Expr) -> list[Vector]:
        """HVX tests only for greater and for equal."""
        name = "veqw" if isinstance(test, tirx.EQ | tirx.NE) else "vgtw"
        sides = (test.b, test.a) if isinstance(test, tirx.LT | tirx.GE) else (test.a, test.b)
        values = (other, chosen) if isinstance(test, tirx.NE | tirx.LE | tirx.GE) else (chosen, other)

        def select(a: Vector, b: Vector, *choices: Vector) -> Vector:
            return hvx.call("vmux", hvx.call(name, a, b, dtype=hvx.PREDICATE), *choices)

        return self._each(select, *sides, *values)

    def _widened(self, vector: Vector, is_signed: bool) -> list[Vector]:
        if self.interleaved:
            if is_signed:
                return [vector << hvx.splat(24 - 8 * n) >> hvx.splat(24) for n in range(WORD_BYTES)]
            return [vector >> hvx.splat(8 * n) & hvx.splat(0xFF) for n in range(WORD_BYTES)]
        return widened(self.program, vector, is_signed)[: self.parts]

    def _narrowed(
        self, parts: list[Vector], *names: str, between: Callable[[Vector], Vector] | None = None
    ) -> Vector:
        """`names` are the instructions to halfwords, in a row and interleaved, then likewise to bytes."""
        to_halves, to_bytes = names[self.interleaved :: 2]
        parts = parts + parts[-1:] * (WORD_BYTES - len(parts))
        pairs = ((0, 2), (1, 3)) if self.interleaved else ((0, 1), (2, 3))
        halves = [hvx.call(to_halves, parts[second], parts[first]) for first, second in pairs]
        low, high = map(between, halves) if between else halves
        if not self.interleaved and self.parts <= 2:
            high = low = self.program.let(low)
        return self.program.let(hvx.call(to_bytes, high, low, *[0] * to_bytes.startswith("vasr")))

    def _cast(self, value: Expr, dtype: str) -> Vector:
        """Where the value is clamped to the type, the instructions that narrow it do that clamping."""
        least = -128 if dtype == "int8" else 0
        bound = Analyzer().const_int_bound(value)
        if not least <= bound.min_value <= bound.max_value < least + 256:
            return self._narrowed(self.words(value), *TRUNCATING)
        clamps = []
        while isinstance(value, tirx.Min | tirx.Max) and isinstance(value.b, tirx.IntImm):
            if not least <= value.b.value < least + 256:
                break
            clamps.append(value)
            value = value.a
        kind = "b" if dtype == "int8" else "ub"
        if (vector := self._weighted_sum(value, kind)) is None:
            vector = self._saturated(value, kind)
        for clamp in reversed(clamps):
            is_min = isinstance(clamp, tirx.Min)
            if clamp.b.value != least + 255 * is_min:
                vector = hvx.call(
                    f"vm{'in' if is_min else 'ax'}{kind}", vector, hvx.splat_bytes(clamp.b.value)
                )
        return vector

    def _saturated(self, value: Expr, kind: str) -> Vector:
        """A last `(x + c) >> 1` is done on halfwords, in one instruction for two parts."""
        between = None
        if _is_shift(value) and value.b.value == 1:
            terms, constant = _linear(value.a)
            if len(terms) == 1 and terms[0][1] == 1 and abs(constant) < 2**14:
                value, addend = terms[0][0], hvx.splat(hvx.word([constant, constant >> 8] * 2))
                between = functools.partial(hvx.call, "vavgh", addend)
        names = "vpackwh.sat", "vsatwh", f"vpackh{kind}.sat", "vsathub" if kind == "ub" else "vasrhbsat"
        return self._narrowed(self.words(value), *names, between=between)

    def _weighted_sum(self, value: Expr, kind: str) -> Vector | None:
        """`(a * m + b * n + c) >> shift` in halfwords, from the multipliers' upper and lower bits."""
        if not _is_shift(value) or not LOW_BITS <= value.b.value <= LOW_BITS + 7:
            return None
        (terms, constant), bound = _linear(value.a), Analyzer().const_int_bound(value.a)
        if not 0 < len(terms) <= 2 or max(-bound.min_value, bound.max_value) >> LOW_BITS >= 2**15 - 1:
            return None
        if not all(isinstance(one, tirx.Cast) and dtype_of(one.value) in BYTES for one, _ in terms):
            return None
        uppers = [(multiplier + 2 ** (LOW_BITS - 1)) >> LOW_BITS for _, multiplier in terms]
        if max(map(abs, uppers)) > 127:
            return None
        lowers = [
            multiplier - (upper << LOW_BITS) for (_, multiplier), upper in zip(terms, uppers, strict=True)
        ]
        inputs = []
        for term, multiplier in terms:
            is_signed, vector = dtype_of(term.value) == "int8", self.bytes(term.value)
            inputs.append(hvx.flipped(vector) if is_signed else vector)
            constant -= 128 * multiplier * is_signed
        pair = self.program.let(hvx.call("vcombine", inputs[-1], inputs[0], dtype=hvx.PAIR))

        def sums(start: int, factors: list[int]) -> list[Vector]:
            starts = tirx.Broadcast(index(hvx.word([start, start >> 8] * 2)), 2 * hvx.WORDS)
            total = hvx.call("vmpabus.acc", starts, pair, hvx.word([*factors, 0][:2] * 2), dtype=hvx.PAIR)
            return hvx.halves(self.program.let(total))

        both = zip(sums(constant >> LOW_BITS, uppers), sums(constant % 2**LOW_BITS, lowers), strict=True)
        even, odd = (hvx.call("vasrh.acc", upper, lower, LOW_BITS) for upper, lower in both)
        return self.program.let(hvx.call(f"vasrh{kind}sat", odd, even, value.b.value - LOW_BITS))

    def _high_product(self, value: Expr) -> list[Vector]:
        """`int64(a) * int16(m) >> 15`."""
        if not _is_shift(value) or value.b.value != HIGH_PRODUCT_SHIFT:
            raise Declined("it computes in int64")
        if not isinstance(value.a, tirx.Mul):
            return self.words(_from_int64(value.a) >> HIGH_PRODUCT_SHIFT)
        factor, multiplier = _from_int64(value.a.a), _from_int64(value.a.b)
        bound = Analyzer().const_int_bound(multiplier)
        if bound.min_value < -(2**15) or bound.max_value >= 2**15:
            raise Declined("it computes in int64")
        return self._each(functools.partial(hvx.call, "vmpyowh"), factor, multiplier << 16)

    def _rounded(self, rounding: Rounding) -> list[Vector]:
        parts = self.float_leaf(rounding.value)
        if not parts or not (factors := self.leaf(rounding.factor)):
            raise Declined("it computes in float32")
        return rounding.words(self.program, parts, factors[0])

    def _looked_up(self, at: ir.TensorLoad) -> Vector:
        """`vlut32` serves 32 entries of a table at a time."""
        position = at.indices[0] if shape_of(at.source) == (256,) else index(0)
        terms, constant = _linear(position)
        if len(terms) != 1 or terms[0][1] != 1 or not isinstance(terms[0][0], tirx.Cast):
            raise Declined("a read is neither contiguous nor from a table of 256 bytes")
        key = terms[0][0].value
        if dtype_of(key) not in BYTES or constant != 128 * (dtype_of(key) == "int8"):
            raise Declined("a table is not indexed by a byte")
        keys = self.program.let(hvx.flipped(self.bytes(key))) if constant else self.bytes(key)
        tables = [
            self.program.let(hvx.call("vshuffb", self.program.load(at.source, n))) for n in (0, VECTOR_BYTES)
        ]
        found = hvx.call("vlutvvb", keys, tables[0], 0)
        for segment in range(1, 8):
            found = hvx.call("vlutvvb.oracc", found, keys, tables[segment // 4], segment)
        return self.program.let(found)


def _operator(expr: Expr) -> Callable[[Expr, Expr], Expr]:
    if type(expr).__name__ not in OPERATORS:
        raise Declined(f"{type(expr).__name__} has no integer vector form here")
    return OPERATORS[type(expr).__name__]


def _is_shift(expr: Expr) -> bool:
    return isinstance(expr, RShift) and isinstance(expr.b, tirx.IntImm)


def _from_int64(expr: Expr) -> Expr:
    if isinstance(expr, tirx.IntImm) and abs(expr.value) < 2**31:
        return index(expr.value)
    if not isinstance(expr, tirx.Cast) or dtype_of(expr.value) not in ("int32", "int16", *BYTES):
        raise Declined("it computes in int64")
    return cast(expr.value, "int32")


def _linear(expr: Expr) -> tuple[list[tuple[Expr, int]], int]:
    """Terms with their coefficients, and a constant."""
    if isinstance(expr, tirx.IntImm):
        return [], expr.value
    if isinstance(expr, tirx.Add | tirx.Sub):
        sign = 1 if isinstance(expr, tirx.Add) else -1
        (left, first), (right, second) = _linear(expr.a), _linear(expr.b)
        return left + [(one, n * sign) for one, n in right], first + second * sign
    if isinstance(expr, tirx.Mul) and isinstance(expr.b, tirx.IntImm):
        terms, constant = _linear(expr.a)
        return [(one, n * expr.b.value) for one, n in terms], constant * expr.b.value
    return [(expr, 1)], 0
