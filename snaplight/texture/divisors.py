"""Says in the code itself that a divisor which is made of sizes is not negative.

Works around TVM, whose region analysis also explores a negative divisor, and there can divide by zero.
"""

from __future__ import annotations

from tvm import tirx
from tvm.sym import Analyzer

from snaplight.analysis.expressions import Expr, dtype_of, rewrite
from snaplight.analysis.extents import size_range, sizes_in


def with_unsigned_divisors(func: tirx.PrimFunc) -> tirx.PrimFunc:
    sizes = sizes_in([list(param.shape) for param in func.params if tirx.is_buffer_var(param)])
    unaware, aware = Analyzer(), Analyzer()
    for size in sizes:
        aware.bind(size, size_range(size))

    def stated(division: tirx.FloorDiv | tirx.FloorMod) -> Expr:
        divisor = division.b
        if not dtype_of(divisor).startswith("int") or not sizes_in(divisor):
            return division
        if unaware.const_int_bound(divisor).min_value < 0 <= aware.const_int_bound(divisor).min_value:
            return type(division)(division.a, tirx.Max(divisor, tirx.const(0, divisor.ty)))
        return division

    return func.with_body(rewrite(func.body, (tirx.FloorDiv, tirx.FloorMod), stated)) if sizes else func
