"""Narrows the products of a conv or matmul to float16, where its factors are stored so."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tvm import tirx
from tvm.ir import prim

from snaplight.analysis.expressions import (
    Expr,
    cast,
    dtype_of,
    is_call,
)
from snaplight.analysis.widths import FLOAT16_MAX


def in_float16(value: Expr) -> Expr | None:
    """A product of loads without the widening of its factors, if they are all stored as float16."""
    if isinstance(value, tirx.Cast):
        return (
            cast(value.value, "float16")
            if dtype_of(value.value) == "float16" or _is_code(value.value)
            else None
        )
    if isinstance(value, tirx.FloatImm):
        return tirx.const(value.value, "float16") if abs(value.value) <= FLOAT16_MAX else None
    remake: Callable[..., Expr]
    if isinstance(value, tirx.Mul | tirx.Sub):
        operands, remake = (value.a, value.b), type(value)
    elif is_call(value, "if_then_else"):
        operands, remake = value.args[1:], functools.partial(tirx.if_then_else, value.args[0])
    else:
        return None
    halves = [in_float16(one) for one in operands]
    return None if any(half is None for half in halves) else remake(*halves)


def _is_code(value: Expr) -> bool:
    """Whether it is an integer of at most a byte and a sign, as in quantised weights."""
    if isinstance(value, tirx.Cast):
        return "int" in dtype_of(value) and _is_code(value.value)
    if isinstance(value, tirx.Add | tirx.Sub):
        return _is_code(value.a) and _is_code(value.b)
    if isinstance(value, prim.BitwiseAnd):
        return any(isinstance(mask, tirx.IntImm) and 0 <= mask.value < 256 for mask in (value.a, value.b))
    return dtype_of(value) in ("int8", "uint8") or (isinstance(value, tirx.IntImm) and abs(value.value) < 256)
