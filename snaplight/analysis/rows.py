"""Matches a softmax or a norm: reductions along each row, then a map of the row that uses them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tvm import tirx

from snaplight.analysis.expressions import Buffer, Expr, cast, dtype_of, substitute
from snaplight.analysis.parsing import stages_of
from snaplight.analysis.reductions import (
    LANES,
    MOST_STATISTICS,
    Statistic,
    reductions_and_outputs,
    totals_for,
    with_totals,
)
from snaplight.analysis.stages import Axis, Declined, Stage, moving
from snaplight.analysis.widths import widen_floats


class RowFrame:
    """The rows that a first reduction defines, and how later stages line up with them."""

    def __init__(self, first: Stage) -> None:
        self.rows, self.along = moving(first.axes), moving(first.reduce_axes)
        self._places: dict[Buffer, list[Axis | None]] = {}  # the row axis of each of a statistic's dimensions
        if not self.along:
            raise Declined("its rows have one element")

    def line_up(self, stage: Stage) -> dict[Axis, Axis]:
        """The frame's axis for each that moves in the stage. Other stages must be inlined into it."""
        own = {axis.var: axis for axis in moving(stage.axes)}
        reads = [at for at in stage.loads if at.source in self._places]
        paired: dict[Axis, Axis] = {} if reads else dict(zip(own.values(), self.rows, strict=False))
        for at in reads:
            for position, row in zip(at.indices, self._places[at.source], strict=True):
                if row and (position not in own or paired.setdefault(own[position], row) is not row):
                    raise Declined("it uses the statistics of another row")
        rest = [axis for axis in moving(stage.axes) if axis not in paired]
        along = moving(stage.reduce_axes) if stage.fold else rest
        has_shape = len(paired) == len(self.rows) and len(along) in (len(self.along), 0)
        paired |= zip(along, self.along, strict=False)
        if not has_shape or any(mine.extent != frame.extent for mine, frame in paired.items()):
            raise Declined("its stages do not go over the same rows")
        if stage.fold:
            if rest or not along or len(self._places) == MOST_STATISTICS:
                raise Declined("its reductions are too many, or are not along the same rows")
            self._places[stage.buffer] = [paired.get(axis) for axis in stage.axes]
        return paired


def restated(stage: Stage, axes: dict[Axis, Axis]) -> Stage:
    """Over the axes that `axes` maps its own to. Those of one point are dropped."""
    values = {axis.var: axes[axis].var if axis in axes else 0 for axis in stage.axes + stage.reduce_axes}
    spatial, summed = (tuple(axes[one] for one in moving(kind)) for kind in (stage.axes, stage.reduce_axes))
    return replace(stage.substituting(values, spatial), fold=stage.fold and replace(stage.fold, axes=summed))


@dataclass(frozen=True, eq=False)
class RowMap:
    """`lane` is apart from the other axes, and has one point where the tensors have no texels."""

    func: tirx.PrimFunc
    rows: tuple[Axis, ...]
    along: tuple[Axis, ...]
    lane: Axis
    is_lane_summed: bool
    rows_are_contiguous: bool
    statistics: tuple[Statistic, ...]
    outputs: tuple[Stage, ...]


def match_row_map(func: tirx.PrimFunc) -> RowMap:
    reductions, outputs = reductions_and_outputs(stages_of(func, True), func.params)
    if not reductions or not outputs:
        raise Declined("it has no reduction")
    frame = RowFrame(reductions[0])
    reductions, outputs = (
        [restated(one, frame.line_up(one)) for one in kind] for kind in (reductions, outputs)
    )
    if any(len(one.axes) != len(frame.rows + frame.along) for one in outputs):
        raise Declined("an output is not a whole row")
    totals = totals_for(reductions, outputs)

    *order, last = outputs[0].axes
    is_summed, lane, values = last in frame.along, last, {}
    rows, along = ([axis for axis in kind if axis is not last] for kind in (frame.rows, frame.along))
    if last.extent != LANES:
        lane = Axis.new("lane", 1 if last.extent % LANES else LANES)
        order.append(texel := Axis.new("texel", last.extent // lane.extent))
        (along if is_summed else rows).append(texel)
        values = {last.var: texel.var * lane.extent + lane.var}

    def finished(value: Expr) -> Expr:
        return widen_floats(with_totals(substitute(value, values), totals))

    statistics = [
        Statistic(totals[one.buffer], one.fold, finished(one.value)) for one in reductions if one.fold
    ]
    outputs = [
        replace(one.substituting(values), value=cast(finished(one.value), dtype_of(one.buffer)))
        for one in outputs
    ]
    is_contiguous = bool(order) and order[-1] in along
    return RowMap(
        func, tuple(rows), tuple(along), lane, is_summed, is_contiguous, tuple(statistics), tuple(outputs)
    )
