"""Recognises stages that only move elements: slices, pads, transposes and reshapes."""

from __future__ import annotations

import math

from tvm import ir, tirx

from snaplight.analysis.expressions import (
    Expr,
    analyzer_for,
    dtype_of,
    flatten,
    is_call,
    loads,
    shape_of,
    substitute,
    variables,
)
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Stage, extents_of, vars_of, volume

MOST_CHOICES = 4  # of the load that an element comes from


def is_movement(value: Expr) -> bool:
    """Whether each element is at most one load, so that repeating it costs no more than reading a copy."""

    def only_chooses(expr: Expr) -> bool:
        if is_call(expr, "if_then_else"):
            return not loads(expr.args[0]) and all(map(only_chooses, expr.args[1:]))
        if isinstance(expr, ir.TensorLoad):
            return not loads(list(expr.indices))
        return isinstance(expr, tirx.IntImm | tirx.FloatImm)

    return only_chooses(value) and len(loads(value)) <= MOST_CHOICES


def gathers_rows(stage: Stage) -> bool:
    """Whether it looks up rows of a table that run along its last axis, as an embedding does."""
    lookups = [at for at in stage.loads if loads(list(at.indices))]
    return bool(lookups) and not any(
        stage.axes[-1].var in variables(loads(list(at.indices))) for at in lookups
    )


def transposed_axes(at: ir.TensorLoad, stage: Stage) -> tuple[Axis, ...] | None:
    """The stage's axes in the order in which `at` has them, if it reads all its tensor once."""
    by_var = {axis.var: axis for axis in stage.axes if axis.extent > 1}
    units = (axis for axis in stage.axes if axis.extent == 1)  # their indices are simplified to zero
    found = (by_var.pop(position, None) or next(units, None) for position in at.indices)
    axes = tuple(axis for axis in found if axis)
    is_whole = tuple(axis.extent for axis in axes) == shape_of(at.source)
    return axes if is_whole and len(axes) == len(stage.axes) else None


def regroups_rows(at: ir.TensorLoad, stage: Stage) -> bool:
    """Whether `at` reads all its tensor in order, through a reshape that keeps the last axis."""
    shape = shape_of(at.source)
    if (
        min(len(shape), len(stage.axes)) < 2
        or shape[-1] != stage.shape[-1]
        or math.prod(shape) != volume(stage.axes)
    ):
        return False
    analyzer = analyzer_for(extents_of(stage.axes))
    in_order = flatten(vars_of(stage.axes), stage.shape)
    return not loads(list(at.indices)) and analyzer.can_prove_equal(
        flatten(list(at.indices), shape), in_order
    )


def offset_from(position: Expr, var: ir.Var) -> int | None:
    """`n` where `position` is `var + n`."""
    if position.same_as(var):
        return 0
    if (
        isinstance(position, tirx.Add | tirx.Sub)
        and position.a.same_as(var)
        and isinstance(position.b, tirx.IntImm)
    ):
        return position.b.value if isinstance(position, tirx.Add) else -position.b.value
    return None


def texel_dimension(at: ir.TensorLoad, stage: Stage, axis: int) -> int | None:
    """The dimension of `at` whose texels, padding lanes included, line up with this axis of `stage`."""
    var, extent = stage.axes[axis].var, stage.axes[axis].extent
    uses = [n for n, position in enumerate(at.indices) if var in variables(position)]
    if extent == 1 and not uses and len(at.indices) == len(stage.axes) and shape_of(at.source)[axis] == 1:
        return axis
    if dtype_of(at) != "float32" or is_symbolic(*(shape_of(at.source)[n] for n in uses[-1:])):
        return None
    if len(uses) != 1 or (start := offset_from(at.indices[uses[0]], var)) is None:
        return _reshaped_dimension(at, stage, axis) if at.same_as(stage.value) else None
    end, available = start + extent, shape_of(at.source)[uses[0]]
    lines_up = (
        start >= 0 and start % LANES == 0 and (end == available or (end < available and end % LANES == 0))
    )
    return uses[0] if lines_up else None


def _reshaped_dimension(at: ir.TensorLoad, stage: Stage, axis: int) -> int | None:
    """For a reshape that keeps texels whole, as one that splits or joins attention's heads does."""
    own = stage.axes[axis]
    if own.extent % LANES:
        return None
    texel, lane = Axis.new("texel", own.extent // LANES), Axis.new("lane", LANES)
    analyzer = analyzer_for(extents_of([*stage.axes, texel, lane]))
    indices = [
        analyzer.simplify(one) for one in substitute(at.indices, {own.var: texel.var * LANES + lane.var})
    ]
    uses = [n for n, position in enumerate(indices) if lane.var in variables(position)]
    if len(uses) != 1 or is_symbolic(shape_of(at.source)[uses[0]]):
        return None
    whole, within = (analyzer.simplify(one) for one in (indices[uses[0]] // LANES, indices[uses[0]] % LANES))
    return uses[0] if within.same_as(lane.var) and lane.var not in variables(whole) else None
