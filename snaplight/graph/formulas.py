"""Turns TIR's integer expressions into a launch plan's formulas."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tvm import ir, tirx

from snaplight.analysis.expressions import dtype_of, is_call
from snaplight.runtime.formulas import Extent, combine


class NoFormula(Exception):
    """The expression is not integer arithmetic on known sizes."""


def negated(condition: Extent) -> Extent:
    return combine("==", condition, 0)


def _chosen(condition: Extent, then: Extent, otherwise: Extent) -> Extent:
    return combine("+", combine("*", condition, then), combine("*", negated(condition), otherwise))


_OPERATORS = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.Mul: "*",
    tirx.FloorDiv: "//",
    tirx.FloorMod: "%",
    tirx.Min: "min",
    tirx.Max: "max",
    tirx.LE: "<=",
    tirx.EQ: "==",
    tirx.And: "min",
    tirx.Or: "max",
}
_SHIFTS = {tirx.LShift: "*", tirx.RShift: "//"}


def _truncated(left: Extent, right: Extent) -> Extent:
    """C's quotient, for a positive divisor."""
    rounded_up = combine("*", combine("<=", left, -1), combine("-", right, 1))
    return combine("//", combine("+", left, rounded_up), right)


_DERIVED: dict[type, Callable[[Extent, Extent], Extent]] = {
    tirx.GE: lambda left, right: combine("<=", right, left),
    tirx.LT: lambda left, right: combine("<=", combine("+", left, 1), right),
    tirx.GT: lambda left, right: combine("<=", combine("+", right, 1), left),
    tirx.NE: lambda left, right: negated(combine("==", left, right)),
    tirx.Div: _truncated,
    tirx.Mod: lambda left, right: combine("-", left, combine("*", _truncated(left, right), right)),
}


def formula_of(expr: ir.Expr, values: Mapping[ir.Var, Any]) -> Extent:
    """`values` gives each variable's own formula."""

    def convert(node: ir.Expr) -> Extent:
        if not ir.is_prim_expr(node) or "float" in dtype_of(node):
            raise NoFormula(node)
        if isinstance(node, tirx.IntImm):
            return int(node.value)
        if isinstance(node, ir.Var) and node in values:
            return values[node]
        if isinstance(node, tirx.Cast) and dtype_of(node) in ("int32", "int64"):
            if is_call(node.value, "ceil") and is_call(node.value.args[0], "log2"):  # a sort's rounds
                real = node.value.args[0].args[0]
                return combine("log", convert(real.value if isinstance(real, tirx.Cast) else real), 2)
            return convert(node.value)
        if type(node) in _SHIFTS and isinstance(node.b, tirx.IntImm):
            return combine(_SHIFTS[type(node)], convert(node.a), 1 << node.b.value)
        if type(node) in _OPERATORS:
            return combine(_OPERATORS[type(node)], convert(node.a), convert(node.b))
        if type(node) in _DERIVED:
            return _DERIVED[type(node)](convert(node.a), convert(node.b))
        if isinstance(node, tirx.Not):
            return negated(convert(node.a))
        if isinstance(node, tirx.Select):
            return _chosen(*map(convert, (node.condition, node.true_value, node.false_value)))
        if is_call(node, "if_then_else"):
            return _chosen(*map(convert, node.args))
        raise NoFormula(node)

    return convert(expr)
