"""Lets tensors that are never alive together share memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snaplight.runtime.plan import Buffer, Image, LaunchPlan, Memory

# What a 2-D image over a buffer needs on Adreno and on Intel's CPU runtime, or a multiple of it.
ROW_ALIGNMENT = 64  # texels
START_ALIGNMENT = 4096  # bytes


def lifetimes(plan: LaunchPlan) -> dict[int, range]:
    """The steps at which each memory but the constants and caches is in use."""
    found: dict[int, range] = {}
    lasting = plan.lasting
    for step, used in enumerate(_steps(plan)):
        for number in used:
            if number not in lasting:
                found[number] = range(found[number].start if number in found else step, step + 1)
    return found


def _steps(plan: LaunchPlan) -> Iterator[list[int]]:
    """The memories of the upload, of each launch and of the download, for one route after another."""
    for route in plan.routes:
        yield [port.memory for port in route.inputs]
        yield from ([one for one in launch.arguments if isinstance(one, int)] for launch in route.launches)
        yield [port.memory for port in route.outputs]


def live_peak_bytes(plan: LaunchPlan) -> int:
    """The least that any placement could take."""
    alive = [0 for _ in _steps(plan)]
    for number, steps in lifetimes(plan).items():
        for step in steps:
            alive[step] += plan.memories[number].nbytes
    return max(alive)


def row_bytes(image: Image) -> int:
    return round_up(max(image.width, 1), ROW_ALIGNMENT) * image.texel_bytes


def span_bytes(memory: Memory) -> int:
    """How much of an arena the memory takes."""
    return max(1, row_bytes(memory) * memory.height if isinstance(memory, Image) else memory.nbytes)


@dataclass(frozen=True)
class Arena:
    """One buffer for all activations. It cannot hold image arrays."""

    offsets: dict[int, int]
    nbytes: int

    @classmethod
    def of(cls, plan: LaunchPlan) -> Arena:
        """Largest first, each at the lowest offset that is free for its whole life."""
        lives, offsets = lifetimes(plan), {}
        placed = np.zeros((len(lives), 4), np.int64)  # the steps and the bytes of each, as ranges
        for count, number in enumerate(sorted(lives, key=lambda n: -span_bytes(plan.memories[n]))):
            life, size = lives[number], round_up(span_bytes(plan.memories[number]), START_ALIGNMENT)
            born, dead, starts, stops = placed[:count].T
            rivals = np.flatnonzero((born < life.stop) & (life.start < dead))
            rivals = rivals[np.argsort(starts[rivals])]
            # A gap opens where all the rivals so far have ended. The last one never closes.
            opens = np.maximum.accumulate(np.append(0, stops[rivals]))
            fits = np.append(opens[:-1] + size <= starts[rivals], True)
            offsets[number] = offset = int(opens[fits.argmax()])
            placed[count] = life.start, life.stop, offset, offset + size
        return cls(offsets, int(placed[:, 3].max(initial=1)))


@dataclass(frozen=True)
class Pool:
    """Separate objects, for devices without images over buffers.

    An image is reused only at the same extents: a larger one would have old values where its border was.
    """

    slots: dict[int, int]
    objects: list[Memory]

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self.objects)

    @classmethod
    def of(cls, plan: LaunchPlan) -> Pool:
        pool = cls({}, [])
        by_kind: dict[Image | None, dict[int, int]] = {}  # the step at which each object is free again
        for number, steps in lifetimes(plan).items():
            wanted = plan.memories[number]
            busy_until = by_kind.setdefault(None if isinstance(wanted, Buffer) else wanted, {})
            free = (slot for slot, until in busy_until.items() if until <= steps.start)
            slot = min(
                free, key=lambda n: abs(pool.objects[n].nbytes - wanted.nbytes), default=len(pool.objects)
            )
            if slot == len(pool.objects) or pool.objects[slot].nbytes < wanted.nbytes:
                pool.objects[slot : slot + 1] = [wanted]
            pool.slots[number], busy_until[slot] = slot, steps.stop
        return pool


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
