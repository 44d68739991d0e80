"""Chooses the register tile of a float16 conv or matmul, and where its weights are read from."""

from __future__ import annotations

from dataclasses import dataclass

from snaplight.analysis.extents import ceil_div
from snaplight.analysis.half_products import HalfProduct
from snaplight.analysis.stages import volume
from snaplight.hexagon.qfloat import LANES
from snaplight.schedule_rules.hexagon.vtcm import Staging, plan_staging
from snaplight.targets import HVX_BYTES, HVX_REGISTERS, Hexagon

# Vectors of sums. LLVM 22 starts all of a step's multiplies early, and each holds two more registers.
MOST_SUMS = HVX_REGISTERS // 3
MOST_ROWS = 8  # each takes scalar registers for its address and its two channels
MOST_VECTORS = 4
STORE_PACKETS = 16  # a guess at what finishes a vector of float16 outputs: two of sums
STEP_LATENCY = 7  # packets from a load to its last add, read off LLVM 22's code
NEARLY_AS_GOOD = 1.125  # how many times the best tile's packets one may take in order to fit VTCM


@dataclass(frozen=True)
class FloatPlan:
    rows: int  # pixels in a tile
    vectors: int  # of 32 features, in a tile and in a panel of weights
    packs_weights: bool  # into panels, ahead of the sums
    weights: Staging
    packets: int  # an estimate, for ranking
    microseconds: None = None

    def __str__(self) -> str:
        return f"{self.rows} pixels x {self.vectors * LANES} features, weights in {self.weights}"


def plan_half_product(product: HalfProduct, chip: Hexagon) -> list[FloatPlan]:
    plans = [
        _plan(product, chip, rows, vectors)
        for vectors in range(1, min(MOST_VECTORS, ceil_div(volume(product.features), LANES)) + 1)
        for rows in range(1, min(MOST_ROWS, MOST_SUMS // vectors, product.pixels[-1].extent) + 1)
    ]
    good = min(plan.packets for plan in plans) * NEARLY_AS_GOOD
    return sorted(plans, key=lambda plan: (not (plan.weights.in_vtcm and plan.packets <= good), plan.packets))


def _plan(product: HalfProduct, chip: Hexagon, rows: int, vectors: int) -> FloatPlan:
    features = volume(product.features)
    panels = volume(product.groups) * ceil_div(features, vectors * LANES)
    tiles = volume(product.pixels[:-1]) * ceil_div(product.pixels[-1].extent, rows)
    steps = volume(product.taps) * ceil_div(product.channel.extent, 2)
    packets = tiles * (steps * _step_packets(rows, vectors) + rows * ceil_div(vectors, 2) * STORE_PACKETS)
    staging = plan_staging(chip, steps * vectors * HVX_BYTES, panels, tiles, packets)
    packs = tiles > 1 or features < vectors * LANES
    return FloatPlan(rows, vectors, packs, staging, panels * packets)


def _step_packets(rows: int, vectors: int) -> int:
    """A multiply makes two vectors to add, at one a packet. A small tile waits for its loads and splats."""
    return max(2 * rows * vectors + 1, rows * vectors + STEP_LATENCY)
