"""Restates the operations that TVM would print as calls which OpenCL C does not have."""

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


def with_opencl_builtins(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(
        rewrite(body, ir.Call, _by_its_own_name), (tirx.FloorDiv, tirx.FloorMod, tirx.Select), _in_int32
    )


def _by_its_own_name(call: ir.Call) -> Expr:
    name = getattr(call.op, "name", "").rpartition(".")[2]
    return tirx.call_pure_extern(dtype_of(call), name, *call.args) if name in _UNLISTED else call


def _in_int32(step: Expr) -> Expr:
    """All three end in `select`, which is ambiguous once C has widened only one of its sides."""
    dtype, by, lanes = dtype_of(step).partition("x")
    if dtype not in _NARROW:
        return step
    wide = f"int32{by}{lanes}"
    if isinstance(step, tirx.Select):
        return cast(
            tirx.Select(step.condition, cast(step.true_value, wide), cast(step.false_value, wide)),
            dtype_of(step),
        )
    return cast(type(step)(cast(step.a, wide), cast(step.b, wide)), dtype_of(step))
