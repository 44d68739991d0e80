"""A convolution as plain numbers: all that its planner needs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from tvm import ir, tirx
from tvm.sym import Analyzer, detect_linear_equation
from tvm_ffi import StructuralKey

from snaplight.analysis.convolutions import Convolution, Slide
from snaplight.analysis.cost import Count
from snaplight.analysis.expressions import Expr, dtype_of, loads, rewrite, used_only_through, variables
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reductions import LANES, LONGEST_RUN
from snaplight.analysis.stages import volume
from snaplight.schedule_rules.adreno.traffic import WORD_BYTES, Traffic, store_words, traffic_of

SHORTEST_RUN = 12  # products in a float16 run, so that adding it in float32 is a small share of the work


class Travel(NamedTuple):
    """One `Slide`, as numbers."""

    pixels: int
    taps: int
    stride: int
    dilation: int
    blank: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, slide: Slide) -> Travel:
        return cls(int(slide.pixel.extent), slide.tap.extent, slide.stride, slide.dilation, slide.blank)

    def skips(self, tile: Count, taps: int) -> Count:
        """Whether a step spans the axis, so that its products with padding are known, and can be left out."""
        return (tile == self.pixels) & (taps == self.taps) & (self.stride < taps) & any(self.blank)

    @property
    def blank_share(self) -> float:
        blank = sum(
            max(0, n - pixel * self.stride) for n in self.blank for pixel in range(min(n, self.pixels))
        )
        return blank / (self.pixels * self.taps)

    def window(self, tile: Count, taps: int) -> Count:
        """How many inputs a tile reads along this axis for `taps` taps."""
        span = (tile - 1) * self.stride + (taps - 1) * self.dilation + 1
        return np.minimum(span, tile * taps) if 1 in (self.stride, self.dilation) else tile * taps


NO_TRAFFIC, NO_FILTER = Traffic(), (Travel(1, 1, 1, 1),) * 2


@dataclass(frozen=True)
class ConvProblem:
    batch: int
    slices: int
    group_slices: int
    rows: Travel
    columns: Travel
    channels: int  # texels along the longest summed axis
    repeats: int  # the other summed axes
    part: int
    product_dtype: str
    sum_dtype: str
    data: Traffic
    weight: Traffic
    epilogue: Traffic
    store_words: float
    dram_bytes: int
    once_a_channel: Traffic = NO_TRAFFIC  # the part of the data that is the same for every pixel
    filter: tuple[Travel, Travel] = NO_FILTER  # of a depthwise conv that computes the data as it is read
    # Reads that serve a stretch of input channels, such as a word of int4 weights and their scale:
    # how many channels, and the traffic for one slice.
    stretches: tuple[tuple[int, Traffic], ...] = ()
    has_bound_pixels: bool = False  # their counts are bounds, and a run may have fewer

    @classmethod
    def of(cls, conv: Convolution, accumulate: str) -> ConvProblem:
        reduction, lane, product = conv.reduction, conv.reduction.lane, dtype_of(conv.data)
        pixels = {conv.rows.pixel.var, conv.columns.pixel.var} & variables(conv.data) or None
        lanes = [conv.part, lane] if conv.is_depthwise else [conv.part]
        data = traffic_of([conv.data], lanes, pixels)
        statistics = (traffic_of([one.term], one.fold.axes[-1:]) for one in reduction.statistics)
        weight, stretches = _weight_traffic(conv)
        return cls(
            batch=int(volume(conv.batch)),
            slices=int(conv.slices.extent),
            group_slices=conv.group_slices,
            rows=Travel.of(conv.rows),
            columns=Travel.of(conv.columns),
            channels=conv.channels[0].extent,
            repeats=volume(conv.channels[1:]),
            part=conv.part.extent,
            product_dtype=product,
            # A depthwise conv is bound by memory, so float16 sums would gain it nothing.
            sum_dtype=accumulate if product == "float16" and not conv.is_depthwise else "float32",
            data=data,
            weight=weight,
            epilogue=traffic_of([output.value for output in reduction.outputs], [lane], pixels),
            store_words=store_words(reduction.outputs, lane),
            dram_bytes=reduction.dram_bytes,
            once_a_channel=sum(statistics, traffic_of([conv.data], lanes) + data * -1),
            filter=(_filter(conv.data, conv.rows), _filter(conv.data, conv.columns)),
            stretches=stretches,
            has_bound_pixels=is_symbolic(conv.rows.pixel.extent, conv.columns.pixel.extent),
        )

    @classmethod
    def dense(
        cls,
        batch: int,
        channels: int,
        slices: int,
        rows: Travel,
        columns: Travel,
        dtype: str,
        accumulate: str,
        dram_bytes: int,
    ) -> ConvProblem:
        """An ungrouped conv between textures, for graph passes that weigh one form against another."""
        words = LANES * np.dtype(dtype).itemsize / WORD_BYTES
        texel = Traffic(reads=1, texture_words=words)
        return cls(
            batch=batch,
            slices=slices,
            group_slices=slices,
            rows=rows,
            columns=columns,
            channels=channels,
            repeats=1,
            part=LANES,
            product_dtype=dtype,
            sum_dtype=accumulate if dtype == "float16" else dtype,
            data=texel,
            weight=texel,
            epilogue=NO_TRAFFIC,
            store_words=words,
            dram_bytes=dram_bytes,
        )

    @property
    def has_runs(self) -> bool:
        """Whether short runs of products are summed in float16, and the runs in float32."""
        return self.product_dtype != self.sum_dtype

    @property
    def reads_weight_buffers(self) -> bool:
        return any(one.buffer_words for one in (self.weight, *(traffic for _, traffic in self.stretches)))

    @property
    def decodes_weights(self) -> bool:
        return bool(self.stretches and self.weight.operations) and self.rows.taps == self.columns.taps == 1

    def with_pixels(self, count: int) -> ConvProblem:
        """The same layer on a smaller image."""
        columns = min(count, self.columns.pixels)
        return replace(
            self,
            rows=self.rows._replace(pixels=-(-count // columns)),
            columns=self.columns._replace(pixels=columns),
            has_bound_pixels=False,
        )

    def axes_outside_run(self, step: tuple[int, ...]) -> int:
        """How many of a step's axes lie outside a run, which takes the last ones until it is long enough."""
        outside, products = len(step), self.part
        while outside and products < SHORTEST_RUN and products * step[outside - 1] <= LONGEST_RUN:
            outside -= 1
            products *= step[outside]
        return outside


