"""Pads, reshapes and concats, in forms that fusion can follow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tvm import ir, relax, te, tirx
from tvm.relax import op
from tvm.sym import Analyzer

from snaplight.analysis.expressions import flatten, is_constant, unflatten
from snaplight.graph.legalizing.base import stock

MOST_SYMBOLIC_PARTS = 3


def legalize_pad(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form reflects only once, and on every axis, which hides that the channels stay in place."""
    if call.attrs.pad_mode != "reflect" or not isinstance(call.ty.shape, relax.ShapeExpr):
        return stock(builder, call)
    widths = [int(width) for width in call.attrs.pad_width]
    margins = list(zip(widths[::2], widths[1::2], strict=True))

    def reflected(at: ir.Expr, extent: ir.Expr, margin: tuple[int, int]) -> ir.Expr:
        if not any(margin):
            return at
        period = tirx.max(2 * (extent - 1), 1)
        phase = (at + -margin[0] % period) % period
        return tirx.min(phase, period - phase)

    def compute(source: te.Tensor) -> te.Tensor:
        shape = [extent + sum(margin) for extent, margin in zip(source.shape, margins, strict=True)]
        return te.compute(shape, lambda *at: source[tuple(map(reflected, at, source.shape, margins))])

    return builder.call_te(compute, call.args[0], primfunc_name_hint="pad")


def legalize_reshape(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form goes through one position for all axes. This one keeps apart those that do not mix."""
    if not all(isinstance(getattr(one.ty, "shape", None), relax.ShapeExpr) for one in (call.args[0], call)):
        return stock(builder, call)
    runs = _equal_runs(list(call.args[0].ty.shape.values), list(call.ty.shape.values))
    if runs is None:
        return stock(builder, call)

    def compute(source: te.Tensor, shape: Sequence[ir.Expr]) -> te.Tensor:
        def element(*at: ir.Expr) -> ir.Expr:
            parts = (unflatten(flatten(at[new], shape[new]), list(source.shape)[old]) for old, new in runs)
            return source[tuple(position for part in parts for position in part)]

        shape = list(shape)
        return te.compute(shape, lambda *at: element(*at))

    return builder.call_te(compute, call.args[0], list(call.ty.shape.values), primfunc_name_hint="reshape")


def _equal_runs(old: list[ir.Expr], new: list[ir.Expr]) -> list[tuple[slice, slice]] | None:
    """The shortest runs of axes that hold the same elements on both sides."""
    if not old or not new or any(is_constant(extent, 0) for extent in old):
        return None
    analyzer, cuts = Analyzer(), [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        ours, theirs = old[cuts[-1][0] : i], new[cuts[-1][1] : j]
        if ours and theirs and analyzer.can_prove_equal(math.prod(ours), math.prod(theirs)):
            cuts.append((i, j))
    cuts.append((len(old), len(new)))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def legalize_concat(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """Along a symbolic axis, one kernel would take every part. A tree of concats keeps the arguments few."""
    parts, shape, axis = list(getattr(call.args[0], "fields", [])), call.ty.shape, call.attrs.axis
    if len(parts) <= MOST_SYMBOLIC_PARTS or axis is None or not isinstance(shape, relax.ShapeExpr):
        return stock(builder, call)
    if isinstance(shape.values[int(axis)], tirx.IntImm):
        return stock(builder, call)
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    joined = [
        builder.emit(legalize_concat(builder, builder.normalize(op.concat(one, axis)))) for one in halves
    ]
    return stock(builder, builder.normalize(op.concat(joined, axis)))
