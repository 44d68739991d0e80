"""Spreads a reduction's outputs over work-items as register tiles, and stores them from there.

The reduction is first restated over tiles: its buffers are indexed by work-item, then by offset in the
tile. Every staged copy is then a plain box, which `compute_at` places exactly.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from snaplight.analysis.building import function_of
from snaplight.analysis.cost import WAVE, Count
from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    Var,
    all_of,
    cast,
    dtype_of,
    load,
    new_buffer,
    unflatten,
    variables,
)
from snaplight.analysis.reductions import LANES, FusedReduction
from snaplight.analysis.stages import Axis, Fold, Stage, vars_of, volume
from snaplight.targets import Limits

Loops = dict[Axis, LoopRV]
START_OPERATIONS = 100  # instructions with which a work-item finds its tile


class WorkGroup(NamedTuple):
    tiles: Count  # that a work-group covers
    splits: Count  # work-items that share one tile's reduction
    in_rounds: Count = False  # whether they pool it in parts, along the tile's first axis


def group_sizes(limits: Limits) -> list[int]:
    """Whole waves, unless the target allows less than one."""
    return sorted({min(waves * WAVE, limits.threads) for waves in (1, 2, 4)})


class Tiles:
    """The tiles of one plan. `tile` gives the axes that are tiled, in the order that tiles are numbered."""

    def __init__(
        self,
        reduction: FusedReduction,
        tile: Mapping[Axis, int],
        group: WorkGroup,
        interleave: int = 1,
        aligned: bool = False,
    ) -> None:
        """Runs of `interleave` neighbouring work-items differ only along the first axis of `tile`.

        A last tile that overhangs is moved inwards, so that its reads need no tests, unless it must stay
        `aligned`. Spare work-items repeat the last tile. Only the stores ask who owns an output.
        """
        self.reduction, self._in_rounds = reduction, group.in_rounds
        self.offsets = {axis: Axis.new(f"in_{axis.var.name}", size) for axis, size in tile.items()}
        sizes = {axis: 1 for axis in reduction.axes[:-1] if axis not in tile} | dict(tile)
        counts = {axis: -(-axis.extent // size) for axis, size in sizes.items()}
        total = math.prod(counts.values())
        self.group = Axis.new("group", -(-total // group.tiles))
        self.split, self.item = Axis.new("split", group.splits), Axis.new("item", group.tiles)

        number = self.group.var * group.tiles + self.item.var
        self._exists = number < total if total % group.tiles else None
        number = tirx.min(number, total - 1) if total % group.tiles else number
        first = next(iter(tile), None)
        extents = [count // interleave if axis is first else count for axis, count in counts.items()]
        *places, within = unflatten(number, [*extents, interleave])
        self._origin: dict[Axis, Expr] = {}
        self._starts: dict[Axis, Expr] = {}  # of what a tile owns, along the axes that it does not divide
        for (axis, size), place in zip(sizes.items(), places, strict=True):
            self._origin[axis] = start = (place * interleave + within if axis is first else place) * size
            if axis.extent % size:
                self._starts[axis] = start
                self._origin[axis] = start if aligned else tirx.min(start, axis.extent - size)
        self._held: list[Stage] = []
        self.origin = {axis: self.hold(start) for axis, start in self._origin.items()}

    @property
    def work_item(self) -> tuple[Axis, ...]:
        return self.group, self.split, self.item

    @property
    def outputs(self) -> tuple[Axis, ...]:
        """The axes of one tile's accumulators."""
        return (*self.offsets.values(), self.reduction.lane)

    def hold(self, value: Expr) -> Expr:
        """Compute a work-item's own number once: compilers do not move `get_local_id` out of a loop."""
        if not variables(value):
            return value
        self._held.append(stage := self.stage("origin", [], value))
        return read(stage)

    def position(self, *moved: Axis) -> dict[Var, Expr]:
        """The reduction's own axes at the tile's origin, or for those that are `moved`, within the tile."""
        return {
            axis.var: start + self.offsets[axis].var if axis in moved else start
            for axis, start in self.origin.items()
        }

    def stage(self, name: str, axes: Sequence[Axis], value: Expr, fold: Fold | None = None) -> Stage:
        """A stage that fills each work-item's own registers."""
        return in_registers(name, (*self.work_item, *axes), value, fold)

    def schedule(self, blocks: Mapping[str, Sequence[Stage]]) -> tuple[s_tir.Schedule, Loops]:
        """Bind the work-items, and store the outputs from "sum", the last of `blocks`.

        Returns the loops of "sum" too: the caller arranges them, and places the stages before it.
        """
        sums, func = blocks["sum"][0], self.reduction.func
        ending = self._pooled(sums.buffer) if self.split.extent > 1 else self._direct(sums.buffer)
        blocks = {**({"origin": self._held} if self._held else {}), **blocks, **ending}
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
        if self._held:
            sch.compute_at("origin", self.item_loop, preserve_unit_loops=True)
        if self.split.extent > 1:
            outermost = {**outermost, "total": sch.get_loops("total")[-2]}
        for name, loop in outermost.items():
            sch.decompose_reduction(name, loop)
        return sch

    def _spread(self, sch: s_tir.Schedule, loops: Loops) -> None:
        sch.bind(loops[self.split], "threadIdx.y")
        sch.bind(loops[self.item], "threadIdx.x")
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
        pool = new_buffer("pool", [axis.extent for axis in layout], dtype_of(sums), "shared")
        own = load(sums, vars_of(self.work_item + self.outputs))
        share = Stage(pool, (*outer, self.item, *tile, lane), vars_of(layout), own)

        turn, source = Axis.new("turn", -(-volume(tile) // splits)), Axis.new("source", splits)
        texel = turn.var * splits + self.split.var
        has_work = texel < volume(tile) if volume(tile) % splits else None
        # An item with no texel left sums the last one again, which keeps a test out of the loop.
        offsets = unflatten(tirx.min(texel, volume(tile) - 1), [axis.extent for axis in tile])
        partial = load(pool, [self.group.var, round_.var, source.var, *offsets, self.item.var, lane.var])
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
        moved = dict(zip(self.offsets, offsets, strict=True))
        position = {axis.var: start + moved.get(axis, 0) for axis, start in self._origin.items()}
        owned = [
            position[axis.var] < axis.extent if start is self._origin[axis] else position[axis.var] >= start
            for axis, start in self._starts.items()
        ]
        values = position | {self.reduction.total: total}
        stores = [output.substituting(values, axes) for output in self.reduction.outputs]
        return [
            replace(one, condition=all_of([self._exists, condition, *owned, one.condition])) for one in stores
        ]


def in_registers(name: str, axes: Sequence[Axis], value: Expr, fold: Fold | None) -> Stage:
    buffer = new_buffer(name, [axis.extent for axis in axes], dtype_of(value), "local")
    return Stage.filling(buffer, axes, value, fold)


def read(stage: Stage, values: Mapping[Axis, int | Expr] | None = None) -> Expr:
    """A load of the stage's buffer at the stage's own axes, except for those in `values`."""
    return load(stage.buffer, [(values or {}).get(axis, axis.var) for axis in stage.axes])


def own_loops(sch: s_tir.Schedule, name: str, stage: Stage) -> Loops:
    axes = stage.axes + stage.reduce_axes
    return dict(zip(axes, sch.get_loops(name)[-len(axes) :], strict=True))


def place(sch: s_tir.Schedule, name: str, stage: Stage, at: LoopRV) -> Loops:
    sch.compute_at(name, at, preserve_unit_loops=True)
    return own_loops(sch, name, stage)


def expand(sch: s_tir.Schedule, loops: Iterable[LoopRV]) -> None:
    """Unroll loops, so that what they index stays in registers. A last loop over lanes is vectorised."""
    loops = list(loops)
    for loop in loops:
        extent = sch.get(loop).extent.value
        if loop is loops[-1] and extent == LANES:
            sch.vectorize(loop)
        elif extent > 1:
            sch.unroll(loop)
