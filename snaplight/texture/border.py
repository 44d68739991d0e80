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
    load,
    rewrite,
)
from snaplight.texture.flat import inner_edges
from snaplight.texture.scopes import image_axes

FAR_OUTSIDE = -(1 << 16)  # an index that no layer's position in a flat image brings back inside


def drop_border_guards(root: Node, textures: Collection[Buffer], flat_side: int | None = None) -> Node:
    """In `if_then_else(tests, texture[indices], 0)`, drop each test that fails only outside the image.

    With `flat_side`, the textures are flat. A test at the edge between two layers then moves the index
    outside instead, which takes no branch.
    """
    analyzer = Analyzer()

    def drop(call: ir.Call) -> Expr:
        if not is_call(call, "if_then_else") or not is_constant(call.args[2], 0):
            return call
        at = call.args[1]
        while isinstance(at, tirx.Cast):
            at = at.value
        if not isinstance(at, ir.TensorLoad) or at.source not in textures:
            return call
        tests, indices = conjuncts(call.args[0]), list(at.indices)
        for axis in image_axes(len(indices), at.source.scope()).bordered:
            position, moved = _without_moves(indices[axis]), indices[axis]
            margins = [position, cast(at.source.shape[axis], dtype_of(position)) - 1 - position]
            free = {test: None for test in tests if _is_free(test, margins, analyzer)}
            tests = [test for test in tests if test not in free]
            if free and flat_side and axis in inner_edges(at.source, flat_side):
                stay, leave = (tirx.const(n, dtype_of(position)) for n in (0, FAR_OUTSIDE))
                # Capped first, or a read that is far past the end would come back inside.
                capped = tirx.Min(moved, cast(at.source.shape[axis], dtype_of(position)))
                indices[axis] = tirx.Add(capped, tirx.Select(all_of(free), stay, leave))
        value = rewrite(
            call.args[1], ir.TensorLoad, lambda one: load(at.source, indices) if one.same_as(at) else one
        )
        return value if (needed := all_of(tests)) is None else tirx.if_then_else(needed, value, call.args[2])

    return rewrite(root, ir.Call, drop)


def _without_moves(position: Expr) -> Expr:
    """The index as it was before the tests of an inner guard moved it."""
    while isinstance(position, tirx.Add) and isinstance(position.b, tirx.Select):
        if not is_constant(position.b.false_value, FAR_OUTSIDE):
            break
        position = position.a.a
    return position


def _is_free(test: Expr, margins: list[Expr], analyzer: Analyzer) -> bool:
    """Whether one of `margins` is negative wherever `test` fails."""
    if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE) or not dtype_of(test.a).startswith("int"):
        return False
    slack = test.b - test.a if isinstance(test, tirx.LT | tirx.LE) else test.a - test.b
    if isinstance(test, tirx.LT | tirx.GT):
        slack -= 1
    gaps = (analyzer.canonical_simplify(cast(margin, dtype_of(slack)) - slack) for margin in margins)
    return any(isinstance(gap, tirx.IntImm) and gap.value <= 0 for gap in gaps)
