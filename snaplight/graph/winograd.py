"""Rewrites 3x3 convs by Winograd's method, where the planner's cost says that it wins.

A conv becomes three stages: a transform of each input tile, one matmul for each point of the transformed
tile, and a transform back. Tiles of 2x2 outputs take 2.25 times fewer multiplies, and of 4x4, 4 times fewer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm.target import Target

from snaplight.analysis.cost import LAUNCH_MICROSECONDS, dram_microseconds
from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    all_of,
    dimension_of,
    flatten,
    load,
    new_buffer,
    unflatten,
)
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reads import Reads
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Fold, Stage, axes_for, vars_of, volume
from snaplight.graph.contractions import Contraction, find_contraction
from snaplight.graph.options import Options
from snaplight.graph.region import Region
from snaplight.schedule_rules.adreno.conv_plan import plan_convolution
from snaplight.schedule_rules.adreno.conv_problem import ConvProblem, Travel
from snaplight.targets import Limits, chip_of
from snaplight.texture.scopes import TEXTURE
from snaplight.texture.storage import Tensor, why_too_large

TAPS = 3
# Where the polynomials are evaluated, by tile side. For 4, these round 2.3 times less than 0, ±1, ±2.
POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
MOST_STAGING_BYTES = 64 << 20  # of the two transformed tensors together
# What it must gain to pay for up to five times the rounding, four times the weights, and two more launches.
LEAST_GAIN, LEAST_SAVING_MICROSECONDS = 1.25, 40


class Matrices(NamedTuple):
    inputs: np.ndarray
    weights: np.ndarray
    outputs: np.ndarray


@functools.cache
def matrices(side: int) -> Matrices:
    """Scaled so that a transformed input is never larger than the largest input, and cannot overflow."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    inputs, weights = np.linalg.inv(evaluation(side + TAPS - 1)).T.round(12), evaluation(TAPS)
    input_scale, weight_scale = abs(inputs).sum(axis=1), np.linalg.norm(weights, axis=1)
    outputs = evaluation(side).T * input_scale * weight_scale
    return Matrices(inputs / input_scale[:, None], weights / weight_scale[:, None], outputs)


