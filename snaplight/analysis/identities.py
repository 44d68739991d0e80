"""Gives float maxima and minima their true identities."""

from __future__ import annotations

import math

from tvm import ir, s_tir, tirx

from snaplight.analysis.expressions import dtype_of, find, rewrite


def with_infinite_identities(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM starts a maximum from the lowest finite value, and pads a pool with it, which loses infinities."""
    starts = find([block.init for block in find(func.body, s_tir.SBlock)], tirx.FloatImm)
    ends = {one.value for one in starts if abs(one.value) == tirx.max_value(dtype_of(one)).value}

    def infinite(constant: tirx.FloatImm) -> ir.Expr:
        if constant.value not in ends:
            return constant
        return tirx.FloatImm(dtype_of(constant), math.copysign(math.inf, constant.value))

    return func.with_body(rewrite(func.body, tirx.FloatImm, infinite)) if ends else func
