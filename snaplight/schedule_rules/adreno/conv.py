"""The rule for convolutions and matmuls over packed channels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import s_tir, tirx
from tvm.target import Target

from snaplight.analysis.convolutions import Convolution, Slide, match_convolution
from snaplight.analysis.expressions import Expr, Var, cast, dtype_of, substitute, variables
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reductions import LANES, match_general_reduction
from snaplight.analysis.stages import Axis, Stage
from snaplight.analysis.widths import widen_floats
from snaplight.errors import InputError
from snaplight.records import Data
from snaplight.schedule_rules.adreno.base import AdrenoRule
from snaplight.schedule_rules.adreno.conv_plan import ConvPlan, Tile, plan_convolution, valid_plan
from snaplight.schedule_rules.adreno.conv_problem import ConvProblem, Travel
from snaplight.schedule_rules.adreno.tiles import Tiles
from snaplight.schedule_rules.adreno.work_items import WorkGroup, expand, place, read, sum_over
from snaplight.targets import Limits, chip_of
from snaplight.texture.scopes import is_texture

MOST_INTERLEAVED_SLICES = 8


class Conv(AdrenoRule[tuple[Convolution, ConvProblem], ConvPlan]):
    """Register tiles over pixels and output slices, with a tile's input window read once for all taps."""

    name = "conv"
    knobs = (
        *("rows", "columns", "slices", "step_slices", "step_columns", "step_rows"),  # as in a Tile
        *("group_tiles", "split", "in_rounds"),  # as in a WorkGroup
    )

    _recognise = staticmethod(match_convolution)

    def __init__(self, accumulate: str = "float32") -> None:
        if accumulate not in ("float16", "float32"):
            raise InputError(f"accumulate must be 'float32' or 'float16', not {accumulate!r}")
        self.accumulate = accumulate

    def match(self, func: tirx.PrimFunc) -> tuple[Convolution, ConvProblem]:
        conv = self._recognise(match_general_reduction(func))
        # One pixel uses each weight once, so it waits for memory and float32 products cost nothing.
        has_one_pixel = conv.rows.pixel.extent * conv.columns.pixel.extent == 1
        if self.accumulate == "float32":
            widens = has_one_pixel or not conv.has_trained_weights
        else:
            widens = conv.is_depthwise and not conv.has_trained_weights
        if widens:
            conv = replace(conv, data=widen_floats(conv.data), weight=widen_floats(conv.weight))
        return conv, ConvProblem.of(conv, self.accumulate)

    def plan(self, matched: tuple[Convolution, ConvProblem], target: Target) -> Sequence[ConvPlan]:
        return plan_convolution(matched[1], chip_of(target), Limits.of(target))

    def problem(self, func: tirx.PrimFunc, matched: tuple[Convolution, ConvProblem]) -> Data:
        """In the terms of the layer, so that it outlasts a change in how tensors are laid out."""
        conv, problem = matched
        slides = problem.rows, problem.columns
        tensors = list(filter(tirx.is_buffer_var, func.params))
        textures = sum(is_texture(param.scope()) for param in tensors)
        return {
            "batch": problem.batch,
            "output": [slide.pixels for slide in slides],
            "out_channels": problem.slices * LANES,
            "summed_channels": problem.channels * problem.repeats * problem.part,
            "groups": problem.slices * LANES if conv.is_depthwise else problem.slices // problem.group_slices,
            "filter": [slide.taps for slide in slides],
            "stride": [slide.stride for slide in slides],
            "dilation": [slide.dilation for slide in slides],
            "fused_filter": [slide.taps for slide in problem.filter],
            "products": problem.product_dtype,
            "sums": problem.sum_dtype,
            "textures": textures,
            "buffers": len(tensors) - textures,
        }

    def settings(self, plan: ConvPlan) -> Data:
        return dict(zip(self.knobs, (*plan.tile, *plan.group), strict=True))

    def restore(
        self, matched: tuple[Convolution, ConvProblem], target: Target, settings: Data
    ) -> ConvPlan | None:
        if set(settings) != set(self.knobs) or not all(isinstance(n, int) for n in settings.values()):
            return None
        *sizes, tiles, splits, in_rounds = (int(settings[knob]) for knob in self.knobs)
        group = WorkGroup(tiles, splits, bool(in_rounds))
        return valid_plan(matched[1], chip_of(target), Limits.of(target), Tile(*sizes), group)

    def schedule(self, matched: tuple[Convolution, ConvProblem], plan: ConvPlan) -> s_tir.Schedule:
        conv = _TiledConv(*matched, plan)
        tiles, stages = conv.tiles, conv.stages
        sch, loops = tiles.schedule({name: [stage] for name, stage in stages.items()})
        step = loops[conv.steps[-1]]
        outermost = {"sum": loops[conv.steps[0]]}
        inner = [*stages["sum"].reduce_axes[len(conv.steps) :], *tiles.outputs]
        sch.reorder(*(loops[axis] for axis in (*conv.steps, *inner)))
        expand(sch, (loops[axis] for axis in inner))
        if run := stages.get("run"):
            # One slice at a time, so that only its partial sums are alive.
            loops |= place(sch, "run", run, loops[tiles.outputs[0]])
            inner = [*run.reduce_axes, *tiles.outputs]
            sch.reorder(*(loops[axis] for axis in inner))
            expand(sch, (loops[axis] for axis in inner))
            outermost["run"] = loops[inner[0]]
        expand(sch, place(sch, "weights", stages["weights"], loops[conv.part]).values())
        expand(sch, place(sch, "window", stages["window"], step).values())
        return tiles.finish(sch, outermost)


