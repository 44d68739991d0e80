"""Default schedules, and the last rule, which takes any function."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import s_tir, tirx
from tvm.s_tir.dlight.analysis.common_analysis import get_sblockrealize
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.target import Target
from tvm_ffi import structural_equal

from snaplight import targets
from snaplight.analysis.cost import LAUNCH_MICROSECONDS, WAVE, dram_microseconds
from snaplight.analysis.expressions import Expr, Var, bytes_of, index, is_constant, loads
from snaplight.analysis.parsing import stages_of, uses_threads
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Declined
from snaplight.analysis.widths import check_indexable
from snaplight.schedule_rules.adreno.base import AdrenoRule
from snaplight.schedule_rules.inlining import schedule_inline_blocks, top_blocks
from snaplight.schedule_rules.nests import (
    fills_plain_loops,
    is_list_of_nests,
    is_plain_reduction,
    summed_vars,
    with_named_extents,
)
from snaplight.schedule_rules.sums import with_float32_sums
from snaplight.targets import Limits, chip_of
from snaplight.texture.scopes import GLOBAL


@dataclass(frozen=True)
class FallbackPlan:
    threads: int
    microseconds: float | None = None

    def __str__(self) -> str:
        return "one output an item"

    @classmethod
    def for_target(cls, target: Target) -> FallbackPlan:
        return cls(min(2 * WAVE, Limits.of(target).threads))


class Fallback(AdrenoRule[tirx.PrimFunc, FallbackPlan]):
    """A kernel for each block that is not inlined. What cannot run in parallel runs on one work-item."""

    name = "default"

    def match(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        return func

    def plan(self, matched: tirx.PrimFunc, target: Target) -> Sequence[FallbackPlan]:
        return [replace(FallbackPlan.for_target(target), microseconds=_streaming_time(matched, target))]

    def schedule(self, matched: tirx.PrimFunc, plan: FallbackPlan) -> s_tir.Schedule:
        check_indexable(matched)
        if uses_threads(matched.body):
            sch = s_tir.Schedule(matched)
            _inline_unbound(sch)
        elif is_list_of_nests(matched):
            sch = s_tir.Schedule(with_float32_sums(matched))
            schedule_inline_blocks(sch)  # first, since it must see that a block fills its buffer
            if not (named := with_named_extents(sch.mod["main"])).same_as(sch.mod["main"]):
                sch = s_tir.Schedule(named)
        else:
            return s_tir.Schedule(_all_on_one_work_item(matched))
        for block in top_blocks(sch):
            _schedule_block(sch, block, plan.threads)
        return sch


def _streaming_time(func: tirx.PrimFunc, target: Target) -> float | None:
    """The estimate for one pointwise kernel, which is bound by memory. Other functions get none."""
    try:
        stages = stages_of(func, symbolic=True)
    except Declined:
        return None
    if any(stage.fold or stage.shape != stages[0].shape for stage in stages):
        return None
    each = int(math.prod(stages[0].shape))
    tensors = filter(tirx.is_buffer_var, func.params)
    moved = sum(min(bytes_of(param), each * param.dtype.itemsize) for param in tensors)
    return round(LAUNCH_MICROSECONDS + dram_microseconds(chip_of(target), moved), 2)


def schedule_default(sch: s_tir.Schedule, blocks: SBlockRV | Sequence[SBlockRV] | None = None) -> None:
    """Give each block (all by default) a kernel of one output texel a work-item, for the current target."""
    plan = FallbackPlan.for_target(Target.current(allow_none=True) or targets.target())
    chosen = top_blocks(sch) if blocks is None else [blocks] if isinstance(blocks, SBlockRV) else blocks
    for block in chosen:
        _schedule_block(sch, block, plan.threads)


def schedule_fallback(sch: s_tir.Schedule, blk: SBlockRV | None = None) -> None:
    """Inline, then give every block that has no threads yet its default schedule.

    `blk` is not used, as in `dlight.adreno.utils.schedule_fallback`.
    """
    schedule_default(sch, _inline_unbound(sch))


def _inline_unbound(sch: s_tir.Schedule) -> list[SBlockRV]:
    return schedule_inline_blocks(sch, [block for block in top_blocks(sch) if not _has_threads(sch, block)])


def _has_threads(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    """Whether the block's loop nest has threads, around the block, within it or beside it."""
    return uses_threads(sch.get([*sch.get_loops(block), block][0]))


def _schedule_block(sch: s_tir.Schedule, block: SBlockRV, threads: int) -> None:
    if _has_threads(sch, block):
        return
    _share_between_kernels(sch, block)
    statement = sch.get(block)
    if statement.init is not None and _reduces_nothing(statement):
        # `init` runs with the first term, and there is none.
        _schedule_block(sch, sch.decompose_reduction(block, sch.get_loops(block)[0]), threads)
    if not _is_parallel(sch, block):
        _bind_unchecked(sch, sch.add_unit_loop([*sch.get_loops(block), block][0]), "threadIdx.x")
    else:
        _spread(sch, block, threads)


