"""Matches a sum of products over packed channels: a dense, grouped or depthwise conv, or a matmul."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.sym import Analyzer, detect_linear_equation
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import (
    COMPARISONS,
    Expr,
    Var,
    analyzer_for,
    dtype_of,
    is_call,
    is_constant,
    loads,
    rewrite,
    simplify_indices,
    substitute,
    used_only_through,
    variables,
)
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reductions import LANES, FusedReduction, with_lanes
from snaplight.analysis.stages import Axis, Declined, extents_of, vars_of, volume

TRAINED_WEIGHTS = "snaplight.trained_weights"  # a function attribute: any float16 product is with a weight


@dataclass(frozen=True, eq=False)
class Slide:
    """An output axis and the filter taps that move along it. Either may have a single point."""

    pixel: Axis
    tap: Axis
    stride: int = 1
    dilation: int = 1
    blank: tuple[int, int] = (0, 0)  # inputs at each end that are zero padding; counted only if not dilated


@dataclass(frozen=True, eq=False)
class Convolution:
    """The sum of `data * weight`, with the role of each axis. Missing roles have a single point."""

    reduction: FusedReduction
    data: Expr
    weight: Expr
    batch: tuple[Axis, ...]
    slices: Axis  # of output channels
    group_slices: int  # how many slices in a row read the same data
    rows: Slide
    columns: Slide
    channels: tuple[Axis, ...]  # summed over, a texel at a time; the longest first
    part: Axis  # the input channels within a texel

    @property
    def is_depthwise(self) -> bool:
        return self.reduction.lane.var in variables(self.data)

    @property
    def has_trained_weights(self) -> bool:
        """Whether the function says so, or is an NCHW4c conv. Products of activations can be far larger."""
        axes, used = self.reduction.axes, variables(self.weight)
        is_conv = len(axes) == 5 and not any(axes[n].var in used for n in (0, 2, 3))
        is_square = any(at.source in used for at in loads(self.data))
        is_stated = bool(self.reduction.func.attrs.get(TRAINED_WEIGHTS))
        return is_stated or self.is_quantized or (is_conv and not is_square)

    @property
    def is_quantized(self) -> bool:
        """Whether the weights are decoded from integers as they are read."""
        reads = loads(self.weight)
        positions = set(loads([list(at.indices) for at in reads]))
        return any(not dtype_of(at).startswith("float") and at not in positions for at in reads)

    @property
    def has_weights_in_rows(self) -> bool:
        """Whether the weights of one output are neighbours in memory, as in a transposed matmul."""
        ends = variables([at.indices[-1] for at in loads(self.weight) if at.indices])
        return self.channels[0].var in ends and self.reduction.lane.var not in ends


def match_matmul(reduction: FusedReduction) -> Convolution:
    """A product of matrices in plain buffers, with four columns of its output taken as a texel."""
    term, summed = reduction.term, set(vars_of(reduction.fold.axes))
    if reduction.fold.combine is not tirx.Add or not isinstance(term, tirx.Mul):
        raise Declined("its reduction is not a sum of products")
    if reduction.lane.extent == LANES:
        reduction = replace(reduction, axes=(*reduction.axes, Axis.new("lane", 1)))
    spatial = set(vars_of(axis for axis in reduction.axes if axis.extent > 1))
    indices = [variables(position) for at in loads(term) for position in at.indices]
    if any(used & summed and used & spatial for used in indices):
        raise Declined("a window slides over its input")
    for axis in reversed(reduction.axes):
        if axis.extent >= LANES and sum(axis.var in variables(side) for side in (term.a, term.b)) == 1:
            return match_convolution(with_lanes(reduction, axis))
    raise Declined(f"neither factor has an axis of its own that is {LANES} long")


def match_convolution(reduction: FusedReduction) -> Convolution:
    term, lane = reduction.term, reduction.lane
    if reduction.fold.combine is not tirx.Add or not isinstance(term, tirx.Mul):
        raise Declined("its reduction is not a sum of products")
    if lane.extent != LANES:
        raise Declined(f"its output's last axis is not {LANES} lanes")
    if dtype_of(term) not in ("float16", "float32"):
        raise Declined(f"it multiplies in {dtype_of(term)}")
    term = substitute(
        term, {axis.var: 0 for axis in reduction.axes + reduction.fold.axes if axis.extent == 1}
    )
    spatial = [axis for axis in reduction.axes[:-1] if axis.extent > 1]
    data, weight = sorted((term.a, term.b), key=lambda side: _weight_likeness(side, lane, spatial))
    if not loads(data):
        raise Declined("one factor is a fixed coefficient")
    if lane.var not in variables(weight):
        raise Declined("neither factor varies along the lanes")

    summed = [axis for axis in reduction.fold.axes if axis.extent > 1]
    if is_symbolic(volume(summed)):
        raise Declined("how many terms it sums is not known until it runs")
    part, summed, (data, weight) = _find_part(summed, lane, [data, weight])
    weighted = variables(weight)
    pixels = [axis for axis in spatial if axis.var not in weighted][-2:]
    slides = []
    for pixel in [Axis.new("pixel", 1) for _ in range(2 - len(pixels))] + pixels:
        slides.append(slide := _find_slide(data, pixel, summed))
        summed = [axis for axis in summed if axis is not slide.tap]
    choices = [axis for axis in reversed(spatial) if axis.var in weighted] or [Axis.new("slice", 1)]
    slices = max(choices, key=lambda axis: _group_slices(data, axis))
    return Convolution(
        reduction=reduction,
        data=data,
        weight=weight,
        batch=tuple(axis for axis in reduction.axes[:-1] if axis not in (*pixels, slices)),
        slices=slices,
        group_slices=_group_slices(data, slices),
        rows=slides[0],
        columns=slides[1],
        channels=tuple(sorted(summed, key=lambda axis: -axis.extent)) or (Axis.new("channel", 1),),
        part=part,
    )


def _weight_likeness(factor: Expr, lane: Axis, spatial: list[Axis]) -> tuple[bool, int]:
    """Weights vary along the lanes, and are shared by many outputs."""
    used = variables(factor)
    return lane.var in used, -sum(axis.var in used for axis in spatial)


def _find_part(summed: list[Axis], lane: Axis, factors: list[Expr]) -> tuple[Axis, list[Axis], list[Expr]]:
    """The summed axis that walks the lanes of the data's texels, the other summed axes, and the factors."""
    in_lanes = variables([at.indices[-1] for at in loads(factors[0]) if at.indices])
    found = next((axis for axis in summed if axis.var in in_lanes), None)
    others = [axis for axis in summed if axis is not found]
    if found is None or (found.extent > LANES and found.extent % LANES):
        return Axis.new("part", 1), summed, factors
    if found.extent <= LANES:
        return found, others, [simplify_indices(one, analyzer_for(extents_of([found]))) for one in factors]
    # TOPI sums over whole channels, and indexes with `channel // 4` and `channel % 4`.
    texel, part = Axis.new("channel", found.extent // LANES), Axis.new("part", LANES)
    analyzer = analyzer_for(extents_of([texel, part, lane]))
    split = substitute(factors, {found.var: texel.var * LANES + part.var})
    return part, [texel, *others], [simplify_indices(one, analyzer) for one in split]


def _find_slide(data: Expr, pixel: Axis, summed: list[Axis]) -> Slide:
    positions = [position for at in loads(data) for position in at.indices]
    for tap in summed:
        for position in positions:
            steps = list(detect_linear_equation(position, [pixel.var, tap.var]))[:2]
            if steps and all(isinstance(step, tirx.IntImm) and step.value > 0 for step in steps):
                common = math.gcd(*(step.value for step in steps))
                stride, dilation = (step.value // common for step in steps)
                if _same_when_moved(data, {pixel.var: pixel.var + dilation}, {tap.var: tap.var + stride}):
                    return Slide(
                        pixel, tap, stride, dilation, _blank(data, pixel, tap) if dilation == 1 else (0, 0)
                    )
    return Slide(pixel, Axis.new("tap", 1))


def _blank(data: Expr, pixel: Axis, tap: Axis) -> tuple[int, int]:
    if is_symbolic(pixel.extent) or not is_call(data, "if_then_else") or not is_constant(data.args[2], 0):
        return 0, 0
    analyzer, taps = Analyzer(), range(tap.extent)

    def count(at: int, order: Iterable[int]) -> int:
        tests = (analyzer.simplify(substitute(data.args[0], {pixel.var: at, tap.var: n})) for n in order)
        return sum(1 for _ in itertools.takewhile(lambda test: is_constant(test, 0), tests))

    return count(0, taps), count(pixel.extent - 1, reversed(taps))


def _same_when_moved(data: Expr, one: dict[Var, Expr], other: dict[Var, Expr]) -> bool:
    """No variable is given a range, so that the answer also holds past the last tap."""
    analyzer = Analyzer()

    def normal(values: dict[Var, Expr]) -> Expr:
        def against_zero(test: Expr) -> Expr:
            if not dtype_of(test.a).startswith("int"):
                return test
            return type(test)(analyzer.simplify(test.a - test.b), tirx.const(0, dtype_of(test.a)))

        return rewrite(simplify_indices(substitute(data, values), analyzer), COMPARISONS, against_zero)

    return structural_equal(normal(one), normal(other))


def _group_slices(data: Expr, slices: Axis) -> int:
    divisors = used_only_through(data, slices.var, tirx.FloorDiv)
    if divisors and is_symbolic(slices.extent):
        return 1
    return 1 if divisors is None else math.gcd(slices.extent, *divisors)
