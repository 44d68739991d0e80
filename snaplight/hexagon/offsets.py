"""Picks the divisions that `analysis.flattening` must hide on Hexagon.

The others stay in view: only as it flattens does TVM see that the indices of a fused loop form one vector.
"""

from __future__ import annotations

from tvm import tirx

from snaplight.analysis.expressions import Expr, find, rewrite
from snaplight.analysis.flattening import hide_divisions

_DIVISIONS = tirx.FloorDiv, tirx.FloorMod


def hide_offset_divisions(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(body, _DIVISIONS, lambda one: hide_divisions(one) if _may_lose_offset(one.a) else one)


def _may_lose_offset(dividend: Expr) -> bool:
    """Whether it may run backwards, or adds a constant to a quotient or a remainder."""
    if find(dividend, tirx.Sub) or any(one.value < 0 for one in find(dividend, tirx.IntImm)):
        return True
    sums = (one for one in find(dividend, tirx.Add) if tirx.IntImm in (type(one.a), type(one.b)))
    return any(find(one, _DIVISIONS) for one in sums)