def _share_between_kernels(sch: s_tir.Schedule, block: SBlockRV) -> None:
    """Registers and local memory do not outlive a kernel, so what the block leaves there must move."""
    for position, region in enumerate(sch.get(block).writes):
        if not region.source.scope().startswith(GLOBAL):
            sch.set_scope(block, position, GLOBAL)


def _reduces_nothing(block: s_tir.SBlock) -> bool:
    empty = {it.iter_type for it in block.iter_vars if is_constant(it.dom.extent, 0)}
    return empty == {tirx.IterVar.CommReduce}


def _is_parallel(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    """Whether the block alone fills a box of plain loops, whose spatial ones TVM agrees to bind."""
    if not fills_plain_loops(sch, block):
        return False
    try:
        _spread(sch.copy(), block, WAVE)
    except s_tir.ScheduleError:
        return False
    return True


def _updates_own_element(block: s_tir.SBlock) -> bool:
    """Whether each point of the block reads back what it writes, and touches no other point's element."""
    if not isinstance(store := block.body, tirx.BufferStore) or block.match_buffers:
        return False
    own = [it.var for it in block.iter_vars if it.iter_type == tirx.IterVar.DataPar]
    reads = [at for at in loads(store) if at.source.same_as(store.buffer)]
    return (
        bool(reads)
        and len(own) == len(block.iter_vars) > 0
        and set(own) <= set(store.indices)
        and all(structural_equal(at.indices, store.indices) for at in reads)
    )


def _bind_unchecked(sch: s_tir.Schedule, loop: LoopRV, tag: str) -> None:
    """`bind` refuses a block that reads what it writes, even under a loop of one iteration."""
    old = sch.get(loop)
    sch.state.replace(sch.get_sref(loop), _thread_loop(old.loop_var, old.extent, old.body, tag))


def _thread_loop(var: Var, extent: Expr, body: tirx.Stmt, tag: str) -> tirx.For:
    thread = tirx.IterVar(None, tirx.Var("item", var.ty), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(var, tirx.const(0, var.ty), extent, tirx.ForKind.THREAD_BINDING, body, thread)


def _spread(sch: s_tir.Schedule, block: SBlockRV, threads: int) -> None:
    """Bind the block's spatial loops to work-items."""
    spatial, summed, lanes = _classify_loops(sch, block)
    if spatial or summed:
        sch.reorder(*spatial, *summed, *lanes)
    spatial = spatial or [sch.add_unit_loop([*summed, *lanes, block][0])]
    in_registers = bool(summed) and is_plain_reduction(get_sblockrealize(sch, block))
    if in_registers:
        # Before the split, which then guards both blocks. Afterwards TVM can lose the copy's guard.
        sch.reverse_compute_at(sch.cache_write(block, 0, "local"), spatial[-1])
    points = sch.fuse(*spatial)
    if isinstance(extent := sch.get(points).extent, tirx.IntImm):
        threads = max(1, min(threads, extent.value))
    group, item = sch.split(points, [None, threads])
    in_place = _updates_own_element(sch.get(block))
    bind = functools.partial(_bind_unchecked, sch) if in_place else sch.bind
    bind(group, "blockIdx.x")
    bind(item, "threadIdx.x")
    for loop in () if in_place else lanes:
        sch.vectorize(loop)
    if in_registers:
        sch.decompose_reduction(block, summed[0])


def _classify_loops(sch: s_tir.Schedule, block: SBlockRV) -> tuple[list[LoopRV], ...]:
    """The block's spatial loops, its reduction loops, and its loop over a texel's lanes if it has one."""
    realize = get_sblockrealize(sch, block)
    bindings = list(zip(realize.block.iter_vars, realize.iter_values, strict=True))
    sums = summed_vars(realize)
    last = [region.region[-1].min for region in realize.block.writes if region.region]
    lane_vars = [value for it, value in bindings if any(it.var.same_as(at) for at in last)]
    has_children = bool(sch.get_child_blocks(block))
    spatial, summed = [], []
    lanes: list[LoopRV] = []
    for loop in sch.get_loops(block):
        var, extent = sch.get(loop).loop_var, sch.get(loop).extent
        if var in sums:
            summed.append(loop)
        elif (
            not lanes and not has_children and is_constant(extent, LANES) and any(map(var.same_as, lane_vars))
        ):
            lanes.append(loop)
        else:
            spatial.append(loop)
    return spatial, summed, lanes


def _all_on_one_work_item(func: tirx.PrimFunc) -> tirx.PrimFunc:
    body = _thread_loop(tirx.Var("only", "int32"), index(1), func.body, "threadIdx.x")
    return func.with_body(s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "kernel", body)))
