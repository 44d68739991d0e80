"""Merges matmuls that read the same tensor, such as attention's Q, K and V projections, into one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import ir, tirx
from tvm_ffi import StructuralKey

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    dimension_of,
    dtype_of,
    load,
    loads,
    new_buffer,
    rewrite,
    substitute,
    variables,
)
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Stage, axes_for, moving, vars_of
from snaplight.graph.contractions import Contraction, find_contraction, spans
from snaplight.graph.movements import is_movement
from snaplight.graph.precision import largest_magnitude
from snaplight.graph.region import Region, readers_of

MOST_IMBALANCE = 2.0**10  # between the largest weights of two; float16 must hold both to full precision


@dataclass(frozen=True, eq=False)
class _Projection:
    contraction: Contraction
    weight: Expr  # of constants that are each indexed by the feature
    bias: np.ndarray | None
    result: Stage  # the matmul, or the stage that adds its bias


def merge_projections(region: Region) -> None:
    """Where nothing but moves follow: other steps would be fused into each matmul of their own.

    For a single row, the next matmul can take those steps instead. A model with caches has such a plan too,
    and merges for every length, so that its plans share their weights.
    """
    readers, siblings = readers_of(region.stages), defaultdict(list)
    for stage in region.stages:
        if projection := _projection(stage, region, readers):
            siblings[_kind(projection, region)].append(projection)
    replaced: dict[Stage, list[Stage]] = {}
    for group in siblings.values():
        if len(group) > 1 and _are_balanced(group, region):
            replaced |= {stage: [] for one in group for stage in (one.contraction.stage, one.result)}
            replaced[group[0].contraction.stage] = _merged(group, region)
    region.replace_stages(replaced)


def _projection(
    stage: Stage, region: Region, readers: Mapping[Buffer, Sequence[Stage]]
) -> _Projection | None:
    found = find_contraction(stage, region.weights)
    if not (found and found.has_constant_weight and len(stage.reduce_axes) == 1 and found.channel):
        return None
    feature, decoder = found.feature, region.decoders.get(found.weight.source)
    weight = decoder.value_at(found.weight.indices) if decoder else found.weight
    if feature is not stage.axes[-1] or feature.extent % LANES or feature.var in variables(found.data):
        return None
    if len(found.weight.indices) != 2 or not all(_is_by_feature(at, feature, region) for at in loads(weight)):
        return None
    result, bias = stage, None
    if (
        len(after := readers[stage.buffer]) == 1
        and (bias := _bias(after[0], stage.buffer, region)) is not None
    ):
        (result,) = after
    moves = all(is_movement(one.value) and not one.fold for one in readers[result.buffer])
    is_decoding = bool(region.caches) or not moving(stage.axes[:-1])
    return _Projection(found, weight, bias, result) if moves or is_decoding else None


def _is_by_feature(at: ir.TensorLoad, feature: Axis, region: Region) -> bool:
    return at.source in region.constants and spans(at, feature)


def _bias(stage: Stage, source: Buffer, region: Region) -> np.ndarray | None:
    if stage.fold or not isinstance(stage.value, tirx.Add) or not stage.axes:
        return None
    own, other = sorted((stage.value.a, stage.value.b), key=lambda side: source not in variables(side))
    if not (isinstance(own, ir.TensorLoad) and isinstance(other, ir.TensorLoad)):
        return None
    is_bias = stage.is_own_point(source, own.indices) and _is_by_feature(other, stage.axes[-1], region)
    return (
        array.ravel()
        if is_bias and (array := region.constants[other.source]).size == stage.shape[-1]
        else None
    )


def _kind(projection: _Projection, region: Region) -> tuple[object, ...]:
    """Equal for those that differ only in their constants' values and in how many features they have."""
    stage, constants = projection.contraction.stage, loads(projection.weight)

    def without_constant(at: ir.TensorLoad) -> Expr:
        return tirx.call_pure_extern(dtype_of(at), "constant", *at.indices)

    form = [projection.contraction.data, rewrite(projection.weight, ir.TensorLoad, without_constant)]
    axes = stage.axes + stage.reduce_axes
    numbered = substitute(form, {axis.var: _NUMBERED[n] for n, axis in enumerate(axes)})
    dtypes = [
        region.declared.get(one) for one in (projection.result.buffer, *(at.source for at in constants))
    ]
    return StructuralKey(numbered), stage.shape[:-1], stage.reduce_axes[0].extent, *dtypes


_NUMBERED = vars_of(axes_for([1] * 64))


def _are_balanced(group: Sequence[_Projection], region: Region) -> bool:
    for constants in zip(*(loads(one.weight) for one in group), strict=True):
        if dtype_of(constants[0]) == "float32":
            largest = [largest_magnitude(region.constants[at.source]) for at in constants]
            if max(largest) > MOST_IMBALANCE * min(largest):
                return False
    return True


def _merged(group: Sequence[_Projection], region: Region) -> list[Stage]:
    """One matmul and its bias, then a slice for each of the group."""
    first, widths = group[0].contraction, [one.contraction.feature.extent for one in group]
    feature = Axis(first.feature.var, sum(widths))
    axes, joined = (*first.stage.axes[:-1], feature), {}
    for constants in zip(*(loads(one.weight) for one in group), strict=True):
        arrays, at = [region.constants[one.source] for one in constants], constants[0]
        joined[at.source] = region.add_constant(
            np.concatenate(arrays, dimension_of(at, feature.var)), at.source
        )
    weight = substitute(group[0].weight, joined)
    if first.weight.source in region.decoders:
        assert first.channel
        buffer = new_buffer("weights", [first.channel.extent, feature.extent], "float32")
        region.decoders[buffer] = Stage.filling(buffer, [first.channel, feature], weight)
        weight = load(buffer, [first.channel.var, feature.var])

    def tensor() -> Buffer:
        buffer = new_buffer(first.stage.buffer.name, [axis.extent for axis in axes], "float32")
        region.declared[buffer] = region.declared.get(group[0].result.buffer, "float32")
        return buffer

    stages = [Stage.filling(tensor(), axes, first.data * weight, first.stage.fold)]
    if any(one.bias is not None for one in group):
        biases = [np.zeros(n) if one.bias is None else one.bias for one, n in zip(group, widths, strict=True)]
        bias = region.add_constant(np.concatenate(biases, dtype="float32"), stages[0].buffer)
        value = load(stages[0].buffer, vars_of(axes)) + load(bias, [feature.var])
        stages.append(Stage.filling(tensor(), axes, value))
    whole = stages[-1].buffer
    for one, start in zip(group, np.cumsum([0, *widths]).tolist(), strict=False):
        *leading, own = vars_of(one.result.axes)
        stages.append(replace(one.result, value=load(whole, [*leading, own + start]), fold=None))
    return stages
