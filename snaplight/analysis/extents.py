"""Extents that are known only at run time, in a form that code written for integers can carry."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from tvm import ir, tirx
from tvm.sym import Analyzer
from tvm_ffi import structural_equal, structural_map, structural_walk

INT32_MAX = 2**31 - 1
BOUNDS = "tir_var_upper_bound"  # TVM's attribute of a function, by a variable's name
NOMINAL = 128  # the size that an unbounded variable is planned for


class SymbolicExtent(int):
    """To Python it is its bound, which plans and storage go by. To TVM it is its `length`.

    It equals only an extent of the same length. Sums, products, and subtracting or dividing by a number
    keep the length. Order comparisons, `min` and `int` go by the bound. Other arithmetic is an error.
    """

    length: ir.Expr  # int32

    def __new__(cls, bound: int, length: ir.Expr) -> SymbolicExtent:
        made = super().__new__(cls, bound)
        made.length = length
        return made

    def __tvm_ffi_object__(self) -> ir.Expr:
        return self.length

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SymbolicExtent):
            return False
        return structural_equal(self.length, other.length) or Analyzer().can_prove_equal(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __add__(self, other: Any) -> Any:
        return self._with(operator.add, other, 0)

    def __sub__(self, other: Any) -> Any:
        return self._with(operator.sub, other, 0)

    def __mul__(self, other: Any) -> Any:
        return self._with(operator.mul, other, 1)

    def __floordiv__(self, other: Any) -> Any:
        return self._with(operator.floordiv, other, 1)

    def __mod__(self, other: int) -> int:
        """The largest remainder, so that no test takes the length for a multiple."""
        return other - 1

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the result would have no bound: use `int` for planning, or `length` in TIR")

    __radd__, __rmul__ = __add__, __mul__
    __neg__ = __rsub__ = __rfloordiv__ = __rmod__ = _refuse

    def _with(self, operation: Callable[[Any, Any], Any], other: Any, neutral: int) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        if isinstance(other, SymbolicExtent) and operation in (operator.sub, operator.floordiv):
            self._refuse()
        if other == neutral:
            return self
        return SymbolicExtent(operation(int(self), int(other)), operation(self.length, other))


def extent_of(length: ir.Expr) -> int:
    if isinstance(length, tirx.IntImm):
        return length.value
    length, analyzer = _in_int32(length), Analyzer()
    for size in unbounded_sizes_in(length):
        analyzer.bind(size, size_range(size, NOMINAL + 1))
    # At least 2, or it would pass for an axis of one point.
    return SymbolicExtent(max(2, analyzer.const_int_bound(length).max_value), length)


def bounded_size(size: ir.Var, bound: int) -> ir.Expr:
    """A size that carries its range, so that every analysis knows it, and divisions by it need no sign."""
    return tirx.Max(tirx.Min(size, tirx.const(bound, "int32")), tirx.const(0, "int32"))


def _is_bounded_size(expr: tirx.Max) -> bool:
    return isinstance(expr.a, tirx.Min) and isinstance(expr.a.a, ir.Var) and isinstance(expr.a.b, tirx.IntImm)


def _at_bound(expr: tirx.Max) -> ir.Expr:
    return expr.a.b if _is_bounded_size(expr) else expr


def _without_bound(expr: tirx.Max) -> ir.Expr:
    return tirx.Max(expr.a.a, expr.b) if _is_bounded_size(expr) else expr


def is_symbolic(*extents: int) -> bool:
    return any(isinstance(extent, SymbolicExtent) for extent in extents)


def ceil_div(extent: int, size: int) -> int:
    count = (extent + (size - 1)) // size
    if isinstance(count, SymbolicExtent) and Analyzer().const_int_bound(count.length).max_value <= 1:
        # TVM misplaces stages under a symbolic loop that it can prove runs once, so the bounds are left out.
        return SymbolicExtent(int(count), structural_map(count.length, (tirx.Max, _without_bound)))
    return count


def sizes_in(root: Any) -> list[ir.Var]:
    """The scalar variables under `root`, in order."""
    found: dict[ir.Var, None] = {}
    structural_walk(root, (ir.Var, lambda var: found.setdefault(var) if ir.is_prim_var(var) else None))
    return list(found)


def unbounded_sizes_in(root: Any) -> list[ir.Var]:
    return sizes_in(structural_map(root, (tirx.Max, _at_bound)))


def size_range(size: ir.Var, end: int = INT32_MAX) -> ir.Range:
    return ir.Range(tirx.const(0, size.ty), tirx.const(end, size.ty))


def _in_int32(length: ir.Expr) -> ir.Expr:
    def narrow(node: ir.Expr) -> ir.Expr:
        if isinstance(node, tirx.Cast):
            return node.value
        if isinstance(node, tirx.IntImm):
            return tirx.IntImm("int32", min(node.value, INT32_MAX))
        if isinstance(node, ir.Var):
            return node if node.ty == ir.PrimType("int32") else tirx.Cast("int32", node)
        return type(node)(node.a, node.b)

    steps = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
    kinds = (*steps, tirx.Cast, tirx.IntImm, ir.Var)
    others: list[ir.Expr] = []
    structural_walk(length, (ir.Expr, lambda node: None if isinstance(node, kinds) else others.append(node)))
    return length.astype("int32") if others else structural_map(length, (kinds, narrow))