class _TiledConv:
    """A convolution restated over tiles: window and weights in registers, then their products' sum."""

    def __init__(self, conv: Convolution, problem: ConvProblem, plan: ConvPlan) -> None:
        tile, lane = plan.tile, conv.reduction.lane
        sizes = {conv.slices: tile.slices, conv.rows.pixel: tile.rows, conv.columns.pixel: tile.columns}
        interleave = 1 if is_symbolic(conv.slices.extent) else _interleave(problem, tile.slices)
        along_rows = conv.has_weights_in_rows
        self.tiles = tiles = Tiles(
            conv.reduction, sizes, plan.group, interleave=interleave, splits_are_neighbours=along_rows
        )
        self.part = conv.part
        rows = _Window.of(conv.rows, tiles, tile.row_taps)
        columns = _Window.of(conv.columns, tiles, tile.column_taps)

        first, *others = conv.channels
        channel = Axis.new("channel", tile.channels)
        step = Axis.new("step", -(-first.extent // (plan.group.splits * tile.channels)))
        self.steps = (*others, step, columns.looped, rows.looped)
        unrolled = (channel, columns.unrolled, rows.unrolled)
        # Where neighbours share a row of weights they take turns along it, and else each takes a stretch.
        split_stride, step_stride = (1, plan.group.splits) if along_rows else (step.extent, 1)
        start = tiles.hold(tiles.split.var * split_stride) if plan.group.splits > 1 else 0
        number = (start + step.var * step_stride) * tile.channels + channel.var

        # A share that runs past the last channel reads that channel again, with weights of zero.
        overruns = step.extent * tile.channels * plan.group.splits > first.extent
        inputs = {first.var: tirx.min(number, first.extent - 1) if overruns else number}
        data = substitute(conv.data, inputs | tiles.position() | rows.inputs | columns.inputs)
        taps = {first.var: number, conv.rows.tap.var: rows.tap, conv.columns.tap.var: columns.tap}
        weight = substitute(conv.weight, taps | tiles.position(conv.slices))
        if overruns:
            weight = tirx.if_then_else(number < first.extent, weight, tirx.const(0, dtype_of(weight)))

        lanes = [axis for axis in (conv.part, lane) if axis.var in variables(conv.data)]
        window = tiles.stage("window", [*self.steps, channel, rows.slot, columns.slot, *lanes], data)
        weights = tiles.stage(
            "weights", [*self.steps, *unrolled, conv.part, tiles.offsets[conv.slices], lane], weight
        )
        self.stages: dict[str, Stage] = {"window": window, "weights": weights}

        term = read(window, {rows.slot: rows.slot_read, columns.slot: columns.slot_read}) * read(weights)
        summed = (*self.steps, *unrolled, conv.part)
        in_run: tuple[Axis, ...] = ()
        if problem.has_runs:
            outside = len(self.steps) + problem.axes_outside_run(tile.step)
            summed, in_run = summed[:outside], summed[outside:]
        name, axes = ("run", [*summed, *tiles.outputs]) if in_run else ("sum", list(tiles.outputs))
        products = tiles.stage(name, axes, term, sum_over(in_run or summed, term))
        self.stages[name] = replace(products, condition=rows.is_not_blank)
        if in_run:
            term = cast(read(products), problem.sum_dtype)
            self.stages["sum"] = tiles.stage("sum", tiles.outputs, term, sum_over(summed, term))


@dataclass(frozen=True)
class _Window:
    """One axis of a tile's input window."""

    looped: Axis  # taps; one of these two has a single point
    unrolled: Axis
    slot: Axis  # a place in the window
    slot_read: Expr  # the place that an output's tap reads
    inputs: dict[Var, Expr]  # a pixel and a tap that read the input at `slot`
    is_not_blank: Expr | None  # false for a product that is known to be with padding

    @property
    def tap(self) -> Expr:
        return self.looped.var + self.unrolled.var

    @classmethod
    def of(cls, slide: Slide, tiles: Tiles, taps: int) -> _Window:
        looped, unrolled = Axis.new("taps", slide.tap.extent // taps), Axis.new("tap", taps)
        offset, origin = tiles.offsets[slide.pixel], tiles.origin[slide.pixel]
        slot = Axis.new("slot", int(Travel.of(slide).window(offset.extent, taps)))
        is_shared = slot.extent != offset.extent * taps
        pixel_step, tap_step = (slide.stride, slide.dilation) if is_shared else (taps, 1)
        slot_read, at = offset.var * pixel_step + unrolled.var * tap_step, slot.var
        if tiles.overhangs(slide.pixel):
            at = tirx.min(at, (slide.pixel.extent - 1 - origin) * pixel_step + (taps - 1) * tap_step)
        if is_shared:
            pixel, tap = (0, at) if slide.dilation == 1 else (at, 0)
        else:
            pixel, tap = at // taps, at % taps
        inputs = {slide.pixel.var: origin + pixel, slide.tap.var: looped.var + tap}
        (before, after), skips = slide.blank, Travel.of(slide).skips(offset.extent, taps)
        is_not_blank = tirx.all(before <= slot_read, slot_read < slot.extent - after) if skips else None
        return cls(looped, unrolled, slot, slot_read, inputs, is_not_blank)


def _interleave(problem: ConvProblem, tile_slices: int) -> int:
    """Neighbours that differ in their slices share inputs, and those that differ in pixels share weights."""
    sharing = -(-problem.group_slices // tile_slices)
    return max(n for n in range(1, MOST_INTERLEAVED_SLICES + 1) if sharing % n == 0)