@dataclass(frozen=True)
class _Conv:
    """An ungrouped 3x3 conv of stride 1 with constant weights."""

    contraction: Contraction
    channel: Axis
    batch: tuple[Axis, ...]
    pixels: tuple[Axis, ...]
    taps: tuple[Axis, ...]

    def tiles(self, side: int) -> list[int]:
        return [axis.extent for axis in self.batch] + [-(-axis.extent // side) for axis in self.pixels]


def use_winograd(region: Region, target: Target, options: Options) -> None:
    stages = []
    for stage in region.stages:
        conv = _match(stage, region)
        dtype = options.dtype or region.declared.get(stage.buffer, "float32")
        side = conv and _best_side(conv, dtype, options.accumulate, target)
        stages += _rewritten(conv, side, region) if conv and side else [stage]
    region.stages = stages


def _match(stage: Stage, region: Region) -> _Conv | None:
    found = find_contraction(stage, region.constants)
    if not (found and found.has_constant_weight and found.channel) or is_symbolic(*stage.shape):
        return None
    taps = [axis for axis in stage.reduce_axes if axis is not found.channel]
    if [axis.extent for axis in taps] != [TAPS] * 2:
        return None
    by_var = {axis.var: axis for axis in (*stage.axes, *taps)}
    sums = [(by_var.get(at.a), by_var.get(at.b)) for at in found.data.indices if isinstance(at, tirx.Add)]
    slides = [(pixel, tap) for pixel, tap in sums if pixel and tap and pixel in stage.axes and tap in taps]
    pixels = tuple(pixel for pixel, _ in slides)
    batch = tuple(axis for axis in stage.axes if axis not in (found.feature, *pixels))
    is_plain = (
        len(slides) == len(set(pixels)) == len({tap for _, tap in slides}) == 2
        and _is_indexed_by(found.data, [*batch, found.channel], others=len(slides))
        and _is_indexed_by(found.weight, [found.feature, *stage.reduce_axes])
    )
    return _Conv(found, found.channel, batch, pixels, tuple(tap for _, tap in slides)) if is_plain else None


def _is_indexed_by(at: ir.TensorLoad, axes: Sequence[Axis], others: int = 0) -> bool:
    """Whether each axis is by itself an index of the load, which has this many other indices."""
    return set(vars_of(axes)) <= set(at.indices) and len(at.indices) == len(axes) + others


def _best_side(conv: _Conv, dtype: str, accumulate: str, target: Target) -> int | None:
    chip, limits = chip_of(target), Limits.of(target)
    slices = channels, features = [
        -(-axis.extent // LANES) for axis in (conv.channel, conv.contraction.feature)
    ]
    texel_bytes = LANES * np.dtype(dtype).itemsize
    image_bytes = volume(conv.batch + conv.pixels) * sum(slices) * texel_bytes

    def microseconds(batch: int, rows: Travel, columns: Travel, points: int, moved: int) -> float:
        weights = points * math.prod(slices) * LANES * texel_bytes
        problem = ConvProblem.dense(
            batch, channels, features, rows, columns, dtype, accumulate, moved + weights
        )
        return plan_convolution(problem, chip, limits)[0].microseconds

    rows, columns = (Travel(axis.extent, TAPS, 1, 1) for axis in conv.pixels)
    direct = microseconds(volume(conv.batch), rows, columns, TAPS**2, image_bytes)
    best, chosen = (direct - LEAST_SAVING_MICROSECONDS) / LEAST_GAIN, None
    for side in POINTS:
        points, tiles = (side + TAPS - 1) ** 2, math.prod(conv.tiles(side))
        staging = points * tiles * sum(slices) * texel_bytes
        transforms = 2 * LAUNCH_MICROSECONDS + dram_microseconds(chip, image_bytes + staging)
        staged = Tensor((max(slices), points, tiles, LANES), dtype, Reads())
        if transforms < best and staging <= MOST_STAGING_BYTES and not why_too_large(staged, TEXTURE, limits):
            time = transforms + microseconds(
                points, Travel(1, 1, 1, 1), Travel(tiles, 1, 1, 1), points, staging
            )
            best, chosen = min((best, chosen), (time, side), key=lambda pair: pair[0])
    return chosen


def _rewritten(conv: _Conv, side: int, region: Region) -> list[Stage]:
    stage, feature, channel = conv.contraction.stage, conv.contraction.feature, conv.channel
    assert stage.fold
    span, counts, transform = side + TAPS - 1, conv.tiles(side), matrices(side)
    point, tile = Axis.new("point", span**2), Axis.new("tile", math.prod(counts))
    row, column = Axis.new("row", span), Axis.new("column", span)

    def summed(name: str, axes: list[Axis], term: Expr, over: list[Axis]) -> Stage:
        buffer = new_buffer(name, [axis.extent for axis in axes], "float32")
        region.declared[buffer] = region.declared.get(stage.buffer, "float32")
        return Stage.filling(buffer, axes, term, replace(fold, axes=tuple(over)))

    fold: Fold = stage.fold
    padded = _padded(conv, side, region)
    *batch, y, x = unflatten(tile.var, counts)
    # Each row of points reads only the input rows that it uses: a whole 6x6 tile would not fit in registers.
    used = Axis.new("used", int(np.count_nonzero(transform.inputs, axis=1).max()))
    rows = np.argsort(transform.inputs == 0, axis=1, kind="stable")[:, : used.extent].astype("int32")
    down, across = point.var // span, point.var % span
    at = [*batch, channel.var, y * side + _entry(rows, down, used.var), x * side + column.var]
    scaled = _entry(np.take_along_axis(transform.inputs, rows, 1), down, used.var) * load(padded.buffer, at)
    term = _entry(transform.inputs, across, column.var) * scaled
    inputs = summed("winograd_in", [point, channel, tile], term, [used, column])

    weights = load(_transformed_weights(conv, transform.weights, region), vars_of([point, feature, channel]))
    products = summed(
        "winograd", [point, feature, tile], load(inputs.buffer, inputs.indices) * weights, [channel]
    )

    y, x = vars_of(conv.pixels)
    corner = _entry(transform.outputs, y % side, row.var) * _entry(transform.outputs, x % side, column.var)
    at = [
        row.var * span + column.var,
        feature.var,
        flatten([*vars_of(conv.batch), y // side, x // side], counts),
    ]
    outputs = replace(stage, value=corner * load(products.buffer, at), fold=replace(fold, axes=(row, column)))
    return [padded, inputs, products, outputs]


def _padded(conv: _Conv, side: int, region: Region) -> Stage:
    """The conv's input as (batch..., channel, y, x), with zeros to fill the last tiles."""
    data, sides = conv.contraction.data, [n * side + TAPS - 1 for n in conv.tiles(side)[-2:]]
    *leading, y, x = axes = axes_for([*(axis.extent for axis in (*conv.batch, conv.channel)), *sides])
    values = dict(zip(vars_of([*conv.batch, conv.channel, *conv.pixels]), vars_of(axes), strict=True))
    indices = [values[at.a if isinstance(at, tirx.Add) else at] for at in data.indices]
    ends = [(axis, pixel.extent + TAPS - 1) for axis, pixel in zip((y, x), conv.pixels, strict=True)]
    value = load(data.source, indices)
    if (inside := all_of(axis.var < end for axis, end in ends if end < axis.extent)) is not None:
        value = tirx.if_then_else(inside, value, tirx.const(0, "float32"))
    buffer = new_buffer("pad", [axis.extent for axis in axes], "float32")
    region.declared[buffer] = region.declared.get(conv.contraction.stage.buffer, "float32")
    region.texel_axes[buffer] = len(leading) - 1
    return Stage.filling(buffer, axes, value)


def _transformed_weights(conv: _Conv, matrix: np.ndarray, region: Region) -> Buffer:
    """As (point, feature, channel)."""
    weight, axes = conv.contraction.weight, (*conv.taps, conv.contraction.feature, conv.channel)
    array = region.constants[weight.source].transpose([dimension_of(weight, axis.var) for axis in axes])
    points = np.kron(matrix, matrix).astype("float32") @ array.reshape(TAPS**2, -1)
    return region.add_constant(points.reshape(-1, *array.shape[2:]), weight.source)


def _entry(matrix: np.ndarray, row: Expr, column: Expr) -> Expr:
    dtype = "int32" if matrix.dtype.kind == "i" else "float32"
    value = tirx.const(0, dtype)
    for (i, j), entry in np.ndenumerate(matrix):
        if entry:
            is_here = tirx.And(tirx.EQ(row, i), tirx.EQ(column, j))
            value = tirx.Select(is_here, tirx.const(entry.item(), dtype), value)
    return value
