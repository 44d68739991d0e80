"""Keeps floating-point constants exact in generated code.

Works around TVM, which prints seven digits of each: 12582912 becomes 12582910.
"""

from __future__ import annotations

import math

import numpy as np
from tvm import tirx

from snaplight.analysis.expressions import Expr, dtype_of, rewrite

_FROM_BITS = {"float32": ("as_float", "int32"), "float64": ("as_double", "int64")}


def with_exact_constants(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(body, tirx.FloatImm, _exact)


def _exact(constant: tirx.FloatImm) -> Expr:
    dtype = dtype_of(constant)
    # OpenCL's INFINITY and NAN are floats, which no overload takes beside a double.
    has_its_type = dtype != "float64" or math.isfinite(constant.value)
    if dtype not in _FROM_BITS or (has_its_type and float(f"{constant.value:e}") == constant.value):
        return constant
    value, (function, bits) = np.array(constant.value, dtype), _FROM_BITS[dtype]
    return tirx.call_pure_extern(dtype, function, tirx.IntImm(bits, value.view(bits).item()))
