"""Numbers a kernel's work-items, and gives each a tile of some axes.

A kernel is first restated over tiles: its buffers are indexed by work-item, then by offset in the tile.
Every staged copy is then a plain box, which `compute_at` places exactly.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from snaplight.analysis.cost import WAVE, Count
from snaplight.analysis.expressions import (
    Expr,
    Var,
    dtype_of,
    is_constant,
    load,
    new_buffer,
    unflatten,
    variables,
)
from snaplight.analysis.extents import ceil_div, is_symbolic
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Fold, Stage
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


class WorkItems:
    """`tile` gives those of `axes` that are tiled, in the order that tiles are numbered."""

    def __init__(
        self,
        axes: Sequence[Axis],
        tile: Mapping[Axis, int],
        group: WorkGroup,
        interleave: int = 1,
        aligned: bool = False,
        splits_are_neighbours: bool = False,
    ) -> None:
        """Runs of `interleave` neighbouring work-items differ only along the first axis of `tile`.

        A last tile that overhangs is moved inwards, so that its reads need no tests, unless it must stay
        `aligned` or its axis is symbolic. Spare work-items repeat the last tile. Only the stores ask who
        owns an output.
        """
        self.offsets = {axis: Axis.new(f"in_{axis.var.name}", size) for axis, size in tile.items()}
        sizes = {axis: 1 for axis in axes if axis not in tile} | dict(tile)
        counts = {axis: ceil_div(axis.extent, size) for axis, size in sizes.items()}
        total = math.prod(counts.values())
        self.group = Axis.new("group", ceil_div(total, group.tiles))
        self.split, self.item = Axis.new("split", group.splits), Axis.new("item", group.tiles)
        self._by_speed = (self.split, self.item) if splits_are_neighbours else (self.item, self.split)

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
                stays = aligned or is_symbolic(axis.extent)
                self._origin[axis] = start if stays else tirx.min(start, axis.extent - size)
        self.held: list[Stage] = []
        self.origin = {axis: self.hold(start) for axis, start in self._origin.items()}

    @property
    def work_item(self) -> tuple[Axis, ...]:
        return self.group, self.split, self.item

    def hold(self, value: Expr) -> Expr:
        """Compute a work-item's own number once: compilers do not move `get_local_id` out of a loop."""
        if not variables(value):
            return value
        self.held.append(stage := self.stage("origin", [], value))
        return read(stage)

    def held_split(self) -> Expr:
        """Which of its tile's work-items this is. It is plainly not negative, so divisions need no sign."""
        return tirx.max(self.hold(self.split.var), 0)

    def position(self, *moved: Axis) -> dict[Var, Expr]:
        """The axes at the tile's origin, or for those that are `moved`, within the tile. For reads."""
        position = {axis.var: start for axis, start in self.origin.items()}
        for axis in moved:
            position[axis.var] += self.offsets[axis].var
            if self.overhangs(axis):
                position[axis.var] = tirx.min(position[axis.var], axis.extent - 1)
        return position

    def overhangs(self, axis: Axis) -> bool:
        return self._starts.get(axis) is self._origin[axis]

    def owned(self, offsets: Sequence[Expr]) -> tuple[dict[Var, Expr], list[Expr | None]]:
        """The axes at these offsets in the tile, and the tests of whether this work-item stores there."""
        moved = dict(zip(self.offsets, offsets, strict=True))
        position = {axis.var: start + moved.get(axis, 0) for axis, start in self._origin.items()}
        tests = [
            position[axis.var] < axis.extent if self.overhangs(axis) else position[axis.var] >= start
            for axis, start in self._starts.items()
        ]
        return position, [self._exists, *tests]

    def stage(self, name: str, axes: Sequence[Axis], value: Expr, fold: Fold | None = None) -> Stage:
        """A stage that fills each work-item's own registers."""
        return in_registers(name, (*self.work_item, *axes), value, fold)

    def shared(self, name: str, axes: Sequence[Axis], layout: Sequence[Axis], value: Expr) -> Stage:
        """A stage that the work-items of one tile read from each other. A lone one keeps it in registers."""
        if self.split.extent == 1:
            return in_registers(name, axes, value, None)
        return in_local_memory(name, axes, layout, value)

    def bind(self, sch: s_tir.Schedule, loops: Loops) -> None:
        for axis, tag in zip(self._by_speed, ("threadIdx.x", "threadIdx.y"), strict=True):
            sch.bind(loops[axis], tag)

    def arrange(self, sch: s_tir.Schedule, stage: Stage, loops: Loops, rolled: Collection[Axis] = ()) -> None:
        """Bind a stage's work-items. Its sum goes outside its tile, and all but `rolled` is unrolled."""
        own = [*stage.reduce_axes, *stage.axes[stage.axes.index(self.item) + 1 :]]
        sch.reorder(*(loops[axis] for axis in (self.item, *own)))
        self.bind(sch, loops)
        expand(sch, (loops[axis] for axis in own if axis not in rolled))


def in_registers(name: str, axes: Sequence[Axis], value: Expr, fold: Fold | None) -> Stage:
    buffer = new_buffer(name, [axis.extent for axis in axes], dtype_of(value), "local")
    return Stage.filling(buffer, axes, value, fold)


def in_local_memory(name: str, axes: Sequence[Axis], layout: Sequence[Axis], value: Expr) -> Stage:
    """A stage over `axes` that the whole work-group can read. `layout` orders them in memory."""
    buffer = new_buffer(name, [axis.extent for axis in layout], dtype_of(value), "shared")
    return Stage(buffer, tuple(axes), tuple(axis.var for axis in layout), value)


def read(stage: Stage, values: Mapping[Axis, int | Expr] | None = None) -> Expr:
    """A load of what the stage stores at its own axes, except for those in `values`."""
    changed = {axis.var: value for axis, value in (values or {}).items()}
    return load(stage.buffer, [changed.get(at, at) for at in stage.indices])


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
        extent = sch.get(loop).extent
        if loop is loops[-1] and is_constant(extent, LANES):
            sch.vectorize(loop)
        elif isinstance(extent, tirx.IntImm) and extent.value > 1:
            sch.unroll(loop)


def sum_over(axes: Sequence[Axis], term: Expr) -> Fold:
    return Fold(tuple(axes), tirx.Add, tirx.const(0, dtype_of(term)))
