"""The rule for softmax, layer norm, RMS norm and whatever else maps a row with the row's own statistics."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import s_tir, tirx
from tvm.target import Target

from snaplight.analysis.building import function_of
from snaplight.analysis.cost import READS_IN_FLIGHT, Grid, Work, estimate_microseconds
from snaplight.analysis.expressions import Expr, Var, all_of, cast, dtype_of, substitute, unflatten
from snaplight.analysis.extents import ceil_div
from snaplight.analysis.reductions import parameter_bytes
from snaplight.analysis.rows import RowMap, Statistic, match_row_map
from snaplight.analysis.stages import Axis, Fold, Stage, vars_of, volume
from snaplight.records import Data
from snaplight.schedule_rules.adreno.base import AdrenoRule
from snaplight.schedule_rules.adreno.reduction import REGISTERS, shared_groups
from snaplight.schedule_rules.adreno.traffic import WORD_BYTES, store_words, traffic_of
from snaplight.schedule_rules.adreno.work_items import (
    START_OPERATIONS,
    WorkGroup,
    WorkItems,
    expand,
    own_loops,
    place,
    read,
)
from snaplight.targets import Limits, chip_of


@dataclass(frozen=True)
class NormalizationPlan:
    group: WorkGroup
    microseconds: float

    def __str__(self) -> str:
        return f"{self.group.splits} items a row" if self.group.splits > 1 else "one row an item"


class Normalization(AdrenoRule[RowMap, NormalizationPlan]):
    """One launch. Work-items share a row, and meet at one barrier for each statistic."""

    name = "normalization"
    knobs = ("group_tiles", "split")

    def match(self, func: tirx.PrimFunc) -> RowMap:
        return match_row_map(func)

    def plan(self, matched: RowMap, target: Target) -> Sequence[NormalizationPlan]:
        lanes, texels = 1 if matched.is_lane_summed else matched.lane.extent, int(volume(matched.along))
        item_bytes = lanes * sum(np.dtype(dtype_of(one.total)).itemsize for one in matched.statistics)
        groups = shared_groups(texels, item_bytes, Limits.of(target))
        tiles, splits = np.array([group[:2] for group in groups]).T
        threads = tiles * splits
        grid = Grid(-(-int(volume(matched.rows)) // tiles), threads, (splits > 1) * threads * item_bytes)
        work = _work(matched, -(-texels // splits), (splits > 1) * splits, item_bytes)
        times = estimate_microseconds(chip_of(target), work, grid, parameter_bytes(matched.func))
        return [
            NormalizationPlan(groups[n], round(float(times[n]), 1)) for n in np.argsort(times, kind="stable")
        ]

    def settings(self, plan: NormalizationPlan) -> Data:
        return dict(zip(self.knobs, plan.group[:2], strict=True))

    def schedule(self, matched: RowMap, plan: NormalizationPlan) -> s_tir.Schedule:
        rows = _SharedRows(matched, plan.group)
        items, blocks = rows.items, rows.blocks
        sch = s_tir.Schedule(function_of(matched.func.params, blocks, matched.func.attrs))
        *earlier, last = blocks
        loops = own_loops(sch, last, blocks[last][0])
        sch.bind(group := loops[items.group], "blockIdx.x")
        items.arrange(sch, blocks[last][0], loops, rolled=[rows.step])
        for name in reversed(earlier):
            stage = blocks[name][0]
            if rows.step in stage.axes:  # the terms of one step, which the stage after it folds
                expand(sch, place(sch, name, stage, loops[rows.step]).values())
            else:
                items.arrange(
                    sch, stage, loops := place(sch, name, stage, group), rolled=[rows.step, rows.source]
                )
        for name in earlier:
            if summed := blocks[name][0].reduce_axes:
                sch.decompose_reduction(name, sch.get_loops(name)[-len(summed) - 1])
        return sch


class _SharedRows:
    """The stages of a row map, restated over work-items that take turns along a row."""

    def __init__(self, matched: RowMap, group: WorkGroup) -> None:
        self.items = items = WorkItems(
            matched.rows, {}, group, splits_are_neighbours=matched.rows_are_contiguous
        )
        self._matched, texels = matched, volume(matched.along)
        self._turn = Axis.new("turn", min(READS_IN_FLIGHT, ceil_div(int(texels), group.splits)))
        self.step = Axis.new("step", ceil_div(texels, group.splits * self._turn.extent))
        self.source = Axis.new("source", group.splits)
        number = (self.step.var * self._turn.extent + self._turn.var) * group.splits
        number += tirx.max(items.hold(items.split.var), 0)  # so that divisions need no sign
        self._exists = number < texels if texels % (group.splits * self._turn.extent) else None
        # Past the end it reads the last texel again, which keeps branches out of the loop.
        number = number if self._exists is None else tirx.min(number, texels - 1)
        place_in_row = unflatten(number, [axis.extent for axis in matched.along])
        self._values: dict[Var, Expr] = items.position() | dict(
            zip(vars_of(matched.along), place_in_row, strict=True)
        )
        self.blocks = {"origin": items.held}
        for n, statistic in enumerate(matched.statistics):
            self.blocks |= {f"{name}{n}": [stage] for name, stage in self._stages(statistic).items()}
        axes, tests = (
            (*items.work_item, self.step, self._turn, matched.lane),
            [*items.owned([])[1], self._exists],
        )
        stores = (one.substituting(self._values, axes) for one in matched.outputs)
        self.blocks["store"] = [replace(one, condition=all_of([*tests, one.condition])) for one in stores]

    def _stages(self, statistic: Statistic) -> dict[str, Stage]:
        items, lane, combine = self.items, self._matched.lane, statistic.fold.combine
        identity = cast(statistic.fold.identity, dtype_of(statistic.total))
        terms = items.stage("terms", [self.step, self._turn, lane], substitute(statistic.term, self._values))
        term = read(terms) if self._exists is None else tirx.Select(self._exists, read(terms), identity)
        partial = items.stage("partial", [lane], term, Fold((self.step, self._turn), combine, identity))
        own = read(partial)
        if self._matched.is_lane_summed:
            own = functools.reduce(combine, (read(partial, {lane: n}) for n in range(lane.extent)))
            lane = Axis.new("lane", 1)
        pool = items.shared("pool", (*items.work_item, lane), (*items.work_item, lane), own)
        others = read(pool, {items.split: self.source.var} if self.source.extent > 1 else {})
        total = items.stage("total", [lane], others, Fold((self.source,), combine, identity))
        self._values[statistic.total] = read(total, {lane: 0} if lane.extent == 1 else {})
        return {"terms": terms, "partial": partial, "pool": pool, "total": total}


def _work(matched: RowMap, texels: np.ndarray, pooled: np.ndarray, item_bytes: int) -> Work:
    lane, statistics = matched.lane, matched.statistics
    each = traffic_of([output.value for output in matched.outputs], [lane])
    for statistic in statistics:
        each += traffic_of([statistic.term], [lane])
    coordinates = (len(statistics) + 1) * (lane.extent + 4 * len(matched.along))
    return Work(
        half_operations=0,
        full_operations=texels * (each.operations + coordinates) + pooled * item_bytes / 2 + START_OPERATIONS,
        texture_words=texels * each.texture_words,
        buffer_words=texels * (each.buffer_words + store_words(matched.outputs, lane)),
        local_words=pooled * item_bytes / WORD_BYTES,
        read_waits=np.ceil(texels / READS_IN_FLIGHT) * each.reads,
        local_waits=pooled * len(statistics),
        registers=REGISTERS,
    )
