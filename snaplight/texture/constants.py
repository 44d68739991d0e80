"""Keeps each constant's value and type in generated code.

Works around TVM, which prints seven digits of a float, so that 12582912 becomes 12582910, and gives some
integers the type `long long`, which OpenCL C reserves.
"""

from __future__ import annotations

import math

import numpy as np
from tvm import tirx

from snaplight.analysis.expressions import Expr, dtype_of, rewrite

_FROM_BITS = {
    "float16": ("as_half", "int16"),
    "float32": ("as_float", "int32"),
    "float64": ("as_double", "int64"),
    "uint64": ("as_ulong", "int64"),
}
_SIGN_BITS = {"int32": 31, "int64": 63}


def with_exact_constants(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(rewrite(body, tirx.FloatImm, _exact_float), tirx.IntImm, _exact_integer)


def _exact_float(constant: tirx.FloatImm) -> Expr:
    dtype = dtype_of(constant)
    if not math.isfinite(constant.value):
        # OpenCL's INFINITY and NAN are floats, which no overload takes beside a half or a double.
        is_kept = dtype == "float32"
    else:
        is_kept = dtype == "float16" or float(f"{constant.value:e}") == constant.value
    return constant if is_kept or dtype not in _FROM_BITS else _from_bits(constant)


def _exact_integer(constant: tirx.IntImm) -> Expr:
    dtype = dtype_of(constant)
    if dtype == "uint64":
        return _from_bits(constant)
    # C has no literal for the least integer: it negates one of the next wider type.
    if dtype in _SIGN_BITS and constant.value == -(1 << _SIGN_BITS[dtype]):
        return tirx.LShift(tirx.IntImm(dtype, 1), tirx.IntImm(dtype, _SIGN_BITS[dtype]))
    return constant


def _from_bits(constant: tirx.FloatImm | tirx.IntImm) -> Expr:
    dtype = dtype_of(constant)
    function, bits = _FROM_BITS[dtype]
    pattern = tirx.IntImm(bits, np.array(constant.value, dtype).view(bits).item())
    return tirx.call_pure_extern(dtype, function, _exact_integer(pattern))
