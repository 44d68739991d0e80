"""Reductions along a row whose results every work-item that shares the row then knows."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from snaplight.analysis.cost import READS_IN_FLIGHT
from snaplight.analysis.expressions import Expr, Var, cast, dtype_of, substitute, unflatten
from snaplight.analysis.extents import ceil_div
from snaplight.analysis.reductions import Statistic
from snaplight.analysis.stages import Axis, Fold, Stage, vars_of, volume
from snaplight.schedule_rules.adreno.work_items import WorkItems, expand, place, read


class Turns:
    """How the work-items of a tile take turns along some axes, a few texels a step."""

    def __init__(
        self, items: WorkItems, along: Sequence[Axis], own: Expr, most: int = READS_IN_FLIGHT
    ) -> None:
        texels, splits = volume(along), items.split.extent
        self.turn = Axis.new("turn", min(most, ceil_div(int(texels), splits)))
        self.step = Axis.new("step", ceil_div(texels, splits * self.turn.extent))
        number = (self.step.var * self.turn.extent + self.turn.var) * splits + own
        self.exists = number < texels if texels % (splits * self.turn.extent) else None
        # Past the end it reads the last texel again, which keeps branches out of the loop.
        number = number if self.exists is None else tirx.min(number, texels - 1)
        self.position = dict(
            zip(vars_of(along), unflatten(number, [one.extent for one in along]), strict=True)
        )


class Statistics:
    """The blocks that compute them. `totals` holds what stands for each result."""

    def __init__(self, items: WorkItems) -> None:
        self._items, self._source = items, Axis.new("source", items.split.extent)
        self._steps: set[Axis] = set()
        self.blocks: dict[str, list[Stage]] = {}
        self.totals: dict[Var, Expr] = {}

    def add(
        self,
        statistic: Statistic,
        turns: Turns,
        position: Mapping[Var, Expr],
        lane: Axis,
        is_lane_summed: bool,
    ) -> None:
        items, combine = self._items, statistic.fold.combine
        identity = cast(statistic.fold.identity, dtype_of(statistic.total))
        term = substitute(statistic.term, {**position, **turns.position, **self.totals})
        terms = items.stage("terms", [turns.step, turns.turn, lane], term)
        term = read(terms) if turns.exists is None else tirx.Select(turns.exists, read(terms), identity)
        partial = items.stage("partial", [lane], term, Fold((turns.step, turns.turn), combine, identity))
        own = read(partial)
        if is_lane_summed:
            own = functools.reduce(combine, (read(partial, {lane: n}) for n in range(lane.extent)))
            lane = Axis.new("lane", 1)
        pool = items.shared("pool", (*items.work_item, lane), (*items.work_item, lane), own)
        others = read(pool, {items.split: self._source.var} if self._source.extent > 1 else {})
        total = items.stage("total", [lane], others, Fold((self._source,), combine, identity))
        stages = {"terms": terms, "partial": partial, "pool": pool, "total": total}
        self.blocks |= {f"{name}{len(self.totals)}": [stage] for name, stage in stages.items()}
        self.totals[statistic.total] = read(total, {lane: 0} if lane.extent == 1 else {})
        self._steps.add(turns.step)

    def place(self, sch: s_tir.Schedule, group: LoopRV) -> dict[str, LoopRV]:
        """Once their readers are placed. Returns the first summed loop of each reduction."""
        outermost: dict[str, LoopRV] = {}
        for name, (stage,) in reversed(self.blocks.items()):
            if not self._steps.isdisjoint(stage.axes):  # one step's terms, for the reduction just placed
                expand(sch, place(sch, name, stage, next(reversed(outermost.values()))).values())
                continue
            loops = place(sch, name, stage, group)
            self._items.arrange(sch, stage, loops, rolled={*self._steps, self._source})
            if stage.fold:
                outermost[name] = loops[stage.reduce_axes[0]]
        return outermost
