"""Counts how often each block runs, by following the branches for a sample of work-groups.

Only the instructions that feed a branch are evaluated. Memory is never read, so its values are unknown.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from . import Unsupported
from .evaluate import UNKNOWN, Bits, read, results
from .isa import Assignment, Block, Cell, word
from .launch import Triple

SAMPLED_ITEMS = 32768  # smaller launches are walked whole
STEP_LIMIT = 1_000_000


@dataclass(frozen=True)
class Profile:
    """Arrays are indexed [block, sampled work-group, wave of that group]."""

    groups: int
    wave_runs: np.ndarray
    item_runs: np.ndarray


def branch_slices(blocks: list[Block]) -> tuple[list[list[Assignment]], list[set[Cell]]]:
    """For each block, the assignments that a later branch depends on, and the cells needed on entry."""
    kept: list[list[Assignment]] = [[] for _ in blocks]
    needed: list[set[Cell]] = [set() for _ in blocks]
    changed = True
    while changed:
        changed = False
        for i, block in reversed(list(enumerate(blocks))):
            live = set().union(
                *(needed[x] for x in block.successors), *(term.cells for term in block.condition)
            )
            kept[i] = []
            for assignment in reversed(block.assignments):
                written = [cell for target in assignment.targets for cell in target.cells]
                if not live.isdisjoint(written):
                    live.difference_update(written)
                    live.update(cell for source in assignment.sources for cell in source.cells)
                    kept[i].insert(0, assignment)
            changed, needed[i] = changed or live != needed[i], live
    return kept, needed


def reachable(edges: list[list[int]], start: int, barrier: int) -> set[int]:
    seen, frontier = set(), [start]
    while frontier:
        if (i := frontier.pop()) != barrier and i not in seen:
            seen.add(i)
            frontier += edges[i]
    return seen


def resolve(blocks: list[Block], at: int) -> tuple[bool, int, set[Cell]]:
    """For a branch on data: whether the taken side costs more, where the sides meet, and what they write."""
    forward = [block.successors for block in blocks]
    backward = [[i for i, edges in enumerate(forward) if j in edges] for j in range(len(blocks))]
    last = len(blocks) - 1
    loops: dict[int, set[int]] = {}
    for i, edges in enumerate(forward):
        for head in (x for x in edges if x <= i):
            loops.setdefault(head, {head}).update(reachable(backward, i, head))
    join = next((j for j in range(at + 1, last) if last not in reachable(forward, at, j)), last)
    if any(at in loop and join not in loop for loop in loops.values()):
        raise Unsupported("a loop whose trip count depends on data or on an argument that was not given")
    sides = [reachable(forward, side, join) for side in forward[at]]
    taken, other = (
        sum(blocks[i].events.total() * 16 ** sum(i in loop for loop in loops.values()) for i in side)
        for side in sides
    )
    written = {
        cell
        for i in set.union(*sides)
        for x in blocks[i].assignments
        for target in x.targets
        for cell in target.cells
    }
    return taken > other, join, written


def sample(
    global_size: Triple, local_size: Triple, wave_size: int
) -> tuple[int, list[np.ndarray], np.ndarray]:
    """The number of groups; then local and group ids, and which lanes exist, as [group, wave, lane]."""
    grid = [-(-total // size) for total, size in zip(global_size, local_size, strict=False)]
    groups, items = math.prod(grid), math.prod(local_size)
    waves = -(-items // wave_size)
    count = min(groups, max(1, SAMPLED_ITEMS // (waves * wave_size)))
    # One group from each of `count` equal stretches, at a place within it that follows no row length.
    picks = ((np.arange(count) + np.arange(count) * (math.sqrt(5) - 1) / 2 % 1) * groups / count).astype(
        np.int64
    )
    lanes = np.arange(waves * wave_size).reshape(1, waves, wave_size)
    local = np.unravel_index(lanes % items, local_size, order="F")
    group = [x.reshape(-1, 1, 1) for x in np.unravel_index(picks, grid, order="F")]
    exists = lanes < items
    for d in range(3):
        exists = exists & (group[d] * local_size[d] + local[d] < global_size[d])
    return groups, [*local, *group], exists


class _Walker:
    """Runs every sampled lane at once. Lanes that branch apart go in program order, as a wave's do."""

    def __init__(self, blocks: list[Block], state: dict[Cell, Bits], lanes: np.ndarray) -> None:
        self.blocks = blocks
        self.state = state
        self.kept, self.needed = branch_slices(blocks)
        self.waiting = {0: lanes}  # by block
        self.resolved: dict[int, tuple[bool, int, set[Cell]]] = {}
        self.guessed: dict[int, list[tuple[np.ndarray, set[Cell]]]] = {}  # what is unknown after each join

    def step(self) -> tuple[int, np.ndarray]:
        """Runs the earliest block that has lanes waiting, and returns it with them."""
        at = min(self.waiting)
        block, lanes = self.blocks[at], self.waiting.pop(at)
        for guessers, cells in self.guessed.pop(at, []):
            for cell in cells & self.needed[at] & self.state.keys():
                self.state[cell] = np.where(guessers, UNKNOWN, self.state[cell])
        for assignment in self.kept[at]:
            self.assign(assignment, lanes)
        if block.condition:
            self.branch(at, lanes)
        else:
            for successor in block.successors:
                self.send(lanes, successor)
        return at, lanes

    def assign(self, assignment: Assignment, lanes: np.ndarray) -> None:
        state = self.state
        for target, value in zip(assignment.targets, results(state, assignment), strict=False):
            for i, cell in enumerate(target.cells):
                piece = value >> 16 * i & 0xFFFF | value >> 63  # an unknown value has unknown pieces
                others_need_it = any(cell in self.needed[other] for other in self.waiting)
                state[cell] = np.where(lanes, piece, state.get(cell, UNKNOWN)) if others_need_it else piece

    def branch(self, at: int, lanes: np.ndarray) -> None:
        taken, unknown = self.test(self.blocks[at])
        if unknown.any() and (unknown := unknown & lanes).any():
            if at not in self.resolved:
                self.resolved[at] = resolve(self.blocks, at)
            costlier, join, written = self.resolved[at]
            taken = np.where(unknown, costlier, taken)
            self.guessed.setdefault(join, []).append((unknown, written))
        for side, successor in zip((taken, ~taken), self.blocks[at].successors, strict=False):
            if side.all():
                self.send(lanes, successor)
            elif side.any() and (some := lanes & side).any():
                self.send(some, successor)

    def test(self, block: Block) -> tuple[Bits, Bits]:
        """Which lanes take the branch, and for which that is unknown."""
        # One term that is known to be false decides an "and"; one known to be true decides an "or".
        decided = unknown = np.False_
        for term in block.condition:
            value = read(self.state, term)
            holds = (value != 0) != ("!" in term.modifiers)
            decided = decided | (value >= 0) & (holds != block.needs_all)
            unknown = unknown | (value < 0)
        return decided != block.needs_all, unknown & ~decided

    def send(self, lanes: np.ndarray, to: int) -> None:
        self.waiting[to] = self.waiting[to] | lanes if to in self.waiting else lanes


def walk(
    blocks: list[Block], uniforms: dict[int, int], global_size: Triple, local_size: Triple, wave_size: int
) -> Profile:
    """`uniforms` holds the known 16-bit pieces of the uniform buffer."""
    groups, ids, exists = sample(global_size, local_size, wave_size)
    state: dict[Cell, Bits] = {("u", at): value for at, value in uniforms.items()}
    for i, value in enumerate(ids):
        state.update(zip(word("i", i).cells, (value & 0xFFFF, value >> 16), strict=True))
    walker = _Walker(blocks, state, exists)
    wave_runs, item_runs = np.zeros((2, len(blocks), *exists.shape[:2]), np.int64)
    counted, items, waves = exists, exists.sum(2), exists.any(2)
    for _ in range(STEP_LIMIT):
        if not walker.waiting:
            return Profile(groups, wave_runs, item_runs)
        at, lanes = walker.step()
        if lanes is not counted:  # a loop mostly keeps its lanes, and counting them is the dear part
            counted, items, waves = lanes, lanes.sum(2), lanes.any(2)
        item_runs[at] += items
        wave_runs[at] += waves
    raise Unsupported(f"it was still running after {STEP_LIMIT} blocks")
