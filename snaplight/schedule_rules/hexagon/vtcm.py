"""Streams a kernel's tiles through VTCM: DMA fetches the next tile while the threads work on this one."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from snaplight.analysis.expressions import Buffer
from snaplight.hexagon.allocation import VTCM
from snaplight.targets import Hexagon

COPIES = 2  # of a tile: one is read while the other arrives
# Not measured: each tile costs two DMA calls and a parallel launch, which this much work should dwarf.
LEAST_PACKETS_A_TILE = 16384


@dataclass(frozen=True)
class Staging:
    """Where a kernel reads its tiles from, and why."""

    vtcm_bytes: int  # none if the tiles stay in DDR
    reason: str

    @property
    def in_vtcm(self) -> bool:
        return self.vtcm_bytes > 0

    def __str__(self) -> str:
        return f"{'VTCM' if self.in_vtcm else 'DDR'} ({self.reason})"


def plan_staging(chip: Hexagon, tile_bytes: int, tiles: int, readers: int, packets: float) -> Staging:
    """For `tiles` tiles in turn, each read by `readers` parallel tasks that take `packets` in all."""
    needed, capacity = COPIES * tile_bytes, chip.vtcm_bytes
    if tiles < COPIES:
        return Staging(0, "one tile leaves no copy to overlap")
    if readers < chip.threads or packets < LEAST_PACKETS_A_TILE:
        return Staging(0, "a tile is reused too little to pay for its copy")
    if needed > capacity:
        return Staging(0, f"{COPIES} tiles of {tile_bytes} bytes exceed the {capacity} of VTCM")
    return Staging(needed, f"{COPIES} tiles of {tile_bytes} bytes")


def stage_in_vtcm(sch: s_tir.Schedule, block: SBlockRV | str, buffer: Buffer, loop: LoopRV) -> None:
    """Copy what each turn of `loop` reads of `buffer` one turn ahead. That part must be contiguous.

    `loop` must lie outside every parallel loop, because TVM's DMA queue has no lock.
    """
    block = sch.get_sblock(block) if isinstance(block, str) else block
    position = next(n for n, read in enumerate(sch.get(block).reads) if read.source.same_as(buffer))
    copy = sch.cache_read(block, position, VTCM)
    sch.compute_at(copy, loop)
    body = sch.get(loop).body
    assert isinstance(body, tirx.SeqStmt)
    sch.annotate(loop, "software_pipeline_stage", [0] + [1] * (len(body.seq) - 1))
    sch.annotate(loop, "software_pipeline_order", list(range(len(body.seq))))
    sch.annotate(loop, "software_pipeline_async_stages", [0])
