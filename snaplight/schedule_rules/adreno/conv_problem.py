"""A convolution as plain numbers: all that its planner needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snaplight.analysis.convolutions import Convolution, Slide
from snaplight.analysis.cost import Count
from snaplight.analysis.expressions import dtype_of, variables
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import volume
from snaplight.schedule_rules.adreno.traffic import WORD_BYTES, Traffic, store_words, traffic_of

SHORTEST_RUN, LONGEST_RUN = 12, 32  # products summed in float16 before they are added in float32


class Travel(NamedTuple):
    """One `Slide`, as numbers."""

    pixels: int
    taps: int
    stride: int
    dilation: int

    @classmethod
    def of(cls, slide: Slide) -> Travel:
        return cls(slide.pixel.extent, slide.tap.extent, slide.stride, slide.dilation)

    def window(self, tile: Count, taps: int) -> Count:
        """How many inputs a tile reads along this axis for `taps` taps."""
        span = (tile - 1) * self.stride + (taps - 1) * self.dilation + 1
        return np.minimum(span, tile * taps) if 1 in (self.stride, self.dilation) else tile * taps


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
    depthwise: bool
    product_dtype: str
    sum_dtype: str
    data: Traffic
    weight: Traffic
    epilogue: Traffic
    store_words: float
    dram_bytes: int

    @classmethod
    def of(cls, conv: Convolution, accumulate: str) -> ConvProblem:
        reduction, lane, product = conv.reduction, conv.reduction.lane, dtype_of(conv.data)
        pixels = {conv.rows.pixel.var, conv.columns.pixel.var} & variables(conv.data) or None
        return cls(
            batch=volume(conv.batch),
            slices=conv.slices.extent,
            group_slices=conv.group_slices,
            rows=Travel.of(conv.rows),
            columns=Travel.of(conv.columns),
            channels=conv.channels[0].extent,
            repeats=volume(conv.channels[1:]),
            part=conv.part.extent,
            depthwise=conv.is_depthwise,
            product_dtype=product,
            sum_dtype=accumulate if product == "float16" else product,
            data=traffic_of([conv.data], [conv.part, lane] if conv.is_depthwise else [conv.part], pixels),
            weight=traffic_of([conv.weight], [lane]),
            epilogue=traffic_of([output.value for output in reduction.outputs], [lane], pixels),
            store_words=store_words(reduction.outputs, lane),
            dram_bytes=reduction.dram_bytes,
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
        texel, sum_dtype = Traffic(reads=1, texture_words=words), accumulate if dtype == "float16" else dtype
        shape = (batch, slices, slices, rows, columns, channels, 1, LANES, False)
        return cls(*shape, dtype, sum_dtype, texel, texel, Traffic(), words, dram_bytes)

    def run_depth(self, *step: int) -> int:
        """How many of a step's (channels, row taps, column taps), from the last, make one float16 run.

        -1 where there are no runs, as products and sums have one type.
        """
        if self.product_dtype == self.sum_dtype:
            return -1
        products = self.part
        for depth, extent in enumerate(reversed(step)):
            if products >= SHORTEST_RUN or products * extent > LONGEST_RUN:
                return depth
            products *= extent
        return len(step)
