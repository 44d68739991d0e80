"""Matches a small fixed linear map from a tile of inputs to a tile of outputs, as Winograd's method uses."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from snaplight.analysis.evaluation import evaluate
from snaplight.analysis.expressions import Expr, dtype_of, loads, new_buffer, used_only_through, variables
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reductions import FusedReduction
from snaplight.analysis.stages import Axis, Declined, Stage, volume

MOST_TEXELS = 36  # in either tile, since all of them are held in registers


@dataclass(frozen=True, eq=False)
class Transform:
    reduction: FusedReduction
    operand: Expr  # the same for all outputs of a tile
    tile: dict[Axis, int]
    matrix: np.ndarray  # outputs of a tile, by terms of the sum


def match_transform(reduction: FusedReduction) -> Transform:
    term, taps = reduction.term, reduction.fold.axes
    if (
        reduction.fold.combine is not tirx.Add
        or not isinstance(term, tirx.Mul)
        or dtype_of(term) != "float32"
    ):
        raise Declined("its reduction is not a float32 sum of products")
    factor, operand = sorted((term.a, term.b), key=lambda side: len(loads(side)))
    if loads(factor) or reduction.lane.var in variables(factor):
        raise Declined("neither factor is a fixed coefficient")
    if is_symbolic(volume(reduction.axes), volume(taps)):
        raise Declined("its shapes are symbolic")
    tile = {axis: _period(axis, factor, operand) for axis in reduction.axes if axis.var in variables(factor)}
    if max(math.prod(tile.values()), volume(taps)) > MOST_TEXELS:
        raise Declined("its tiles do not fit in registers")
    axes = [*(Axis(axis.var, size) for axis, size in tile.items()), *taps]
    table = new_buffer("matrix", [axis.extent for axis in axes], "float32")
    matrix = evaluate(Stage.filling(table, axes, factor), {}).reshape(-1, volume(taps))
    return Transform(reduction, operand, tile, matrix)


def _period(axis: Axis, factor: Expr, operand: Expr) -> int:
    """The length of the runs along which the operand stays the same, and the coefficients repeat."""
    if axis.var not in variables(operand):
        return axis.extent
    periods = used_only_through(operand, axis.var, tirx.FloorDiv)
    if not periods or len(periods) > 1 or periods != used_only_through(factor, axis.var, tirx.FloorMod):
        raise Declined("its coefficients do not repeat from tile to tile")
    return min(*periods, axis.extent)
