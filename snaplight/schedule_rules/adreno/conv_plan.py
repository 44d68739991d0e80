"""Ranks the ways to tile a convolution on a chip."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snaplight.analysis.convolutions import Convolution, Slide
from snaplight.analysis.cost import READS_IN_FLIGHT, WAVE, Count, Grid, Work, estimate_microseconds
from snaplight.analysis.expressions import dtype_of, variables
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import volume
from snaplight.schedule_rules.adreno.tiles import WorkGroup
from snaplight.schedule_rules.adreno.traffic import Traffic, store_words, traffic_of
from snaplight.targets import Chip, Limits

TILE_SIDES = (1, 2, 3, 4, 5, 6, 7, 8)
CHANNEL_UNROLLS = (1, 2, 4)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
GROUP_SIZES = (WAVE, 2 * WAVE, 4 * WAVE)
MOST_UNROLLED_MULTIPLIES = 640  # of a texel by a scalar: about 20 KB of code, so it stays in the cache
MOST_REGISTERS = 44  # of 48, leaving the compiler some room
MOST_HALF_TEXELS = 46  # float16 values can only live in the first 24 registers, two to each
SHORTEST_RUN, LONGEST_RUN = 12, 32  # products summed in float16 before they are added in float32
RANKED = 256  # plans that are kept


class Travel(NamedTuple):
    """One `Slide`, as numbers."""

    pixels: int
    taps: int
    stride: int
    dilation: int

    @classmethod
    def of(cls, slide: Slide) -> Travel:
        return cls(slide.pixel.extent, slide.tap.extent, slide.stride, slide.dilation)

    def window(self, tile: int, taps: int) -> int:
        """How many inputs a tile reads along this axis for `taps` taps."""
        span = (tile - 1) * self.stride + (taps - 1) * self.dilation + 1
        return min(span, tile * taps) if 1 in (self.stride, self.dilation) else tile * taps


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


class Tile(NamedTuple):
    """A work-item's outputs, and the part of their sum that one unrolled step covers."""

    rows: int
    columns: int
    slices: int
    channels: int  # texels
    row_taps: int  # all of them, or 1 where a loop goes over them
    column_taps: int

    def run_depth(self, problem: ConvProblem) -> int:
        """How many of (channels, row taps, column taps), from the last, make one float16 run.

        -1 where there are no runs, as products and sums have one type.
        """
        if problem.product_dtype == problem.sum_dtype:
            return -1
        products = problem.part
        for depth, extent in enumerate((self.column_taps, self.row_taps, self.channels)):
            if products >= SHORTEST_RUN or products * extent > LONGEST_RUN:
                return depth
            products *= extent
        return 3


@dataclass(frozen=True)
class ConvPlan:
    tile: Tile
    group: WorkGroup
    microseconds: float

    def __str__(self) -> str:
        split = f", sum split {self.group.splits} ways" if self.group.splits > 1 else ""
        return f"{self.tile.columns}x{self.tile.rows}x{self.tile.slices} tile{split}"


@functools.lru_cache(maxsize=1024)
def plan_convolution(problem: ConvProblem, chip: Chip, limits: Limits) -> tuple[ConvPlan, ...]:
    tiles = list(_tiles(problem))
    steps = _Step(*np.array([_step(problem, tile) for tile in tiles]).T[:, :, None])
    groups = _work_groups(problem, limits)
    per_group, splits = np.array([(group.tiles, group.splits) for group in groups]).T[:, None, :]
    threads = per_group * splits
    pool = steps.texels * LANES * np.dtype(problem.sum_dtype).itemsize * threads * (splits > 1)
    grid = Grid(np.ceil(steps.tiles / per_group), threads, pool)
    times = estimate_microseconds(chip, _work(problem, steps, splits), grid, problem.dram_bytes)
    fits = (pool <= limits.local_bytes) & (problem.channels % (splits * steps.channels) == 0)
    times = np.where(fits, times, np.inf)
    best = np.argsort(times, axis=None, kind="stable")[: min(RANKED, int(fits.sum()))]
    return tuple(
        ConvPlan(tiles[tile], groups[group], round(float(times[tile, group]), 1))
        for tile, group in zip(*np.unravel_index(best, times.shape), strict=True)
    )


def _tiles(problem: ConvProblem) -> Iterator[Tile]:
    """The tiles that fit in registers. The smallest always does."""
    rows, columns = problem.rows, problem.columns
    grouped = problem.group_slices < problem.slices
    slices = [
        n for n in TILE_SIDES if n <= problem.group_slices and not (grouped and problem.group_slices % n)
    ]
    for taps in dict.fromkeys([(rows.taps, columns.taps), (1, columns.taps), (1, 1)]):
        # A filter's taps already make a step long enough.
        unrolls = [n for n in CHANNEL_UNROLLS if problem.channels % n == 0 and (n == 1 or max(taps) == 1)]
        for size in itertools.product(_sides(rows.pixels), _sides(columns.pixels), slices, unrolls):
            tile = Tile(*size, *taps)
            if math.prod(tile) == 1 or (
                math.prod(tile) * problem.part <= MOST_UNROLLED_MULTIPLIES and _fits_registers(problem, tile)
            ):
                yield tile


