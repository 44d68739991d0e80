"""Restates the operations that TVM would print in a form that OpenCL C lacks, or reads another way."""

from __future__ import annotations

from tvm import ir, tirx

from snaplight.analysis.expressions import Expr, cast, dtype_of, rewrite

# TVM has no OpenCL rule for these, and gives them C's names, such as `tanf`.
_UNLISTED = (
    "tan",
    "acos",
    "asin",
    "atan",
    "acosh",
    "asinh",
    "atanh",
    "log1p",
    "atan2",
    "hypot",
    "copysign",
    "nextafter",
)
_NARROW = ("int8", "uint8", "int16", "uint16")
_MAY_WRAP = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.LShift, tirx.BitwiseNot)
_END_IN_SELECT = (tirx.FloorDiv, tirx.FloorMod, tirx.Select)


def with_opencl_builtins(body: tirx.Stmt) -> tirx.Stmt:
    body = rewrite(body, ir.Call, _by_its_own_name)
    body = rewrite(body, (tirx.Min, tirx.Max), _defined_for_infinities)
    return rewrite(body, _MAY_WRAP + _END_IN_SELECT, _in_32_bits)


def _by_its_own_name(call: ir.Call) -> Expr:
    name = getattr(call.op, "name", "").rpartition(".")[2]
    return tirx.call_pure_extern(dtype_of(call), name, *call.args) if name in _UNLISTED else call


def _defined_for_infinities(step: tirx.Min | tirx.Max) -> Expr:
    """OpenCL's `min` and `max` are undefined for an infinity, which every masked softmax has."""
    if not dtype_of(step).startswith("float"):
        return step
    name = "fmin" if isinstance(step, tirx.Min) else "fmax"
    return tirx.call_pure_extern(dtype_of(step), name, step.a, step.b)


def _in_32_bits(step: Expr) -> Expr:
    """C widens narrow operands and leaves the result wide: it does not wrap, and `select` is ambiguous."""
    dtype, by, lanes = dtype_of(step).partition("x")
    if dtype not in _NARROW:
        return step
    wide = f"{'uint32' if dtype.startswith('u') else 'int32'}{by}{lanes}"
    if isinstance(step, tirx.Select):
        result = tirx.Select(step.condition, cast(step.true_value, wide), cast(step.false_value, wide))
    elif isinstance(step, tirx.BitwiseNot):
        result = tirx.BitwiseNot(cast(step.a, wide))
    else:
        result = type(step)(cast(step.a, wide), cast(step.b, wide))
    return cast(result, dtype_of(step))
