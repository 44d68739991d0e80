"""Finds attention among a region's stages, however it was written, so that it becomes one kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm import ir, tirx

from snaplight.analysis.attention import find_weighted_values
from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    dimension_of,
    load,
    new_buffer,
    shape_of,
    substitute,
    variables,
)
from snaplight.analysis.extents import ceil_div, is_symbolic
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Declined, Fold, Stage, axes_for, moving, vars_of
from snaplight.graph.contractions import is_product_of_loads, spans
from snaplight.graph.region import Region, is_too_large, like_buffer, readers_of

MOST_STAGES = 32  # from one product to the other
ZERO = tirx.const(0, "float32")


def fuse_attention(region: Region, most_arguments: int) -> None:
    order, readers = {stage: n for n, stage in enumerate(region.stages)}, readers_of(region.stages)
    makers = {stage.buffer: stage for stage in region.stages if stage.fills_buffer}
    replaced: dict[Stage, list[Stage]] = {}
    for first in region.stages:
        if (
            first not in replaced
            and _is_product(first)
            and not any(one in region.weights for one in first.sources)
        ):
            with contextlib.suppress(Declined):
                members = _members(first, region, order, readers)
                if replaced.keys().isdisjoint(members) and region.arguments(members) <= most_arguments:
                    replaced |= {stage: [] for stage in members} | {
                        members[-1]: _fused(members, makers, region)
                    }
    region.replace_stages(replaced)


def _is_product(stage: Stage) -> bool:
    return stage.fold is not None and is_product_of_loads(stage.value)


def _members(
    first: Stage, region: Region, order: Mapping[Stage, int], readers: Mapping[Buffer, Sequence[Stage]]
) -> list[Stage]:
    """All that depends on the product `first`, up to the next product."""
    members, waiting = [first], {*readers[first.buffer]}
    while waiting and len(members) < MOST_STAGES:
        waiting.remove(stage := min(waiting, key=order.__getitem__))
        members.append(stage)
        if stage.buffer in region.outputs or not stage.fills_buffer:
            break
        if _is_product(stage):
            if waiting:
                break
            return members
        waiting.update(readers[stage.buffer])
    raise Declined("its scores are also used elsewhere")


def _fused(members: Sequence[Stage], makers: Mapping[Buffer, Stage], region: Region) -> list[Stage]:
    """Its operands, and four reductions over the axes of the last."""
    inlined: dict[Buffer, Stage] = {}
    sums: dict[Buffer, Stage] = {}
    for stage in members:
        (sums if stage.fold else inlined)[stage.buffer] = stage = stage.inlining(inlined)
        if is_too_large(stage):
            raise Declined("its scores take too many steps")
    last = sums.pop(members[-1].buffer)
    terms = find_weighted_values(last, sums)
    if not all(isinstance(one, ir.TensorLoad) for one in (terms.query, terms.key, terms.value)):
        raise Declined("an operand depends on the scores")
    weighted = variables([terms.query, terms.key, terms.score])
    features = [axis for axis in moving(last.axes) if axis.var not in weighted]
    if len(terms.depth) != 1 or len(features) != 1 or is_symbolic(features[0].extent):
        raise Declined("its heads are not vectors")
    if terms.value.source in region.decoders:
        raise Declined("its values are quantised weights")
    (depth,), (feature,) = terms.depth, features
    along = (terms.query, depth), (terms.key, depth), (terms.value, feature)
    dimensions = [_dimension(at, axis) for at, axis in along]
    operands = [_operand(at.source, makers) for at, _ in along]
    for (operand, _), dimension in zip(operands, dimensions, strict=True):
        region.texel_axes[operand.buffer] = dimension
    for (operand, _), (at, _) in zip(operands, along, strict=True):
        region.declared[operand.buffer] = region.declared.get(at.source, "float32")
    query, key, value = (
        load(one.buffer, at.indices) for (one, _), (at, _) in zip(operands, along, strict=True)
    )
    query_scale, key_scale, value_scale = (scale for _, scale in operands)

    rows, keys = tuple(axis for axis in last.axes if axis is not feature), terms.keys
    texel, part = Axis.new("texel", ceil_div(depth.extent, LANES)), Axis.new("part", min(LANES, depth.extent))
    product = substitute(query * key, {depth.var: texel.var * LANES + part.var})
    dots, dot = _inner(region, (*rows, keys), product, Fold((texel, part), tirx.Add, ZERO))
    score = substitute(terms.score, {terms.dot: _scaled(dot, query_scale * key_scale)})
    peaks, peak = _inner(region, rows, score, Fold((keys,), tirx.Max, tirx.const(-float("inf"), "float32")))
    masses, mass = _inner(region, rows, power := tirx.exp(score - peak), Fold((keys,), tirx.Add, ZERO))
    weight = power / mass
    if terms.zero_if_masked:
        weight = tirx.Select(tirx.isnan(weight), ZERO, weight)
    result = replace(last, value=weight * _scaled(value, value_scale), fold=Fold((keys,), tirx.Add, ZERO))
    region.texel_axes[result.buffer] = last.axes.index(feature)
    return [*(operand for operand, _ in operands), dots, peaks, masses, result]


def _dimension(at: ir.TensorLoad, axis: Axis) -> int:
    if not spans(at, axis):
        raise Declined("its heads are not vectors")
    return dimension_of(at, axis.var)


def _operand(source: Buffer, makers: Mapping[Buffer, Stage]) -> tuple[Stage, float]:
    """`source` without the constant factors on its way, which would cost a launch, and their product."""
    axes, scale = axes_for(shape_of(source)), 1.0
    value = reached = load(source, vars_of(axes))
    while (maker := makers.get(reached.source)) and not maker.fold:
        step, factor = maker.value_at(reached.indices), None
        if isinstance(step, tirx.Mul):
            step, factor = sorted((step.a, step.b), key=lambda side: isinstance(side, tirx.FloatImm))
        if not isinstance(step, ir.TensorLoad) or not isinstance(factor, tirx.FloatImm | None):
            break
        reached = step
        if factor is not None:
            value, scale = step, scale * factor.value
    return Stage.filling(like_buffer(source, "head"), axes, value), scale


def _scaled(value: Expr, scale: float) -> Expr:
    return value if scale == 1 else value * tirx.const(scale, "float32")


def _inner(region: Region, axes: Sequence[Axis], term: Expr, fold: Fold) -> tuple[Stage, Expr]:
    buffer = new_buffer("inner", [axis.extent for axis in axes], "float32")
    region.inner.add(buffer)
    return Stage.filling(buffer, axes, term, fold), load(buffer, vars_of(axes))
