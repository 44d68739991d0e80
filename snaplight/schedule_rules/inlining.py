"""Inlining of the blocks that need no loop nest of their own."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import s_tir, tirx
from tvm.s_tir.schedule import SBlockRV

from snaplight.analysis.expressions import find, loads
from snaplight.analysis.stages import MOST_INLINED_LOADS
from snaplight.errors import InputError


def top_blocks(sch: s_tir.Schedule) -> list[SBlockRV]:
    name = sch.func_working_on or sch.mod.get_global_vars()[0]
    body = sch.mod[name].body
    if not isinstance(body, s_tir.SBlockRealize):
        raise InputError(f"function {name.name_hint!r} has no root block to schedule under")
    return list(sch.get_child_blocks(_root(sch, body.block, name.name_hint)))


def _root(sch: s_tir.Schedule, root: s_tir.SBlock, function: str) -> SBlockRV:
    """A schedule finds a block only by its name, so the root gets a new one if another block shares it."""
    name, taken = root.name_hint, {block.name_hint for block in find(root.body, s_tir.SBlock)}
    while name in taken:
        name += "_"
    if name != root.name_hint:
        fields = root.body, root.init, root.alloc_buffers, root.match_buffers, root.annotations
        renamed = s_tir.SBlock(root.iter_vars, root.reads, root.writes, name, *fields)
        sch.state.replace(sch.state.get_sref(root), renamed, {root: renamed})
    return sch.get_sblock(name, function)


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
