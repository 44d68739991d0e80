"""The rule for Winograd's input and output transforms, and for any other small fixed linear map."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import s_tir, tirx
from tvm.target import Target

from snaplight.analysis.cost import READS_IN_FLIGHT, Grid, Work, estimate_microseconds
from snaplight.analysis.expressions import index, substitute
from snaplight.analysis.reductions import LANES, match_general_reduction
from snaplight.analysis.stages import vars_of
from snaplight.analysis.transforms import Transform, match_transform
from snaplight.schedule_rules.adreno.base import AdrenoRule
from snaplight.schedule_rules.adreno.tiles import Tiles
from snaplight.schedule_rules.adreno.traffic import store_words, traffic_of
from snaplight.schedule_rules.adreno.work_items import WorkGroup, expand, group_sizes, place, read
from snaplight.targets import Limits, chip_of


@dataclass(frozen=True)
class TransformPlan:
    group: WorkGroup
    outputs: int  # texels of one work-item
    microseconds: float

    @property
    def group_tiles(self) -> int:
        return self.group.tiles

    def __str__(self) -> str:
        return f"{self.outputs} outputs an item"


class TileTransform(AdrenoRule[Transform, TransformPlan]):
    """A work-item reads one tile's inputs once, and computes all its outputs with constant coefficients."""

    name = "transform"
    knobs = ("group_tiles",)

    def match(self, func: tirx.PrimFunc) -> Transform:
        return match_transform(match_general_reduction(func))

    def plan(self, matched: Transform, target: Target) -> Sequence[TransformPlan]:
        """One wave a work-group comes first: a tile takes so many registers that larger ones fit badly."""
        reduction, threads = matched.reduction, np.array(group_sizes(Limits.of(target)))
        tiles = math.prod(-(-axis.extent // matched.tile.get(axis, 1)) for axis in reduction.axes[:-1])
        grid = Grid(-(-tiles // threads), threads, 0)
        times = estimate_microseconds(chip_of(target), _work(matched), grid, reduction.dram_bytes)
        return [
            TransformPlan(WorkGroup(size, 1), len(matched.matrix), round(time, 2))
            for size, time in zip(threads.tolist(), times.tolist(), strict=True)
        ]

    def schedule(self, matched: Transform, plan: TransformPlan) -> s_tir.Schedule:
        taps, lane = matched.reduction.fold.axes, matched.reduction.lane
        tiles = Tiles(matched.reduction, matched.tile, plan.group, aligned=True)
        window = tiles.stage("window", [*taps, lane], substitute(matched.operand, tiles.position()))
        inputs = [
            read(window, dict(zip(taps, at, strict=True))) for at in np.ndindex(*(tap.extent for tap in taps))
        ]
        sums = tiles.stage("sum", tiles.outputs, inputs[0])
        rows = [
            replace(
                sums,
                axes=(*tiles.work_item, lane),
                indices=(*vars_of(tiles.work_item), *map(index, offsets), lane.var),
                value=_combination(row, inputs),
            )
            for offsets, row in zip(np.ndindex(*matched.tile.values()), matched.matrix, strict=True)
        ]
        sch, loops = tiles.schedule({"window": [window], "sum": rows})
        expand(sch, [loops[lane]])
        expand(sch, place(sch, "window", window, tiles.item_loop).values())
        return tiles.finish(sch, {})


def _combination(coefficients: np.ndarray, inputs: Sequence[tirx.Expr]) -> tirx.Expr:
    terms = [
        one * tirx.const(c, "float32") for c, one in zip(coefficients.tolist(), inputs, strict=True) if c
    ]
    return sum(terms[1:], terms[0]) if terms else tirx.const(0, "float32")


def _work(transform: Transform) -> Work:
    reduction, (outputs, inputs) = transform.reduction, transform.matrix.shape
    operand = traffic_of([transform.operand], [reduction.lane])
    epilogue = traffic_of([output.value for output in reduction.outputs], [reduction.lane])
    return Work(
        half_operations=0,
        full_operations=LANES * np.count_nonzero(transform.matrix)
        + inputs * operand.operations
        + outputs * epilogue.operations,
        texture_words=inputs * operand.texture_words + outputs * epilogue.texture_words,
        buffer_words=inputs * operand.buffer_words + outputs * store_words(reduction.outputs, reduction.lane),
        local_words=0,
        read_waits=(inputs * operand.reads + outputs * epilogue.reads) / READS_IN_FLIGHT,
        local_waits=0,
        registers=max(inputs, outputs) + 8,
    )