def _sides(pixels: int) -> list[int]:
    """For each number of tiles along an axis, the shortest side that gives it."""
    return sorted({-(-pixels // -(-pixels // side)) for side in TILE_SIDES})


def _work_groups(problem: ConvProblem, limits: Limits) -> list[WorkGroup]:
    sizes = {min(size, limits.threads) for size in GROUP_SIZES}
    splits = [n for n in SPLITS if problem.channels % n == 0]
    return [WorkGroup(size // n, n) for size in sorted(sizes) for n in splits if n <= size]


def _live_texels(problem: ConvProblem, tile: Tile) -> tuple[int, int]:
    """The most float16 and float32 texels that a work-item holds at once."""
    outputs = tile.rows * tile.columns * tile.slices
    # A row of the window is read when its first tap needs it, and dropped after its last.
    rows = problem.rows.window(tile.rows, 1 if problem.rows.stride == 1 else min(tile.row_taps, 2))
    window = rows * problem.columns.window(tile.columns, tile.column_taps)
    operands = window + max(LANES, tile.slices)
    if problem.product_dtype == "float32":
        return 0, operands + outputs
    return operands + outputs, outputs if problem.sum_dtype == "float32" else 0


def _registers(problem: ConvProblem, tile: Tile) -> int:
    halves, fulls = _live_texels(problem, tile)
    return math.ceil(halves / 2) + fulls + 6  # coordinates and counters


def _fits_registers(problem: ConvProblem, tile: Tile) -> bool:
    return _live_texels(problem, tile)[0] <= MOST_HALF_TEXELS and _registers(problem, tile) <= MOST_REGISTERS


class _Step(NamedTuple):
    """The counts of one tile and of its unrolled step."""

    tiles: Count  # in the whole output
    texels: Count  # of output, in one tile
    channels: Count
    steps: Count  # for the whole sum
    inputs: Count
    weights: Count
    multiplies: Count
    runs: Count
    registers: Count


def _step(problem: ConvProblem, tile: Tile) -> _Step:
    rows, columns = problem.rows, problem.columns
    extents = (rows.pixels, columns.pixels, problem.slices)
    unrolled, depth = tile[3:], tile.run_depth(problem)
    window = rows.window(tile.rows, tile.row_taps) * columns.window(tile.columns, tile.column_taps)
    return _Step(
        tiles=problem.batch * math.prod(-(-n // side) for n, side in zip(extents, tile[:3], strict=True)),
        texels=math.prod(tile[:3]),
        channels=tile.channels,
        steps=problem.repeats * problem.channels * rows.taps * columns.taps // math.prod(unrolled),
        inputs=tile.channels * window,
        weights=math.prod(unrolled) * problem.part * tile.slices,
        multiplies=math.prod(tile) * problem.part,
        runs=0 if depth < 0 else math.prod(unrolled[: 3 - depth]),
        registers=_registers(problem, tile),
    )


def _work(problem: ConvProblem, step: _Step, splits: Count) -> Work:
    data, weight, epilogue = problem.data, problem.weight, problem.epilogue
    steps, stored = step.steps / splits, np.ceil(step.texels / splits)
    reads = step.inputs * data.reads + step.weights * weight.reads
    multiplies = steps * step.multiplies * LANES
    pooled = (splits > 1) * (step.texels + stored * splits)
    # A read takes about three instructions to gather its coordinates, and a run two a lane to be added.
    overhead = 3 * reads + step.inputs * data.operations + step.runs * step.texels * LANES * 2 + 4
    full = steps * overhead + stored * (epilogue.operations + 8) + pooled * LANES + 40
    half = problem.product_dtype == "float16"
    return Work(
        half_operations=multiplies if half else 0,
        full_operations=full if half else full + multiplies,
        texture_words=steps * (step.inputs * data.texture_words + step.weights * weight.texture_words)
        + stored * epilogue.texture_words,
        buffer_words=steps * (step.inputs * data.buffer_words + step.weights * weight.buffer_words)
        + stored * (epilogue.buffer_words + problem.store_words),
        local_words=pooled * (1 if problem.sum_dtype == "float16" else 2),
        read_waits=steps * np.maximum(1, reads / READS_IN_FLIGHT)
        + 1
        + stored * epilogue.reads / READS_IN_FLIGHT,
        local_waits=(splits > 1) * (1 + stored * splits),
        registers=step.registers,
    )
