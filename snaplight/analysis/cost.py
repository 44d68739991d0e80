"""Estimates a kernel's time from counts, to rank plans. It has never been checked against a phone.

Every count may be a numpy array, so that a planner prices all its candidates in one call.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from snaplight.targets import Chip

Count = Any  # a number, or an array of them

WAVE = 64  # work-items
LAUNCH_MICROSECONDS = 5.0
# Assumptions, in clocks and per compute unit:
READ_LATENCY = 128
LOCAL_LATENCY = 32
READS_IN_FLIGHT = 4  # a wave waits once for this many
SCHEDULERS = 4  # a lone wave has only its own scheduler's share of the lanes
BUFFER_ACCESSES = 8  # of 64 bits, a clock: half the texture path (ArchProbe, Adreno 640)
LOCAL_ACCESSES = 16  # of 64 bits, a clock
OVERLAP = 32  # the norm that combines the resources' times; with perfect overlap it would be infinite


@dataclass(frozen=True)
class Work:
    """What one work-item does. Traffic is in 64-bit words."""

    half_operations: Count
    full_operations: Count
    texture_words: Count
    buffer_words: Count  # image writes go this way too
    local_words: Count
    read_waits: Count
    local_waits: Count
    registers: Count  # of four 32-bit components


@dataclass(frozen=True)
class Grid:
    groups: Count
    threads: Count  # in a group
    local_bytes: Count  # for a group


def estimate_microseconds(chip: Chip, work: Work, grid: Grid, dram_bytes: int) -> Count:
    """A launch, plus the time of whichever resource runs out first on the busiest compute unit."""
    wide = chip.wide_waves & (grid.threads > WAVE) & (2 * work.registers <= chip.register_file)
    wave = np.where(wide, 2 * WAVE, WAVE)
    waves_in_group = np.ceil(grid.threads / wave)
    groups = np.ceil(grid.groups / chip.compute_units)

    arithmetic = wave * (work.half_operations / 2 + work.full_operations) / chip.float32_lanes
    pipes = [
        work.texture_words / chip.texels,
        work.buffer_words / BUFFER_ACCESSES,
        work.local_words / LOCAL_ACCESSES,
    ]
    waiting = work.read_waits * READ_LATENCY + work.local_waits * LOCAL_LATENCY
    alone = waiting + arithmetic * SCHEDULERS + sum(pipes) * grid.threads / waves_in_group
    rounds = np.maximum(1, groups * waves_in_group / _resident_waves(chip, work, grid, wave))

    bounds = [alone * rounds, groups * waves_in_group * arithmetic]
    bounds += [groups * grid.threads * pipe for pipe in pipes]
    dram = dram_microseconds(chip, dram_bytes)
    times = np.stack(np.broadcast_arrays(*(bound / chip.megahertz for bound in bounds), dram))
    # Resources never overlap perfectly, so of two plans with one bottleneck the leaner is better.
    return LAUNCH_MICROSECONDS + (times**OVERLAP).sum(axis=0) ** (1 / OVERLAP)


def dram_microseconds(chip: Chip, nbytes: int) -> float:
    return nbytes / chip.dram_gb_per_s / 1e3


def _resident_waves(chip: Chip, work: Work, grid: Grid, wave: Count) -> Count:
    """Waves come in pairs, in each of two register files."""
    by_registers = 4 * np.floor(chip.register_file * WAVE / wave / np.ceil(work.registers))
    groups_that_fit = np.floor(chip.local_bytes / np.maximum(1, np.ceil(grid.local_bytes / 1024) * 1024))
    by_local_memory = 4 * groups_that_fit * np.ceil(grid.threads / wave / 2)
    return np.clip(np.minimum(by_registers, by_local_memory), 1, chip.most_waves)
