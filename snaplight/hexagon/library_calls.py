"""Decides which work goes to the C library."""

from __future__ import annotations

from tvm import ir, tirx

from snaplight.analysis.expressions import cast, dtype_of, is_call, rewrite
from snaplight.hexagon import instructions as hvx
from snaplight.targets import HVX_BYTES

_ONLY_IN_LIBM = ("erf", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh", "log1p", "hypot", "fmod")
# TVM would write these out with several copies of the argument, so that a chain of them never compiles.
_REPEATING = ("tanh", "tan", "sinh", "cosh")


def keep_vector_copies(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """LLVM would turn a loop that copies or fills vectors into `memmove` or `memset`, which are scalar.

    TVM cannot switch that off. LLVM does not look through `vassign`, which moves a register to another.
    """

    def hide(store: tirx.BufferStore) -> tirx.Stmt:
        value = store.value
        moves = isinstance(value, ir.TensorLoad | tirx.Broadcast | tirx.Select)
        if not (moves or is_call(value, "if_then_else") or is_call(value, "reinterpret")):
            return store
        if store.buffer.scope() == "local" or not _fills_a_vector(value):
            return store
        moved = hvx.call("vassign", tirx.reinterpret(hvx.VECTOR, value))
        return tirx.BufferStore(store.buffer, tirx.reinterpret(dtype_of(value), moved), store.indices)

    return func.with_body(rewrite(func.body, tirx.BufferStore, hide))


def _fills_a_vector(value: ir.Expr) -> bool:
    dtype = value.ty.dtype
    return dtype.bits * dtype.lanes == 8 * HVX_BYTES and not dtype_of(value).startswith("bool")


def call_library_maths(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The C library has no float16 functions, so those are widened."""

    def call_library(call: ir.Call) -> ir.Expr:
        name = next((name for name in (*_ONLY_IN_LIBM, *_REPEATING) if is_call(call, name)), None)
        if name is None or dtype_of(call) not in ("float16", "float32", "float64"):
            return call
        dtype, suffix = ("float64", "") if dtype_of(call) == "float64" else ("float32", "f")
        result = tirx.call_pure_extern(dtype, name + suffix, *(cast(one, dtype) for one in call.args))
        return cast(result, dtype_of(call))

    return func.with_body(rewrite(func.body, ir.Call, call_library))
