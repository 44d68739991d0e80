"""The rule for pooling, and for any other single reduction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import s_tir, tirx
from tvm.target import Target

from snaplight.analysis.cost import READS_IN_FLIGHT, Grid, Work, estimate_microseconds
from snaplight.analysis.expressions import cast, dtype_of, substitute
from snaplight.analysis.reductions import FusedReduction, match_general_reduction
from snaplight.analysis.stages import Fold, volume
from snaplight.analysis.widths import widen_floats
from snaplight.records import Data
from snaplight.schedule_rules.adreno.base import AdrenoRule
from snaplight.schedule_rules.adreno.statistics import Turns
from snaplight.schedule_rules.adreno.tiles import Tiles
from snaplight.schedule_rules.adreno.traffic import WORD_BYTES, store_words, traffic_of
from snaplight.schedule_rules.adreno.work_items import START_OPERATIONS, WorkGroup, expand, group_sizes
from snaplight.targets import Limits, chip_of

MOST_UNROLLED_TERMS = 16
REGISTERS = 12  # what Mesa allocates for one texel and a few terms in flight
SPLITS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class ReductionPlan:
    group: WorkGroup
    unroll: int  # terms in one step
    microseconds: float

    def __str__(self) -> str:
        return f"split {self.group.splits} ways" if self.group.splits > 1 else "one output an item"


class Reduction(AdrenoRule[FusedReduction, ReductionPlan]):
    """One output texel a work-item. Where outputs are few, work-items share them through one barrier."""

    name = "reduction"
    knobs = ("group_tiles", "split")

    def match(self, func: tirx.PrimFunc) -> FusedReduction:
        return match_general_reduction(func)

    def plan(self, matched: FusedReduction, target: Target) -> Sequence[ReductionPlan]:
        limits, terms = Limits.of(target), int(volume(matched.fold.axes))
        total_bytes = matched.lane.extent * np.dtype(dtype_of(matched.total)).itemsize
        groups = shared_groups(terms, total_bytes, limits)
        tiles, splits = np.array([(group.tiles, group.splits) for group in groups]).T
        each = -(-terms // splits)
        row = int(matched.fold.axes[-1].extent)  # unrolling a whole row leaves no division in the loop
        by_rows = (splits == 1) & (1 < row <= MOST_UNROLLED_TERMS)
        unrolls = np.where(each <= MOST_UNROLLED_TERMS, each, np.where(by_rows, row, READS_IN_FLIGHT))
        threads = tiles * splits
        grid = Grid(
            -(-int(volume(matched.axes[:-1])) // tiles), threads, (splits > 1) * threads * total_bytes
        )
        work = _work(matched, each, splits, total_bytes)
        times = estimate_microseconds(chip_of(target), work, grid, matched.dram_bytes)
        order = np.argsort(times, kind="stable")
        return [ReductionPlan(groups[i], int(unrolls[i]), round(float(times[i]), 1)) for i in order]

    def settings(self, plan: ReductionPlan) -> Data:
        return dict(zip(self.knobs, plan.group[:2], strict=True))

    def schedule(self, matched: FusedReduction, plan: ReductionPlan) -> s_tir.Schedule:
        fold, tiles = matched.fold, Tiles(matched, {}, plan.group)
        turns = Turns(tiles, fold.axes, tiles.held_split() if plan.group.splits > 1 else 0, plan.unroll)
        term = substitute(widen_floats(matched.term), tiles.position() | turns.position)
        identity = cast(fold.identity, dtype_of(term))
        if turns.exists is not None:
            term = tirx.if_then_else(turns.exists, term, identity)
        sums = tiles.stage("sum", tiles.outputs, term, Fold((turns.step, turns.turn), fold.combine, identity))

        sch, loops = tiles.schedule({"sum": [sums]})
        sch.reorder(loops[turns.step], loops[turns.turn], loops[matched.lane])
        expand(sch, [loops[turns.turn], loops[matched.lane]])
        return tiles.finish(sch, {"sum": loops[turns.step]})


def shared_groups(terms: int, item_bytes: int, limits: Limits) -> list[WorkGroup]:
    """The ways to share a reduction, where each work-item then puts `item_bytes` in local memory."""
    return [
        WorkGroup(size // splits, splits)
        for size in group_sizes(limits)
        for splits in SPLITS
        if splits == 1 or (splits <= min(size, terms) and size * item_bytes <= limits.local_bytes)
    ]


def _work(reduction: FusedReduction, terms: np.ndarray, splits: np.ndarray, total_bytes: int) -> Work:
    lane = reduction.lane
    term = traffic_of([reduction.term], [lane])
    epilogue = traffic_of([output.value for output in reduction.outputs], [lane])
    pooled = (splits > 1) * splits
    # Each term also costs its coordinates, about four operations an axis.
    per_term = term.operations + lane.extent + 4 * len(reduction.fold.axes)
    return Work(
        half_operations=0,
        full_operations=terms * per_term + pooled * lane.extent + epilogue.operations + START_OPERATIONS,
        texture_words=terms * term.texture_words + epilogue.texture_words / splits,
        buffer_words=terms * term.buffer_words
        + (epilogue.buffer_words + store_words(reduction.outputs, lane)) / splits,
        local_words=(splits > 1) * 2 * max(1, total_bytes / WORD_BYTES),
        read_waits=np.ceil(terms * term.reads / READS_IN_FLIGHT) + 1,
        local_waits=pooled,
        registers=REGISTERS,
    )
