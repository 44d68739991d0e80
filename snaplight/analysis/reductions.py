"""Matches a function that is one reduction between inlinable producers and pointwise consumers."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import ir, tirx

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    Var,
    bytes_of,
    cast,
    dtype_of,
    index,
    rewrite,
    substitute,
    variables,
)
from snaplight.analysis.extents import ceil_div, is_symbolic
from snaplight.analysis.parsing import stages_of
from snaplight.analysis.stages import MOST_INLINED_LOADS, Axis, Declined, Fold, Stage, moving, vars_of, volume
from snaplight.analysis.widths import widen_floats, widened

LANES = 4  # of a texel
LONGEST_RUN = 32  # products that may be summed in float16 before the sum goes to float32
MOST_STATISTICS = 3  # of a row


@dataclass(frozen=True, eq=False)
class Statistic:
    total: Var
    fold: Fold
    term: Expr  # it may use the totals before it


@dataclass(frozen=True, eq=False)
class FusedReduction:
    """At each point of `axes`, `term` is folded into `total`, and `outputs` are stored from that.

    The last axis holds the lanes of a texel; it has one point where the outputs have no such axis.
    """

    func: tirx.PrimFunc
    axes: tuple[Axis, ...]
    fold: Fold
    term: Expr
    total: Var  # float32 where the function sums in float16
    outputs: tuple[Stage, ...]
    statistics: tuple[Statistic, ...] = ()  # single numbers that `term` and `outputs` use, as a norm's

    @property
    def lane(self) -> Axis:
        return self.axes[-1]

    @property
    def dram_bytes(self) -> int:
        return parameter_bytes(self.func)


def parameter_bytes(func: tirx.PrimFunc) -> int:
    return sum(map(bytes_of, filter(tirx.is_buffer_var, func.params)))


def match_reduction(func: tirx.PrimFunc) -> FusedReduction:
    """For rules that take neither symbolic shapes nor statistics."""
    earlier, last, outputs = _parts(func, stages_of(func))
    if earlier:
        raise Declined("it has several reductions")
    return fuse_reduction(func, last, outputs)


def match_general_reduction(func: tirx.PrimFunc) -> FusedReduction:
    earlier, last, outputs = _parts(func, stages_of(func, symbolic=True))
    if len(earlier) > MOST_STATISTICS or any(moving(one.axes) for one in earlier):
        raise Declined("it has several reductions")
    totals = totals_for(earlier, outputs)

    def using_totals(stage: Stage) -> Stage:
        return replace(stage, value=with_totals(stage.value, totals)) if totals else stage

    statistics = tuple(
        Statistic(totals[one.buffer], one.fold, widen_floats(one.value_at([index(0)] * len(one.axes))))
        for one in map(using_totals, earlier)
        if one.fold
    )
    return replace(
        fuse_reduction(func, using_totals(last), list(map(using_totals, outputs))), statistics=statistics
    )


def totals_for(statistics: Sequence[Stage], outputs: Sequence[Stage]) -> dict[Buffer, Var]:
    """A variable for the result of each."""
    totals = {one.buffer: tirx.Var("total", widened(dtype_of(one.buffer))) for one in statistics}
    if not totals.keys().isdisjoint(variables([[one.indices, one.condition] for one in outputs])):
        raise Declined("where an output goes depends on a statistic")
    return totals


def with_totals(value: Expr, totals: Mapping[Buffer, Var]) -> Expr:
    """With a variable in place of each load of these reductions."""
    return rewrite(
        value, ir.TensorLoad, lambda at: cast(totals[at.source], dtype_of(at)) if at.source in totals else at
    )


def _parts(func: tirx.PrimFunc, stages: Sequence[Stage]) -> tuple[list[Stage], Stage, list[Stage]]:
    """The earlier reductions, the last one and the outputs."""
    filters = [stage for stage in stages if stage.fold][:-1]
    reductions, outputs = reductions_and_outputs(
        stages, func.params, {one.buffer for one in filters if moving(one.axes)}
    )
    if not reductions:
        raise Declined("it has no reduction")
    return reductions[:-1], reductions[-1], outputs


def reductions_and_outputs(
    stages: Sequence[Stage], params: Sequence[Var], filters: Collection[Buffer] = ()
) -> tuple[list[Stage], list[Stage]]:
    """With every other stage inlined into them, and those of `filters` that are small depthwise convs too."""
    inlined: dict[Buffer, Stage] = {}
    reductions, outputs, results = [], [], set(params)
    for stage in stages:
        stage = stage.inlining(inlined)
        if stage.buffer in filters and _is_small_filter(stage):
            stage = _written_out(stage)
        if len(stage.loads) > MOST_INLINED_LOADS:
            raise Declined("its expressions are too large to inline")
        if stage.fold:
            if not stage.fills_buffer:
                raise Declined("its reduction does not fill its buffer in order")
            reductions.append(stage)
        elif stage.fills_buffer:
            inlined[stage.buffer] = stage
        elif stage.buffer not in results:
            raise Declined("it fills only part of a temporary buffer")
        if stage.buffer in results:
            outputs.append(Stage.copy(stage.buffer, stage.buffer) if stage.fold else stage)
    partial = {one.buffer for one in outputs} - {one.buffer for one in reductions}
    if any(source in partial for stage in reductions + outputs for source in stage.sources):
        raise Declined("it reads an output that it only partly writes")
    return reductions, outputs


def fuse_reduction(func: tirx.PrimFunc, reduction: Stage, outputs: Sequence[Stage]) -> FusedReduction:
    assert reduction.fold
    total = tirx.Var("total", widened(dtype_of(reduction.buffer)))
    finished = [_from_total(output, reduction, total) for output in outputs]
    axes = reduction.axes
    if not axes or axes[-1].extent != LANES:
        axes = (*axes, Axis.new("lane", 1))
    return FusedReduction(func, axes, reduction.fold, reduction.value, total, tuple(finished))


def with_lanes(reduction: FusedReduction, axis: Axis) -> FusedReduction:
    """A reduction without lanes, restated with `axis` in runs of four. A ragged last run repeats its end."""
    slices, lane = Axis.new("slice", ceil_div(axis.extent, LANES)), Axis.new("lane", LANES)
    position, is_ragged = slices.var * LANES + lane.var, axis.extent % LANES
    axes = (*(slices if one is axis else one for one in reduction.axes[:-1]), lane)
    term = substitute(
        reduction.term, {axis.var: tirx.min(position, axis.extent - 1) if is_ragged else position}
    )
    outputs = (one.substituting({axis.var: position}, axes) for one in reduction.outputs)
    exists = position < axis.extent if is_ragged else None
    guarded = tuple(one.only_if([exists]) for one in outputs)
    return replace(reduction, axes=axes, term=term, outputs=guarded)


def _is_small_filter(stage: Stage) -> bool:
    """A depthwise conv with few taps, which a later reduction can afford to compute as it reads."""
    if not stage.fold or stage.fold.combine is not tirx.Add or not isinstance(stage.value, tirx.Mul):
        return False
    lanewise = bool(stage.axes) and all(
        stage.axes[-1].var in variables(one) for one in (stage.value.a, stage.value.b)
    )
    taps = volume(stage.fold.axes)
    return lanewise and taps <= LONGEST_RUN and not is_symbolic(taps)


def _written_out(stage: Stage) -> Stage:
    points = np.ndindex(*(axis.extent for axis in stage.reduce_axes))
    terms = [substitute(stage.value, dict(zip(vars_of(stage.reduce_axes), at, strict=True))) for at in points]
    return replace(stage, value=functools.reduce(tirx.Add, terms), fold=None)


def _from_total(output: Stage, reduction: Stage, total: Var) -> Stage:
    """`output` over the reduction's axes, with `total` in place of its loads of the reduction."""
    reads = [at for at in output.loads if at.source.same_as(reduction.buffer)]
    if output.shape != reduction.shape or not all(output.is_own_point(at.source, at.indices) for at in reads):
        raise Declined("an output is not pointwise in the reduction's result")
    output = output.substituting(dict(zip(vars_of(output.axes), vars_of(reduction.axes), strict=True)))
    if reduction.buffer in variables([output.indices, output.condition]):
        raise Declined("where an output goes depends on the reduction's result")

    value = widen_floats(with_totals(output.value, {reduction.buffer: total}))
    return replace(output, axes=reduction.axes, value=cast(value, dtype_of(output.buffer)))
