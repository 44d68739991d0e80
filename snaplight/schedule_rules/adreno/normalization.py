"""The rule for softmax, layer norm, RMS norm and whatever else maps a row with the row's own statistics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import s_tir, tirx
from tvm.target import Target

from snaplight.analysis.building import function_of
from snaplight.analysis.cost import READS_IN_FLIGHT, Grid, Work, estimate_microseconds
from snaplight.analysis.expressions import dtype_of
from snaplight.analysis.reductions import parameter_bytes
from snaplight.analysis.rows import RowMap, match_row_map
from snaplight.analysis.stages import volume
from snaplight.records import Data
from snaplight.schedule_rules.adreno.base import AdrenoRule
from snaplight.schedule_rules.adreno.reduction import REGISTERS, shared_groups
from snaplight.schedule_rules.adreno.statistics import Statistics, Turns
from snaplight.schedule_rules.adreno.traffic import WORD_BYTES, store_words, traffic_of
from snaplight.schedule_rules.adreno.work_items import (
    START_OPERATIONS,
    WorkGroup,
    WorkItems,
    own_loops,
    place,
)
from snaplight.targets import Limits, chip_of


@dataclass(frozen=True)
class NormalizationPlan:
    group: WorkGroup
    microseconds: float

    def __str__(self) -> str:
        return f"{self.group.splits} items a row" if self.group.splits > 1 else "one row an item"


class Normalization(AdrenoRule[RowMap, NormalizationPlan]):
    """One launch. Work-items share a row, and pool each statistic in local memory."""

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
        items = WorkItems(matched.rows, {}, plan.group, splits_are_neighbours=matched.rows_are_contiguous)
        turns = Turns(items, matched.along, items.held_split())
        statistics = Statistics(items)
        for statistic in matched.statistics:
            statistics.add(statistic, turns, items.position(), matched.lane, matched.is_lane_summed)
        axes = (*items.work_item, turns.step, turns.turn, matched.lane)
        values = items.position() | turns.position | statistics.totals
        tests = [*items.owned([])[1], turns.exists]
        stores = [one.substituting(values, axes).only_if(tests) for one in matched.outputs]

        blocks = {"origin": items.held, **statistics.blocks, "store": stores}
        sch = s_tir.Schedule(function_of(matched.func.params, blocks, matched.func.attrs))
        loops = own_loops(sch, "store", stores[0])
        sch.bind(group := loops[items.group], "blockIdx.x")
        items.arrange(sch, stores[0], loops, rolled=[turns.step])
        outermost = statistics.place(sch, group)
        items.arrange(sch, items.held[0], place(sch, "origin", items.held[0], group))
        for name, loop in outermost.items():
            sch.decompose_reduction(name, loop)
        return sch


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
