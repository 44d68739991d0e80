"""Drops the padding tests that the sampler's zero border makes needless."""

from __future__ import annotations

from collections.abc import Collection

from tvm import ir, tirx
from tvm.sym import Analyzer

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    Node,
    all_of,
    cast,
    conjuncts,
    dtype_of,
    is_call,
    is_constant,
    rewrite,
)
from snaplight.texture.scopes import image_axes


def drop_border_guards(root: Node, textures: Collection[Buffer]) -> Node:
    """In `if_then_else(tests, texture[indices], 0)`, drop each test that fails only outside the image."""
    analyzer = Analyzer()

    def drop(call: ir.Call) -> Expr:
        if not is_call(call, "if_then_else") or not is_constant(call.args[2], 0):
            return call
        at = call.args[1]
        while isinstance(at, tirx.Cast):
            at = at.value
        if not isinstance(at, ir.TensorLoad) or at.source not in textures:
            return call
        margins = []
        for axis in image_axes(len(at.indices), at.source.scope()).bordered:
            margins += [
                at.indices[axis],
                cast(at.source.shape[axis], dtype_of(at.indices[axis])) - 1 - at.indices[axis],
            ]
        needed = all_of(test for test in conjuncts(call.args[0]) if not _is_free(test, margins, analyzer))
        return call.args[1] if needed is None else tirx.if_then_else(needed, call.args[1], call.args[2])

    return rewrite(root, ir.Call, drop)


def _is_free(test: Expr, margins: list[Expr], analyzer: Analyzer) -> bool:
    """Whether one of `margins` is negative wherever `test` fails."""
    if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE) or not dtype_of(test.a).startswith("int"):
        return False
    slack = test.b - test.a if isinstance(test, tirx.LT | tirx.LE) else test.a - test.b
    if isinstance(test, tirx.LT | tirx.GT):
        slack -= 1
    gaps = (analyzer.canonical_simplify(cast(margin, dtype_of(slack)) - slack) for margin in margins)
    return any(isinstance(gap, tirx.IntImm) and gap.value <= 0 for gap in gaps)
