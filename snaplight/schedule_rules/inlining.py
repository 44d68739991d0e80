"""Inlining of the blocks that need no loop nest of their own."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import s_tir, tirx
from tvm.s_tir.dlight.analysis import get_root_block
from tvm.s_tir.schedule import SBlockRV

from snaplight.analysis.expressions import loads
from snaplight.analysis.stages import MOST_INLINED_LOADS


def top_blocks(sch: s_tir.Schedule) -> list[SBlockRV]:
    name = sch.func_working_on.name_hint if sch.func_working_on else "main"
    return list(sch.get_child_blocks(get_root_block(sch, name)))


def schedule_inline_blocks(sch: s_tir.Schedule, blocks: Sequence[SBlockRV] | None = None) -> list[SBlockRV]:
    """Inline what can be of `blocks` (all blocks by default), and return those that are left.

    Padding is inlined too: the lowering drops its tests where a texture's border does the job.
    """
    remaining = []
    for block in top_blocks(sch) if blocks is None else blocks:
        if not (_is_worth_inlining(sch, block) and _try_inline(sch, block)):
            remaining.append(block)
    return remaining


def _is_worth_inlining(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    statement = sch.get(block)
    if not isinstance(statement.body, tirx.BufferStore) or statement.init is not None:
        return False
    consumers = [sch.get(consumer) for consumer in sch.get_consumers(block)]
    own = len(loads(statement.body))
    for consumer in consumers:
        reads = [at.source.same_as(statement.body.buffer) for at in loads(consumer.body)]
        if sum(reads) * own + len(reads) > MOST_INLINED_LOADS:
            return False
    return bool(consumers)


def _try_inline(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    """TVM refuses a block that writes an output or only part of its buffer, and then changes nothing."""
    try:
        sch.compute_inline(block)
    except s_tir.ScheduleError:
        return False
    return True
