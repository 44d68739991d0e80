"""The rule for float16 convolutions and matmuls."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from tvm import ir, s_tir, tirx
from tvm.target import Target

from snaplight.analysis.building import function_of
from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    Var,
    cast,
    dtype_of,
    load,
    new_buffer,
    rewrite,
    substitute,
    unflatten,
)
from snaplight.analysis.extents import ceil_div
from snaplight.analysis.half_products import HalfProduct, match_half_product
from snaplight.analysis.stages import Axis, Fold, Stage, vars_of, volume
from snaplight.hexagon.halves import pair_product, word_of
from snaplight.hexagon.qfloat import LANES
from snaplight.schedule_rules.hexagon.base import HexagonRule
from snaplight.schedule_rules.hexagon.float_plan import FloatPlan, plan_half_product
from snaplight.schedule_rules.hexagon.tiles import tile_start
from snaplight.schedule_rules.hexagon.vtcm import stage_in_vtcm
from snaplight.targets import HVX_BYTES, hexagon_of


class FloatProduct(HexagonRule[HalfProduct, FloatPlan]):
    """Register tiles of float32 sums. A multiply takes two channels of a pixel, for 32 features."""

    name = "float_product"
    knobs = ("rows", "vectors")

    def match(self, func: tirx.PrimFunc) -> HalfProduct:
        return match_half_product(func)

    def plan(self, matched: HalfProduct, target: Target) -> Sequence[FloatPlan]:
        return plan_half_product(matched, hexagon_of(target))

    def schedule(self, matched: HalfProduct, plan: FloatPlan) -> s_tir.Schedule:
        tiled, func = _TiledProduct(matched, plan), matched.reduction.func
        ahead = {f"prepare{n}": [stage] for n, stage in enumerate(tiled.ahead)}
        blocks = {"sum": [tiled.sum], "total": [tiled.total], **tiled.ending}
        sch = s_tir.Schedule(
            _claiming_whole_buffers(function_of(func.params, ahead | blocks, func.attrs), ahead)
        )
        for name in ahead:
            *outer, _, lane = sch.get_loops(name)
            sch.vectorize(lane)
            if outer:
                sch.parallel(sch.fuse(*outer))

        depth = len(tiled.panels + tiled.tiles)
        sch.merge(*(sch.get_loops(name)[depth - 1] for name in blocks))
        loops = sch.get_loops("sum")
        tile, steps = loops[depth : depth + 3], loops[depth + 3 :]
        sch.reorder(*steps, *tile)
        for row, vector, lane in (tile, sch.get_loops("total")[depth:]):
            sch.unroll(row)
            sch.unroll(vector)
            sch.vectorize(lane)
        for name in tiled.ending:
            sch.vectorize(sch.get_loops(name)[-1])
        if plan.weights.in_vtcm:
            panel = sch.fuse(*loops[: len(tiled.panels)])
            stage_in_vtcm(sch, "sum", tiled.ahead[-1].buffer, panel)
            sch.parallel(sch.fuse(*loops[len(tiled.panels) : depth]))
        else:
            sch.parallel(sch.fuse(*loops[:depth]))
        sch.decompose_reduction("sum", steps[0])
        return sch


class _TiledProduct:
    """A product restated over panels of weights and tiles of pixels."""

    def __init__(self, product: HalfProduct, plan: FloatPlan) -> None:
        self.product = product
        *others, pixel = product.pixels
        features = volume(product.features)
        self.width = min(plan.vectors * LANES, features)
        panel, self._first_feature = _steps("panel", features, self.width)
        tile, first_pixel = _steps("tile", pixel.extent, plan.rows)
        self.panels, self.tiles = (*product.groups, panel), (*others, tile)
        row, vector, lane = Axis.new("row", plan.rows), Axis.new("vector", plan.vectors), Axis.new("o", LANES)
        self._pair = Axis.new("pair", ceil_div(product.channel.extent, 2))
        steps, outer = (*product.taps, self._pair), self.panels + self.tiles
        column, at_pixel = vector.var * LANES + lane.var, {pixel.var: first_pixel + row.var}

        self.ahead = [_in_vectors(stage) for stage in product.producers]
        if plan.packs_weights:
            # Lanes past the last feature are neither packed nor stored.
            shape = [*(axis.extent for axis in self.panels + steps), plan.vectors * LANES]
            packed, feature = new_buffer("packed", shape, "uint32"), Axis.new("feature", self.width)
            packing = Stage.filling(packed, (*self.panels, *steps, feature), self._weights(feature.var))
            self.ahead.append(_in_vectors(packing))
            weights = load(packed, [*vars_of(self.panels + steps), column])
        else:
            weights = self._weights(column)

        axes = (*outer, row, vector, lane)
        sums = new_buffer("sums", [axis.extent for axis in axes], "float32", "local")
        term = pair_product(weights, *self._two_channels(substitute(product.data, at_pixel)))
        self.sum = Stage.filling(sums, axes, term, Fold(steps, tirx.Add, tirx.const(0, "float32")))
        # The sums leave their registers here, so that the epilogue can be a loop.
        shape = [*(axis.extent for axis in (*outer, row)), plan.vectors * LANES]
        totals = new_buffer("totals", shape, "float32", "local")
        self.total = Stage(totals, axes, (*vars_of((*outer, row)), column), load(sums, vars_of(axes)))

        owned = at_pixel[pixel.var] >= tile.var * plan.rows if pixel.extent % plan.rows else None
        self.ending = self._ending(totals, (*outer, row), at_pixel, owned)

    def _ending(
        self, totals: Buffer, rows: Sequence[Axis], at_pixel: dict[Var, Expr], owned: Expr | None
    ) -> dict[str, list[Stage]]:
        """The epilogue of each row of a tile, and its stores."""
        reduction = self.product.reduction
        unit = {axis.var: 0 for axis in reduction.axes if axis.extent == 1 and axis not in rows}

        def outputs(axes: Sequence[Axis], column: Expr, feature: Expr) -> list[Stage]:
            total = cast(load(totals, [*vars_of(rows), column]), dtype_of(reduction.total))
            values = unit | at_pixel | self._features(feature) | {reduction.total: total}
            return [one.substituting(values, (*rows, *axes)) for one in reduction.outputs]

        lane = Axis.new("o", _whole_lanes(self.width, 2 * LANES))
        part, start = _steps("part", self.width, lane.extent)
        column = start + lane.var
        stores = [one.only_if([owned]) for one in outputs((part, lane), column, column)]
        if self.width >= LANES or any(one.condition is not None for one in reduction.outputs):
            return {"store": stores}
        # LLVM does the arithmetic of a shorter vector lane by lane, so only the store is short.
        whole, finished = Axis.new("o", LANES), []
        for number, one in enumerate(outputs((whole,), whole.var, tirx.min(whole.var, self.width - 1))):
            buffer = new_buffer("finished", one.shape, dtype_of(one.buffer), "local")
            finished.append(Stage.filling(buffer, one.axes, one.value))
            stores[number] = replace(stores[number], value=load(buffer, [*vars_of(rows), column]))
        return {"finish": finished, "store": stores}

    def _features(self, column: Expr) -> dict[Var, Expr]:
        axes = self.product.features
        places = unflatten(self._first_feature + column, [axis.extent for axis in axes])
        return dict(zip(vars_of(axes), places, strict=True))

    def _weights(self, column: Expr) -> Expr:
        return word_of(*self._two_channels(substitute(self.product.weight, self._features(column))))

    def _two_channels(self, factor: Expr) -> tuple[Expr, Expr]:
        channel, even = self.product.channel, self._pair.var * 2
        first, second = (substitute(factor, {channel.var: even + n}) for n in (0, 1))
        if channel.extent % 2:
            second = tirx.if_then_else(even + 1 < channel.extent, second, tirx.const(0, "float16"))
        return first, second


def _claiming_whole_buffers(func: tirx.PrimFunc, names: Container[str]) -> tirx.PrimFunc:
    """TVM cannot prove that vectors which are moved inwards cover a buffer, and then refuses `cache_read`."""

    def claim(block: s_tir.SBlock) -> s_tir.SBlock:
        if block.name_hint not in names:
            return block
        writes = [
            tirx.BufferRegion(one.source, list(map(ir.Range, one.source.shape))) for one in block.writes
        ]
        return s_tir.SBlock(block.iter_vars, block.reads, writes, block.name_hint, block.body)

    return func.with_body(rewrite(func.body, s_tir.SBlock, claim))


def _steps(name: str, extent: int, size: int) -> tuple[Axis, Expr]:
    """An axis that covers `extent` in steps of `size`, and where each step starts."""
    axis = Axis.new(name, ceil_div(extent, size))
    return axis, tile_start(axis.var, size, extent)


def _whole_lanes(extent: int, most: int) -> int:
    """A power of two, because LLVM's Hexagon back end takes vectors of other lengths apart."""
    return min(most, 1 << extent.bit_length() - 1)


def _in_vectors(stage: Stage) -> Stage:
    """The stage with its last axis cut into vectors of the widest type that it reads."""
    *outer, last = stage.axes or (Axis.new("point", 1),)
    widest = max(buffer.dtype.itemsize for buffer in stage.sources or [stage.buffer])
    lane = Axis.new("lane", _whole_lanes(last.extent, HVX_BYTES // widest))
    part, start = _steps("part", last.extent, lane.extent)
    return stage.substituting({last.var: start + lane.var}, (*outer, part, lane))
