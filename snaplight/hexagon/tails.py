"""Keeps a vector loop vectorised when its split does not divide the extent."""

from __future__ import annotations

from tvm import tirx
from tvm.sym import Analyzer

from snaplight.analysis.expressions import rewrite, substitute, variables


def split_tails(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM makes every step of a guarded vector loop scalar. Whole steps and the last need no guard."""
    return func.with_body(rewrite(func.body, tirx.For, _split))


def _split(loop: tirx.For) -> tirx.Stmt:
    guard, lane = loop.body, loop.loop_var
    if loop.kind != tirx.ForKind.VECTORIZED or not isinstance(guard, tirx.IfThenElse):
        return loop
    if guard.else_case is not None or not isinstance(guard.condition, tirx.LT):
        return loop
    analyzer, lanes = Analyzer(), loop.extent.value
    left = analyzer.simplify(guard.condition.b - guard.condition.a + lane)  # the guard is `lane < left`
    tail = analyzer.simplify(left % lanes)
    if lane in variables(left) or not isinstance(tail, tirx.IntImm):
        return loop

    def vector(count: int) -> tirx.Stmt:
        if count <= 1:  # TVM has no vector of one lane
            return substitute(guard.then_case, {lane: 0}) if count else tirx.Evaluate(0)
        own = tirx.Var(lane.name, lane.ty)
        body = substitute(guard.then_case, {lane: own})
        return tirx.For(own, loop.min, tirx.const(count, lane.ty), loop.kind, body)

    return tirx.IfThenElse(left >= lanes, vector(lanes), tirx.IfThenElse(left > 0, vector(tail.value), None))
