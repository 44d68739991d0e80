"""Stores a reduction's register tiles, after pooling them where work-items share one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from snaplight.analysis.building import function_of
from snaplight.analysis.expressions import Buffer, Expr, Var, cast, dtype_of, load, unflatten
from snaplight.analysis.reductions import LANES, FusedReduction
from snaplight.analysis.stages import Axis, Fold, Stage, vars_of, volume
from snaplight.schedule_rules.adreno.statistics import Statistics, Turns
from snaplight.schedule_rules.adreno.work_items import (
    Loops,
    WorkGroup,
    WorkItems,
    expand,
    in_local_memory,
    in_registers,
    own_loops,
    place,
    read,
)


class Tiles(WorkItems):
    """The tiles of one plan."""

    def __init__(
        self, reduction: FusedReduction, tile: Mapping[Axis, int], group: WorkGroup, **order: Any
    ) -> None:
        super().__init__(reduction.axes[:-1], tile, group, **order)
        self.reduction, self._in_rounds = reduction, group.in_rounds
        self._statistics = Statistics(self)
        for statistic in reduction.statistics:
            *along, lane = axes = statistic.fold.axes
            along, lane = (along, lane) if lane.extent == LANES else (list(axes), Axis.new("lane", 1))
            self._statistics.add(statistic, Turns(self, along, self.split.var), {}, lane, is_lane_summed=True)

    def position(self, *moved: Axis) -> dict[Var, Expr]:
        return super().position(*moved) | self._statistics.totals

    @property
    def outputs(self) -> tuple[Axis, ...]:
        """The axes of one tile's accumulators."""
        return (*self.offsets.values(), self.reduction.lane)

    def schedule(self, blocks: Mapping[str, Sequence[Stage]]) -> tuple[s_tir.Schedule, Loops]:
        """Bind the work-items, and store the outputs from "sum", the last of `blocks`.

        Returns the loops of "sum" too: the caller arranges them, and places the stages before it.
        """
        sums, func = blocks["sum"][0], self.reduction.func
        ending = self._pooled(sums.buffer) if self.split.extent > 1 else self._direct(sums.buffer)
        blocks = {
            **({"origin": self.held} if self.held else {}),
            **self._statistics.blocks,
            **blocks,
            **ending,
        }
        sch = s_tir.Schedule(function_of(func.params, blocks, func.attrs))
        if self.split.extent == 1:
            sch.merge(*(sch.get_loops(name)[len(self.work_item) - 1] for name in ("sum", "store")))
        loops = own_loops(sch, "store", ending["store"][0])
        sch.bind(loops[self.group], "blockIdx.x")
        self._spread(sch, loops)
        if self.split.extent > 1:
            self._place_pool(sch, loops, ending["share"][0], ending["total"][0])
            own = place(sch, "sum", sums, loops[self.group])
            self._spread(sch, {axis: own[axis] for axis in self.work_item})
        loops = own_loops(sch, "sum", sums)
        self.item_loop = loops[self.item]
        return sch, loops

    def _place_pool(self, sch: s_tir.Schedule, store: Loops, share: Stage, total: Stage) -> None:
        (_, round_, *_, turn, lane), (source,) = total.axes, total.reduce_axes
        loops = place(sch, "total", total, store[turn])
        self._spread(sch, place(sch, "share", share, store[round_]))
        sch.reorder(loops[source], loops[lane])
        expand(sch, [loops[lane]])

    def finish(self, sch: s_tir.Schedule, outermost: Mapping[str, LoopRV]) -> s_tir.Schedule:
        """Start each reduction ahead of its outermost loop. This comes last, or `vectorize` refuses."""
        if self._statistics.blocks:
            outermost = {**outermost, **self._statistics.place(sch, sch.get_loops("store")[0])}
        if self.held:
            sch.compute_at("origin", self.item_loop, preserve_unit_loops=True)
        if self.split.extent > 1:
            outermost = {**outermost, "total": sch.get_loops("total")[-2]}
        for name, loop in outermost.items():
            sch.decompose_reduction(name, loop)
        return sch

    def _spread(self, sch: s_tir.Schedule, loops: Loops) -> None:
        self.bind(sch, loops)
        expand(sch, [loop for axis, loop in loops.items() if axis not in self.work_item])

    def _direct(self, sums: Buffer) -> dict[str, list[Stage]]:
        axes = self.work_item + self.outputs
        return {"store": self._stores(axes, vars_of(self.offsets.values()), load(sums, vars_of(axes)), None)}

    def _pooled(self, sums: Buffer) -> dict[str, list[Stage]]:
        """Work-items put their partial tiles in local memory; after a barrier each finishes a share."""
        lane, fold, splits = self.reduction.lane, self.reduction.fold, self.split.extent
        tile = list(self.offsets.values())
        round_ = tile.pop(0) if self._in_rounds else Axis.new("round", 1)
        outer = (self.group, round_, self.split)
        # Neighbouring work-items use neighbouring addresses, so they do not contend for a bank.
        layout = (*outer, *tile, self.item, lane)
        own = load(sums, vars_of(self.work_item + self.outputs))
        share = in_local_memory("pool", (*outer, self.item, *tile, lane), layout, own)

        turn, source = Axis.new("turn", -(-volume(tile) // splits)), Axis.new("source", splits)
        texel = turn.var * splits + self.split.var
        has_work = texel < volume(tile) if volume(tile) % splits else None
        # An item with no texel left sums the last one again, which keeps a test out of the loop.
        offsets = unflatten(tirx.min(texel, volume(tile) - 1), [axis.extent for axis in tile])
        partial = read(share, {self.split: source.var, **dict(zip(tile, offsets, strict=True))})
        partial = cast(partial, dtype_of(self.reduction.total))
        combine = Fold((source,), fold.combine, cast(fold.identity, dtype_of(partial)))
        total = in_registers("total", (*outer, self.item, turn, lane), partial, combine)
        offsets = [round_.var] * self._in_rounds + offsets
        return {
            "share": [share],
            "total": [total],
            "store": self._stores(total.axes, offsets, read(total), has_work),
        }

    def _stores(
        self, axes: Sequence[Axis], offsets: Sequence[Expr], total: Expr, condition: Expr | None
    ) -> list[Stage]:
        position, owned = self.owned(offsets)
        values = position | self._statistics.totals | {self.reduction.total: total}
        stores = [output.substituting(values, axes) for output in self.reduction.outputs]
        return [one.only_if([*owned, condition]) for one in stores]
