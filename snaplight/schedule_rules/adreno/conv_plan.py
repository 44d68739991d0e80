"""Ranks the ways to tile a convolution on a chip.

A `Tile` or `WorkGroup` here may hold arrays in place of numbers, so that all candidates are priced at once.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from snaplight.analysis.cost import READS_IN_FLIGHT, Count, Grid, Work, estimate_microseconds
from snaplight.analysis.reductions import LANES
from snaplight.schedule_rules.adreno.conv_problem import ConvProblem
from snaplight.schedule_rules.adreno.traffic import Traffic
from snaplight.schedule_rules.adreno.work_items import START_OPERATIONS, WorkGroup, group_sizes
from snaplight.targets import Chip, Limits

MOST_PIXELS, MOST_SLICES = 16, 8  # along a side of a tile
CHANNEL_UNROLLS = (1, 2, 4)
WORD_UNROLLS = (1, 2, 4, 8)
MOST_SPLITS = 32
UNEVEN_SPLITS = (2, 4, 8, 16)
MOST_UNROLLED_MULTIPLIES = 400  # of a texel by a scalar: some 15 KB of code, to stay in the cache
MOST_REGISTERS = 43  # of 48, leaving the compiler some room
MOST_HALF_TEXELS = 48  # float16 values can only live in the first 24 registers
MOST_DECODED_TEXELS = 48  # in straight-line code: compilers decode weights far ahead of their use
MOST_FLATTENED_STEPS = 3  # compilers unroll a loop this short
STRIDE_HEADROOM = 6  # of those, since compilers overlap the steps of a strided window
RANKED = 128  # plans that are kept
SAME_TILE_PENALTY = 1.04  # on a plan's rank, for each better one with its tile, so that a tuner meets variety
SMALL_RUN, SMALL_RUN_WEIGHT = 8, 0.25  # a plan for a bound is also ranked by its time for an eighth of it
FEW_PIXELS = (1, 2, 4, 8)
# Instructions besides the multiplies, as Mesa emits them:
READ_OPERATIONS = 2.6  # a read and its coordinates
COLUMN_OPERATIONS = 2  # moving a window's column to the next layer
STORE_OPERATIONS = 8
STEP_OPERATIONS = 10  # of the loops


class Tile(NamedTuple):
    """A work-item's outputs, and the part of their sum that one unrolled step covers."""

    rows: Count
    columns: Count
    slices: Count
    channels: int  # texels
    column_taps: int  # all of them, or 1 where a loop goes over them
    row_taps: int

    @classmethod
    def of(cls, sizes: Count, step: tuple[int, int, int]) -> Tile:
        return cls._make((*sizes, *step))

    @property
    def outputs(self) -> Count:
        return self.rows * self.columns * self.slices

    @property
    def step(self) -> tuple[int, int, int]:
        return self.channels, self.column_taps, self.row_taps


@dataclass(frozen=True)
class ConvPlan:
    tile: Tile
    group: WorkGroup
    microseconds: float
    for_few: tuple[int, ConvPlan] | None = None  # another plan, for up to this many pixels

    def __str__(self) -> str:
        split = f", split {self.group.splits}" if self.group.splits > 1 else ""
        few = f", or a GEMV up to {self.for_few[0]}" if self.for_few else ""
        return f"{self.tile.columns}x{self.tile.rows}x{self.tile.slices} tile{split}{few}"


