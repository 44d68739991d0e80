"""Recognises convs and matmuls in any axis order, before their tensors are packed."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from tvm import ir, tirx

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    analyzer_for,
    dimension_of,
    dtype_of,
    shape_of,
    substitute,
    variables,
)
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Stage, extents_of, vars_of, volume
from snaplight.graph.layouts import Layout


@dataclass(frozen=True, eq=False)
class Contraction:
    """A sum of `data * weight` in which both factors can be read a whole texel at a time."""

    stage: Stage
    data: ir.TensorLoad
    weight: ir.TensorLoad
    has_constant_weight: bool
    feature: Axis  # the output channel
    channel: Axis | None  # the input channel; a depthwise conv has none
    data_axis: int  # where `data` has its channels

    @property
    def feature_axis(self) -> int:
        return self.stage.axes.index(self.feature)

    @property
    def is_pointwise(self) -> bool:
        return all(axis is self.channel or axis.extent == 1 for axis in self.stage.reduce_axes)


def is_product_of_loads(value: Expr) -> bool:
    return isinstance(value, tirx.Mul) and all(isinstance(one, ir.TensorLoad) for one in (value.a, value.b))


def find_contraction(stage: Stage, constants: Container[Buffer]) -> Contraction | None:
    term = stage.value
    is_sum = stage.fold and stage.fold.combine is tirx.Add
    if not (is_sum and is_product_of_loads(term) and dtype_of(term) == "float32"):
        return None
    data, weight = sorted((term.a, term.b), key=lambda at: at.source in constants)
    feature = next((axis for axis in reversed(stage.axes) if spans(weight, axis)), None)
    if feature is None or is_symbolic(feature.extent, volume(stage.reduce_axes)):
        return None
    grouped = [n for n, at in enumerate(data.indices) if feature.var in variables(at)]
    for position in grouped or range(len(data.indices)):
        names = variables(data.indices[position])
        channel = next(
            (axis for axis in stage.reduce_axes if axis.var in names and spans(weight, axis)), None
        )
        if not grouped and channel and spans(data, channel):
            return Contraction(stage, data, weight, weight.source in constants, feature, channel, position)
        channel = channel if channel and channel.extent > 1 else None
        if len(grouped) == 1 and _groups_are_whole_texels(stage, data, position, feature, channel):
            return Contraction(stage, data, weight, weight.source in constants, feature, channel, position)
    return None


def spans(at: ir.TensorLoad, axis: Axis) -> bool:
    """Whether the axis is, by itself, exactly one index of the load, and covers that whole dimension."""
    uses = [
        (one, n) for one, n in zip(at.indices, shape_of(at.source), strict=True) if axis.var in variables(one)
    ]
    return len(uses) == 1 and uses[0][0].same_as(axis.var) and uses[0][1] == axis.extent


def _groups_are_whole_texels(
    stage: Stage, data: ir.TensorLoad, position: int, feature: Axis, channel: Axis | None
) -> bool:
    analyzer = analyzer_for(extents_of(stage.axes + stage.reduce_axes))
    at = data.indices[position]
    if channel is None:
        return shape_of(data.source)[position] == feature.extent and analyzer.can_prove_equal(at, feature.var)
    start, texel = substitute(at, {channel.var: 0}), feature.var // LANES * LANES
    return (
        channel.extent % LANES == feature.extent % LANES == 0
        and sum(channel.var in variables(one) for one in data.indices) == 1
        and analyzer.can_prove_equal(at, start + channel.var)
        and analyzer.can_prove_equal(start % LANES, tirx.const(0, dtype_of(start)))
        and analyzer.can_prove_equal(start, substitute(start, {feature.var: texel}))
    )


def weight_layout(contraction: Contraction) -> Layout:
    """Fewer than four input channels are not padded to four: that would be a quarter more work for a stem."""
    at, channel = contraction.weight, contraction.channel
    features = dimension_of(at, contraction.feature.var)
    channels = dimension_of(at, channel.var) if channel and channel.extent >= LANES else None
    spatial = set(vars_of(contraction.stage.axes))
    batch = [n for n, position in enumerate(at.indices) if n != features and position in spatial]
    return Layout.weight(shape_of(at.source), features, channels, batch)
