"""Ranks the ways to do an integer product: which factor goes in vectors, and the tile of accumulators."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from snaplight.analysis.expressions import Buffer, dtype_of
from snaplight.analysis.stages import Axis, volume
from snaplight.analysis.windows import BYTES, IntegerProduct
from snaplight.hexagon.instructions import WORD_BYTES, WORDS
from snaplight.schedule_rules.hexagon.hvx.operands import Operands
from snaplight.schedule_rules.hexagon.hvx.panels import plan_panels
from snaplight.schedule_rules.hexagon.hvx.program import Program
from snaplight.schedule_rules.hexagon.vtcm import Staging
from snaplight.targets import HVX_REGISTERS, Hexagon

SPARE_REGISTERS = 2  # for loads that are ahead of their use
MOST_ROWS = 12  # words held at once, which leaves scalar registers for their addresses
PRODUCTS_A_PACKET = 2  # vrmpy by a scalar: it goes in either of two slots
# Packets, counted in the code that LLVM 22 writes:
STEP_PACKETS = 0.6  # that a step of the inner loop leaves unfilled
UNALIGNED_PACKETS = 0.5  # more, if a tile has as many unaligned vectors as rows
LOOP_PACKETS = 5  # to enter an inner loop
TILE_PACKETS = 20  # to find a tile
STORE_PACKETS = 9  # to requantise and store up to four accumulators
MASK_PACKETS = 4  # more where that store is partial
IN_DDR = Staging(0, "not planned")


@dataclass(frozen=True)
class ProductPlan:
    in_vectors: int  # which factor
    vectors: int  # of 32 lanes, in a tile
    rows: int  # of the other factor, in a tile
    packets: int  # an estimate
    staging: Staging = IN_DDR  # of the vectors
    microseconds: None = None

    def __str__(self) -> str:
        return f"{self.rows} rows x {self.vectors * WORDS} lanes, vectors in {self.staging}"


def layouts_of(product: IntegerProduct) -> list[Operands]:
    """With each factor in vectors, by a plan's `in_vectors`. They are for pricing, and emit nothing."""
    return [Operands(Program(), product, in_vectors, {}) for in_vectors in (0, 1)]


def plan_product(layouts: Sequence[Operands], constants: Collection[Buffer] = ()) -> list[ProductPlan]:
    """`constants` will be laid out at compile time, so that copying them is free."""
    plans = []
    for in_vectors, operands in enumerate(layouts):
        copies = [copy for copy in operands.copies + operands.unpacking if copy.source not in constants]
        fixed = sum(copy.packets for copy in copies) + _sum_packets(operands, constants)
        for vectors, rows in _tiles(operands):
            packets = (fixed + _packets(operands, vectors, rows)) * volume(operands.product.shared)
            plans.append(ProductPlan(in_vectors, vectors, rows, round(packets)))
    return sorted(plans, key=lambda plan: plan.packets)


def with_staging(layouts: Sequence[Operands], plans: list[ProductPlan], chip: Hexagon) -> list[ProductPlan]:
    return [
        replace(one, staging=plan_panels(layouts[one.in_vectors], one.vectors, one.rows, chip))
        for one in plans
    ]


def tiled_row(operands: Operands) -> Axis:
    """The row axis that a tile covers part of."""
    axes = [axis for axis in operands.rows if axis is not operands.quad]
    return max(reversed(axes), key=lambda axis: axis.extent, default=Axis.new("row", 1))


def _tiles(operands: Operands) -> Iterator[tuple[int, int]]:
    unit = WORD_BYTES if operands.quad else 1
    for rows in range(unit, min(MOST_ROWS, tiled_row(operands).extent * unit) + 1, unit):
        # Each vector of a tile takes a register of its own, besides its accumulators.
        most = (HVX_REGISTERS - SPARE_REGISTERS) // (rows + 1)
        for vectors in range(1, min(most, operands.planes.vectors, 8) + 1):
            yield vectors, rows


def _packets(operands: Operands, vectors: int, rows: int) -> float:
    row, unit = tiled_row(operands), WORD_BYTES if operands.quad else 1
    tiles = math.ceil(row.extent * unit / rows) * volume(operands.rows) // (row.extent * unit)
    whole, left = divmod(operands.planes.pixels, vectors * WORDS)
    return tiles * (
        whole * _tile_packets(operands, vectors * WORDS, rows) + _tile_packets(operands, left, rows)
    )


def _tile_packets(operands: Operands, lanes: int, rows: int) -> float:
    if not lanes:
        return 0
    vectors, steps = math.ceil(lanes / WORDS), volume(operands.steps)
    # An unaligned vector takes both load slots. Two words load in a packet.
    step = max(vectors * rows / PRODUCTS_A_PACKET, vectors + math.ceil(rows / 2) + 1)
    if operands.vector.windows or (operands.reads_vectors_in_place and operands.planes.pixels % WORDS):
        step += UNALIGNED_PACKETS * vectors / rows
    loops = steps / max(axis.extent for axis in operands.steps)
    if operands.quad or dtype_of(operands.to.buffer) not in BYTES:
        stores = vectors * rows / WORD_BYTES * STORE_PACKETS
    else:
        stores = rows * (
            math.ceil(vectors / WORD_BYTES) * STORE_PACKETS + MASK_PACKETS * bool(vectors % WORD_BYTES)
        )
    return steps * (step + STEP_PACKETS) + loops * LOOP_PACKETS + stores + TILE_PACKETS + rows


def _sum_packets(operands: Operands, constants: Collection[Buffer]) -> float:
    """Of the rows' sums, which the vectors' zero point multiplies."""
    if operands.scalar.access.buffer in constants:
        return 0
    terms = volume(operands.steps) * WORD_BYTES
    return operands.needs_row_sums * volume(operands.rows) * (3 + 2 * terms / (WORDS * WORD_BYTES))