@functools.lru_cache(maxsize=1024)
def plan_convolution(problem: ConvProblem, chip: Chip, limits: Limits) -> tuple[ConvPlan, ...]:
    groups = _work_groups(problem, limits)
    every_group = WorkGroup(*np.array(groups).T)
    plans = []
    for step in _steps(problem):
        sizes = _tile_sizes(problem, step)
        tiles = Tile.of(sizes.T[:, :, None], step)
        ranks = times = _microseconds(problem, tiles, every_group, chip, limits)
        if problem.has_bound_pixels:
            small = problem.with_pixels(-(-problem.rows.pixels * problem.columns.pixels // SMALL_RUN))
            ranks = times * _microseconds(small, tiles, every_group, chip, limits) ** SMALL_RUN_WEIGHT
        ranks = ranks * SAME_TILE_PENALTY ** np.argsort(np.argsort(ranks, kind="stable"))
        best = np.argsort(ranks, axis=None, kind="stable")[: min(RANKED, np.isfinite(times).sum())]
        for at in zip(*np.unravel_index(best, times.shape), strict=True):
            plan = ConvPlan(Tile.of(sizes[at[0]].tolist(), step), groups[at[1]], round(float(times[at]), 2))
            plans.append((round(float(ranks[at]), 2), plan))
    return tuple(plan for _, plan in sorted(plans, key=lambda ranked: ranked[0])[:RANKED])


def plan_for_few_pixels(
    problem: ConvProblem, plan: ConvPlan, chip: Chip, limits: Limits
) -> tuple[int, ConvPlan] | None:
    """The plan for one pixel, and the most pixels for which it clearly beats `plan`."""
    if not problem.has_bound_pixels:
        return None
    single, most = plan_convolution(problem.with_pixels(1), chip, limits)[0], 0
    for count in FEW_PIXELS:
        few = problem.with_pixels(count)
        own, other = (_microseconds(few, one.tile, one.group, chip, limits) for one in (single, plan))
        if own * SAME_TILE_PENALTY >= other:
            break
        most = count
    return (most, single) if most else None


def valid_plan(
    problem: ConvProblem, chip: Chip, limits: Limits, tile: Tile, group: WorkGroup
) -> ConvPlan | None:
    """The plan with this tile and work-group if the planner allows it, however low it ranks."""
    if tile.step not in _steps(problem) or group not in _work_groups(problem, limits):
        return None
    if list(tile[:3]) not in _tile_sizes(problem, tile.step).tolist():
        return None
    time = float(_microseconds(problem, tile, group, chip, limits))
    return ConvPlan(tile, group, round(time, 2)) if math.isfinite(time) else None


def _steps(problem: ConvProblem) -> list[tuple[int, int, int]]:
    """A step covers the whole filter, one column of it, or one tap of a few channels.

    A column, so that tiles are tall and neighbouring work-items read neighbouring texels of a row.
    """
    rows, columns = problem.rows.taps, problem.columns.taps
    single_taps = [(n, 1, 1) for n in CHANNEL_UNROLLS if problem.channels % n == 0]
    if problem.decodes_weights:
        # A step decodes whole words, so that its shifts are constants.
        word = min(length for length, _ in problem.stretches)
        whole = [n for n in WORD_UNROLLS if problem.channels % n == 0 and n * problem.part % word == 0]
        return [(n, 1, 1) for n in whole] or single_taps
    return list(dict.fromkeys([(1, columns, rows), (1, 1, rows), *single_taps]))


def _tile_sizes(problem: ConvProblem, step: tuple[int, int, int]) -> np.ndarray:
    """The (rows, columns, slices) that fit in registers. The smallest one of the smallest step does."""
    slices = _sides(problem.slices, MOST_SLICES)
    if problem.group_slices < problem.slices:
        slices = [n for n in range(1, MOST_SLICES + 1) if problem.group_slices % n == 0]
    sides = (_sides(problem.rows.pixels, MOST_PIXELS), _sides(problem.columns.pixels, MOST_PIXELS), slices)
    sizes = np.stack(np.meshgrid(*sides, indexing="ij")).reshape(3, -1)
    tile = Tile.of(sizes, step)
    headroom = STRIDE_HEADROOM if max(problem.rows.stride, problem.columns.stride) > 1 else 0
    fits = (
        (tile.outputs * math.prod(step) * problem.part <= MOST_UNROLLED_MULTIPLIES)
        & (_live_texels(problem, tile)[0] + headroom <= MOST_HALF_TEXELS)
        & (_registers(problem, tile) <= MOST_REGISTERS)
    )
    return sizes.T[fits | ((tile.outputs == 1) & (step == min(_steps(problem))))]


def _sides(extent: int, most: int) -> list[int]:
    """For each number of tiles along an axis, the shortest side that gives it."""
    return sorted({math.ceil(extent / math.ceil(extent / side)) for side in range(1, most + 1)})


def _work_groups(problem: ConvProblem, limits: Limits) -> list[WorkGroup]:
    """A split that does not divide the channels reads past the weights, which only a border allows."""
    uneven = UNEVEN_SPLITS if not problem.reads_weight_buffers else ()
    return [
        WorkGroup(size // splits, splits, in_rounds)
        for size in group_sizes(limits)
        for splits in range(1, min(size, MOST_SPLITS, problem.channels) + 1)
        if problem.channels % splits == 0 or splits in uneven
        for in_rounds in (False, True)[: 1 + (splits > 1)]
    ]


def _window(problem: ConvProblem, tile: Tile) -> tuple[Count, Count]:
    """For each channel of a step: the data texels that it uses, and the texels that it reads to get them."""
    rows = problem.rows.window(tile.rows, tile.row_taps)
    columns = problem.columns.window(tile.columns, tile.column_taps)
    rows = rows - problem.rows.skips(tile.rows, tile.row_taps) * sum(problem.rows.blank)
    down, across = problem.filter
    return rows * columns, down.window(rows, down.taps) * across.window(columns, across.taps)


def _live_texels(problem: ConvProblem, tile: Tile) -> tuple[Count, Count]:
    """The most float16 and float32 texels that a work-item holds at once."""
    operands = tile.channels * (_window(problem, tile)[1] + problem.once_a_channel.reads) + LANES
    if problem.product_dtype == "float32":
        return 0 * operands, operands + tile.outputs
    if problem.sum_dtype == "float32":
        return operands + tile.rows * tile.columns, tile.outputs
    return operands + tile.outputs, 0 * operands


def _registers(problem: ConvProblem, tile: Tile) -> Count:
    """Each weight of a step also holds a coordinate. The other terms are fitted to Mesa's allocations."""
    halves, fulls = _live_texels(problem, tile)
    weights = math.prod(tile.step) * problem.part
    fulls = fulls + sum(count for count, _ in _stretches(problem, tile)) * tile.slices
    return halves / 2 + fulls + weights / LANES + 0.1 * (tile.rows + tile.columns) + 2.4


def _microseconds(problem: ConvProblem, tile: Tile, group: WorkGroup, chip: Chip, limits: Limits) -> Count:
    """Infinite for a plan that breaks a limit."""
    extents = (problem.rows.pixels, problem.columns.pixels, problem.slices)
    tiles = problem.batch * math.prod(np.ceil(n / side) for n, side in zip(extents, tile[:3], strict=True))
    threads, rounds = group.tiles * group.splits, np.where(group.in_rounds, tile.slices, 1)
    texel_bytes = LANES * np.dtype(problem.sum_dtype).itemsize
    pool_bytes = (group.splits > 1) * threads * texel_bytes * tile.outputs / rounds
    grid = Grid(np.ceil(tiles / group.tiles), threads, pool_bytes)
    times = estimate_microseconds(chip, _work(problem, tile, group.splits, rounds), grid, problem.dram_bytes)
    fits = (pool_bytes <= limits.local_bytes) & ((rounds > 1) == group.in_rounds)
    if problem.reads_weight_buffers:
        fits &= problem.channels % (group.splits * tile.channels) == 0
    if problem.decodes_weights:
        steps = problem.channels // (group.splits * tile.channels)
        straight = tile.channels * problem.part * np.where(steps <= MOST_FLATTENED_STEPS, steps, 1)
        fits &= (straight * tile.slices <= MOST_DECODED_TEXELS) | (tile.slices == 1)
    return np.where(fits, times, np.inf)


def _step_traffic(problem: ConvProblem, tile: Tile) -> Traffic:
    used, fetched = _window(problem, tile)
    data = problem.data * (fetched / math.prod(axis.taps for axis in problem.filter))
    data = replace(data, operations=problem.data.operations * used) + problem.once_a_channel
    weights = problem.weight * (math.prod(tile.step) * problem.part)
    for count, traffic in _stretches(problem, tile):
        weights += traffic * count
    return data * tile.channels + weights * tile.slices


def _stretches(problem: ConvProblem, tile: Tile) -> list[tuple[int, Traffic]]:
    """How often a step reads each of them for one slice."""
    taps, channels = tile.column_taps * tile.row_taps, tile.channels * problem.part
    return [(taps * math.ceil(channels / length), traffic) for length, traffic in problem.stretches]


def _work(problem: ConvProblem, tile: Tile, splits: Count, rounds: Count) -> Work:
    looped_taps = problem.rows.taps * problem.columns.taps / (tile.row_taps * tile.column_taps)
    steps = problem.repeats * looped_taps * np.ceil(problem.channels / (splits * tile.channels))
    runs = problem.has_runs * steps * math.prod(tile.step[: problem.axes_outside_run(tile.step)])
    stored = tile.outputs / splits
    finished = rounds * np.ceil(stored / rounds)  # a wave pays for its idle items too
    pooled = (splits > 1) * finished * splits
    loop, epilogue = _step_traffic(problem, tile) * steps, problem.epilogue

    skipped = problem.rows.skips(tile.rows, tile.row_taps) * problem.rows.blank_share
    is_half, sum_words = problem.product_dtype == "float16", np.dtype(problem.sum_dtype).itemsize / 2
    multiplies = steps * math.prod(tile.step) * problem.part * tile.outputs * LANES * (1 - skipped)
    other = loop.operations + loop.reads * READ_OPERATIONS + steps * STEP_OPERATIONS + START_OPERATIONS
    other += (
        steps * tile.channels * problem.columns.window(tile.columns, tile.column_taps) * COLUMN_OPERATIONS
    )
    other += (runs * tile.outputs + pooled) * LANES * 2  # a conversion and an add
    other += tile.outputs * LANES * sum_words / 2  # starting the sums
    other += finished * (epilogue.operations + STORE_OPERATIONS)
    return Work(
        half_operations=multiplies * is_half,
        full_operations=other + multiplies * (not is_half),
        texture_words=loop.texture_words + stored * epilogue.texture_words,
        buffer_words=loop.buffer_words + stored * (epilogue.buffer_words + problem.store_words),
        local_words=((splits > 1) * tile.outputs + pooled) * sum_words,
        read_waits=np.maximum(steps, loop.reads / READS_IN_FLIGHT)
        + 1
        + finished * epilogue.reads / READS_IN_FLIGHT,
        local_waits=(splits > 1) * 4 * rounds + pooled / READS_IN_FLIGHT,
        registers=np.maximum(_registers(problem, tile), (tile.outputs + splits) * sum_words / 2 + 2),
    )
