"""Streams a kernel's tiles through VTCM: DMA fetches the next tile while the threads work on this one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from snaplight.analysis.expressions import Buffer, Var, index, load, shape_of
from snaplight.analysis.parsing import statements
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
    for key, value in _pipeline(len(statements(sch.get(loop).body)) - 1).items():
        sch.annotate(loop, key, value)


def staged_loop(number: Var, count: int, source: Buffer, tile: Buffer, body: tirx.Stmt) -> tirx.Stmt:
    """The same for a loop that is written out: `body` finds tile `number` of the flat `source` in `tile`."""
    (size,), at, serial = shape_of(tile), tirx.Var("at", "int32"), tirx.ForKind.SERIAL
    store = tirx.BufferStore(tile, load(source, [number * size + at]), [at])
    part = [tirx.BufferRegion(source, [ir.Range.from_min_extent(number * size, index(size))])]
    whole = [tirx.BufferRegion(tile, [ir.Range(index(size))])]
    fetch = _block("fetch", part, whole, tirx.For(at, index(0), index(size), serial, store))
    # The pipeline takes a block that is a sequence for several stages, so `body` gets a second one.
    use = _block("use", whole, [], _block("work", whole, [], body))
    turn = _block("turn", part, [], tirx.SeqStmt([fetch, use]), [tile])
    return tirx.For(number, index(0), index(count), serial, turn, annotations=_pipeline(1))


def _block(name: str, reads: list, writes: list, body: tirx.Stmt, owns: Sequence[Buffer] = ()) -> tirx.Stmt:
    return s_tir.SBlockRealize(
        [], True, s_tir.SBlock([], reads, writes, name, body, alloc_buffers=list(owns))
    )


def _pipeline(consumers: int) -> dict[str, list[int]]:
    """The first statement is asynchronous, and runs one turn ahead of the others."""
    return {
        "software_pipeline_stage": [0] + [1] * consumers,
        "software_pipeline_order": list(range(1 + consumers)),
        "software_pipeline_async_stages": [0],
    }