def _weight_traffic(conv: Convolution) -> tuple[Traffic, tuple[tuple[int, Traffic], ...]]:
    """For each texel of weights, and for each longer stretch of them."""
    lane, channel, part = conv.reduction.lane, conv.channels[0].var, conv.part
    stretches: dict[StructuralKey, tuple[int, Traffic]] = {}

    def set_aside(at: ir.TensorLoad) -> Expr:
        divisors = used_only_through(at, channel, tirx.FloorDiv)
        if part.var not in variables(at) and (divisors or part.extent > 1):
            length = part.extent * math.gcd(*divisors or [1])
        elif conv.has_weights_in_rows:
            length = part.extent  # compilers merge the reads of neighbours
        else:
            return at
        stretches[StructuralKey(at)] = length, traffic_of([at], [lane])
        return tirx.Var("held", at.ty)

    return traffic_of([rewrite(conv.weight, ir.TensorLoad, set_aside)], [lane]), tuple(stretches.values())


def _filter(data: Expr, slide: Slide) -> Travel:
    """The distinct places along one axis that a single value of `data` reads, as the taps of a filter."""
    pixel, analyzer = slide.pixel.var, Analyzer()
    stride, offsets = 1, set()
    for position in (one for at in loads(data) for one in at.indices if pixel in variables(one)):
        line = [analyzer.simplify(term) for term in detect_linear_equation(position, [pixel])]
        if not line or not all(isinstance(term, tirx.IntImm) for term in line):
            return Travel(1, 1, 1, 1)
        stride, offset = (term.value for term in line)
        offsets.add(offset)
    dilation = math.gcd(*(offset - min(offsets) for offset in offsets))
    return Travel(1, max(1, len(offsets)), max(1, stride), max(1, dilation))
