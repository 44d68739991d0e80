"""Sees that the divisions in indices survive TVM's flattening, and that none is left in a vector's index.

What is hidden here comes back with `analysis.flattening.show_divisions`.
"""

from __future__ import annotations

from tvm import s_tir, tirx
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import Expr, find, loads, rewrite, variables
from snaplight.analysis.flattening import hide_divisions

_DIVISIONS = tirx.FloorDiv, tirx.FloorMod


def hide_row_positions(body: tirx.Stmt) -> tirx.Stmt:
    """Where vectors do not divide a fused row, TVM rejoins its indices only if their dividend is opaque."""

    def hide(realize: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
        if not isinstance(realize.predicate, tirx.LT):
            return realize
        position = realize.predicate.a
        hidden = hide_divisions(tirx.FloorDiv(position, tirx.IntImm(position.ty, 1)))
        return rewrite(
            realize,
            _DIVISIONS,
            lambda one: type(one)(hidden, one.b) if structural_equal(one.a, position) else one,
        )

    return rewrite(
        body, tirx.For, lambda loop: rewrite(loop, s_tir.SBlockRealize, hide) if _is_vector(loop) else loop
    )


def hide_offset_divisions(body: tirx.Stmt) -> tirx.Stmt:
    """The others stay in view, since flattening must see them to rejoin a fused loop's indices."""
    return rewrite(body, _DIVISIONS, lambda one: hide_divisions(one) if _may_lose_offset(one.a) else one)


def keep_gathers_scalar(body: tirx.Stmt) -> tirx.Stmt:
    """HVX cannot divide or gather, and LLVM 22 may crash as it takes such a vector apart."""

    def check(loop: tirx.For) -> tirx.For:
        if not _is_vector(loop):
            return loop
        indices = [one for at in (*loads(loop), *find(loop, tirx.BufferStore)) for one in at.indices]
        if loop.loop_var not in variables(find(indices, _DIVISIONS)):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return rewrite(body, tirx.For, check)


def _is_vector(loop: tirx.For) -> bool:
    return loop.kind == tirx.ForKind.VECTORIZED


def _may_lose_offset(dividend: Expr) -> bool:
    """Whether it may run backwards, or adds a constant to a quotient or a remainder."""
    if find(dividend, tirx.Sub) or any(one.value < 0 for one in find(dividend, tirx.IntImm)):
        return True
    sums = (one for one in find(dividend, tirx.Add) if tirx.IntImm in (type(one.a), type(one.b)))
    return any(find(one, _DIVISIONS) for one in sums)
