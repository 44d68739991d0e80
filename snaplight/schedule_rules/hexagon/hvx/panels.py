"""Streams the vectors of an integer product through VTCM, one tile's width at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from snaplight.analysis.stages import volume
from snaplight.analysis.strides import Access, Offset, dense
from snaplight.hexagon.instructions import VECTOR_BYTES, WORDS
from snaplight.schedule_rules.hexagon.hvx.operands import Operands
from snaplight.schedule_rules.hexagon.hvx.program import Program
from snaplight.schedule_rules.hexagon.vtcm import Staging, plan_staging
from snaplight.targets import Hexagon

# Gathering a vector into its panel takes about 2 packets, and each row uses it for half of one.
LEAST_ROWS = 256  # so the gather adds under 2%


def plan_panels(operands: Operands, vectors: int, rows: int, chip: Hexagon) -> Staging:
    uses, steps = volume(operands.rows), volume(operands.steps)
    if operands.vector.windows:
        return Staging(0, "a window's panels would overlap")
    if uses < LEAST_ROWS:
        return Staging(0, "too few rows to pay for gathering panels")
    panels = operands.planes.pixels // (vectors * WORDS)
    return plan_staging(
        chip, steps * vectors * VECTOR_BYTES, panels, uses // rows, steps * vectors * uses / 2
    )


@contextlib.contextmanager
def staged_panels(program: Program, operands: Operands, vectors: int) -> Iterator[tuple[Offset, Access]]:
    """A loop over the whole panels: the first lane of each, and its steps in VTCM."""
    count, size = operands.planes.pixels // (vectors * WORDS), volume(operands.steps) * vectors * VECTOR_BYTES
    # A DMA copy is one run of bytes, and a panel's steps lie a plane apart.
    panels = program.scratch("panels", count * size, "uint8")
    strides = dense(operands.steps, vectors * VECTOR_BYTES)
    with program.nest(operands.steps, count * size / VECTOR_BYTES) as step, program.loop(count) as number:
        first = Access(panels, number * size, strides).at(step)
        loaded = [operands.load(step, (number * vectors + n) * WORDS, WORDS) for n in range(vectors)]
        program.store_all(panels, first, loaded, vectors * VECTOR_BYTES)
    with program.staged(panels, count, size) as (number, panel):
        yield number * vectors * WORDS, Access(panel, 0, strides)
