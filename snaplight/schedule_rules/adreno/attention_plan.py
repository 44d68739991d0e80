"""Ranks the ways to tile attention on a chip. A tile may hold arrays, so that all are priced at once."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snaplight.analysis.attention import TiledAttention
from snaplight.analysis.cost import READS_IN_FLIGHT, Count, Grid, Work, estimate_microseconds
from snaplight.analysis.reductions import LANES, parameter_bytes
from snaplight.analysis.stages import Axis, volume
from snaplight.schedule_rules.adreno.conv_plan import MOST_REGISTERS, RANKED, READ_OPERATIONS, STEP_OPERATIONS
from snaplight.schedule_rules.adreno.reduction import SPLITS
from snaplight.schedule_rules.adreno.traffic import WORD_BYTES, Traffic, store_words, traffic_of
from snaplight.schedule_rules.adreno.work_items import START_OPERATIONS, group_sizes
from snaplight.targets import Chip, Limits

MOST_QUERIES = MOST_KEYS = 8  # of a work-item
FLOAT_BYTES = 4
EXPONENTIAL_OPERATIONS = 4


class AttentionTile(NamedTuple):
    """`split` work-items share some queries, and go through the keys a chunk at a time.

    They form `key_split` teams. Each scores `keys` of a chunk, then sums some slices of its team's values.
    """

    queries: Count
    keys: Count
    split: Count
    key_split: Count
    group_tiles: Count

    def slices(self, total: int) -> Count:
        return -(-total * self.key_split // self.split)


@dataclass(frozen=True)
class AttentionPlan:
    tile: AttentionTile
    microseconds: float

    def __str__(self) -> str:
        return f"{self.tile.queries}x{self.tile.keys} scores, split {self.tile.split}"


@dataclass(frozen=True)
class AttentionProblem:
    batch: int
    queries: int
    keys: int
    depth: int  # texels
    part: int
    slices: int
    query: Traffic
    key: Traffic
    score: Traffic
    value: Traffic
    store_words: float
    dram_bytes: int

    @classmethod
    def of(cls, attention: TiledAttention) -> AttentionProblem:
        terms, reduction = attention.terms, attention.reduction
        *texels, part = terms.depth
        return cls(
            batch=int(volume(attention.batch)),
            queries=int(attention.queries.extent),
            keys=int(terms.keys.extent),
            depth=volume(texels),
            part=part.extent,
            slices=attention.slices.extent,
            query=traffic_of([terms.query], [part]),
            key=traffic_of([terms.key], [part]),
            score=traffic_of([terms.score], [Axis.new("scalar", 1)]),
            value=traffic_of([terms.value], [reduction.lane]),
            store_words=store_words(reduction.outputs, reduction.lane),
            dram_bytes=parameter_bytes(reduction.func),
        )


@functools.lru_cache(maxsize=256)
def plan_attention(problem: AttentionProblem, chip: Chip, limits: Limits) -> tuple[AttentionPlan, ...]:
    """The last is one query and one key at a time, which needs no local memory."""
    sides = range(1, min(MOST_QUERIES, problem.queries) + 1), range(1, min(MOST_KEYS, problem.keys) + 1)
    tiles = [
        AttentionTile(queries, keys, split, key_split, threads // split)
        for queries, keys, split, key_split, threads in itertools.product(
            *sides, SPLITS, SPLITS, group_sizes(limits)
        )
        if key_split <= split <= threads
    ]
    every = AttentionTile(*np.array(tiles).T)
    grid = _grid(problem, every)
    work = _work(problem, every)
    times = estimate_microseconds(chip, work, grid, problem.dram_bytes)
    fitting = np.flatnonzero((grid.local_bytes <= limits.local_bytes) & (work.registers <= MOST_REGISTERS))
    best = [*fitting[np.argsort(times[fitting], kind="stable")][: RANKED - 1], 0]
    return tuple(AttentionPlan(tiles[n], round(float(times[n]), 1)) for n in dict.fromkeys(best))


def _grid(problem: AttentionProblem, tile: AttentionTile) -> Grid:
    threads = tile.split * tile.group_tiles
    floats = tile.queries * (2 + tile.keys + (tile.key_split > 1) * (2 + tile.slices(problem.slices) * LANES))
    groups = np.ceil(problem.batch * np.ceil(problem.queries / tile.queries) / tile.group_tiles)
    return Grid(groups, threads, (tile.split > 1) * threads * floats * FLOAT_BYTES)


def _work(problem: AttentionProblem, tile: AttentionTile) -> Work:
    slices, scores = tile.slices(problem.slices), tile.queries * tile.keys
    chunks, steps = np.ceil(problem.keys / (tile.keys * tile.split)), tile.split // tile.key_split
    scoring = (
        problem.query * tile.queries + problem.key * tile.keys
    ) * problem.depth + problem.score * scores
    weighing = problem.value * (steps * tile.keys * slices)
    chunk, sums = scoring + weighing, tile.queries * slices * LANES
    operations = scores * (problem.depth * problem.part + EXPONENTIAL_OPERATIONS) + steps * tile.keys * sums
    operations += tile.queries * (steps + 2 * EXPONENTIAL_OPERATIONS) + 3 * sums
    operations = (
        operations
        + chunk.operations
        + chunk.reads * READ_OPERATIONS
        + (problem.depth + steps) * STEP_OPERATIONS
    )
    # Each of these is a read or a write of a float for every query.
    exchanges = (tile.split > 1) * (chunks * (steps + tile.keys * (steps + 1)) + steps)
    pooled = (tile.key_split > 1) * tile.key_split * (sums + 4 * tile.queries)
    return Work(
        half_operations=0,
        full_operations=chunks * operations + pooled + START_OPERATIONS,
        texture_words=chunks * chunk.texture_words,
        buffer_words=chunks * chunk.buffer_words
        + tile.queries * slices * problem.store_words / tile.key_split,
        local_words=(exchanges * tile.queries + pooled) * FLOAT_BYTES / WORD_BYTES,
        read_waits=chunks * np.maximum(problem.depth + steps, chunk.reads / READS_IN_FLIGHT),
        local_waits=(exchanges * np.ceil(tile.queries / LANES) + pooled / LANES) / READS_IN_FLIGHT
        + 3 * chunks,
        registers=sums / LANES
        + tile.queries
        + np.maximum(
            scores / LANES + tile.queries + tile.keys,
            sums / LANES + tile.keys * (slices + tile.queries / LANES),
        )
        + 4,
    )
