"""Default schedules, and the last rule, which takes any function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import s_tir, tirx
from tvm.s_tir.dlight.analysis.common_analysis import get_sblockrealize
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.target import Target

from snaplight import targets
from snaplight.analysis.cost import WAVE
from snaplight.analysis.expressions import Var, is_constant, variables
from snaplight.analysis.parsing import statements
from snaplight.analysis.reductions import LANES
from snaplight.schedule_rules.adreno.base import AdrenoRule
from snaplight.schedule_rules.inlining import schedule_inline_blocks, top_blocks
from snaplight.schedule_rules.sums import with_float32_sums
from snaplight.targets import Limits


@dataclass(frozen=True)
class FallbackPlan:
    threads: int
    microseconds: None = None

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
        return [FallbackPlan.for_target(target)]

    def schedule(self, matched: tirx.PrimFunc, plan: FallbackPlan) -> s_tir.Schedule:
        if not _is_list_of_nests(matched):
            return s_tir.Schedule(_all_on_one_work_item(matched))
        sch = s_tir.Schedule(with_float32_sums(matched))
        for block in schedule_inline_blocks(sch):
            _schedule_block(sch, block, plan.threads)
        return sch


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
    unbound = [block for block in top_blocks(sch) if not _has_threads(sch, block)]
    schedule_default(sch, schedule_inline_blocks(sch, unbound))


def _has_threads(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    return any(sch.get(loop).kind == tirx.ForKind.THREAD_BINDING for loop in sch.get_loops(block))


def _schedule_block(sch: s_tir.Schedule, block: SBlockRV, threads: int) -> None:
    if _has_threads(sch, block):
        return
    statement = sch.get(block)
    if not _is_parallel(sch, block):
        unit = sch.add_unit_loop([*sch.get_loops(block), block][0])
        # `bind` refuses blocks that it cannot prove independent, even for a loop of one iteration.
        sch.state.replace(sch.get_sref(unit), _on_one_work_item(sch.get(unit).loop_var, sch.get(unit).body))
    elif statement.init is not None and len(statement.writes) == 1:
        _reduce_in_registers(sch, block, threads)
    else:
        _spread(sch, block, threads)


def _is_parallel(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    """Whether the block alone fills a box of plain loops, whose spatial ones TVM agrees to bind."""
    loops = [sch.get(loop) for loop in sch.get_loops(block)]
    names = {loop.loop_var for loop in loops}
    if not all(
        isinstance(loop.body, tirx.For | s_tir.SBlockRealize)
        and loop.kind == tirx.ForKind.SERIAL
        and is_constant(loop.min, 0)
        and names.isdisjoint(variables(loop.extent))
        for loop in loops
    ) or not names <= variables(list(get_sblockrealize(sch, block).iter_values)):
        return False
    try:
        _spread(sch.copy(), block, WAVE)
    except s_tir.ScheduleError:
        return False
    return True


def _on_one_work_item(var: Var, body: tirx.Stmt) -> tirx.For:
    thread = tirx.IterVar(None, tirx.Var("item", var.ty), tirx.IterVar.ThreadIndex, "threadIdx.x")
    return tirx.For(
        var, tirx.const(0, var.ty), tirx.const(1, var.ty), tirx.ForKind.THREAD_BINDING, body, thread
    )


def _reduce_in_registers(sch: s_tir.Schedule, block: SBlockRV, threads: int) -> None:
    item = _spread(sch, sch.cache_write(block, 0, "local"), threads)
    sch.compute_at(block, item, preserve_unit_loops=True)
    (_, _, *spatial), summed, lanes = _classify_loops(sch, block)
    if summed:
        sch.reorder(*spatial, *summed, *lanes)
        for loop in lanes:
            sch.vectorize(loop)
        sch.decompose_reduction(block, summed[0])


def _spread(sch: s_tir.Schedule, block: SBlockRV, threads: int) -> LoopRV:
    """Bind the block's spatial loops to work-items, and return the innermost bound loop."""
    spatial, summed, lanes = _classify_loops(sch, block)
    if spatial or summed:
        sch.reorder(*spatial, *summed, *lanes)
    points = sch.fuse(*spatial) if spatial else sch.add_unit_loop([*summed, *lanes, block][0])
    if isinstance(extent := sch.get(points).extent, tirx.IntImm):
        threads = max(1, min(threads, extent.value))
    group, item = sch.split(points, [None, threads])
    sch.bind(group, "blockIdx.x")
    sch.bind(item, "threadIdx.x")
    for loop in lanes:
        sch.vectorize(loop)
    return item


def _classify_loops(sch: s_tir.Schedule, block: SBlockRV) -> tuple[list[LoopRV], ...]:
    """The block's spatial loops, its reduction loops, and its loop over a texel's lanes if it has one."""
    realize = get_sblockrealize(sch, block)
    bindings = list(zip(realize.block.iter_vars, realize.iter_values, strict=True))
    summed_vars = variables([value for it, value in bindings if it.iter_type != tirx.IterVar.DataPar])
    last = [region.region[-1].min for region in realize.block.writes if region.region]
    lane_vars = [value for it, value in bindings if any(it.var.same_as(at) for at in last)]
    has_children = bool(sch.get_child_blocks(block))
    spatial, summed = [], []
    lanes: list[LoopRV] = []
    for loop in sch.get_loops(block):
        var, extent = sch.get(loop).loop_var, sch.get(loop).extent
        if var in summed_vars:
            summed.append(loop)
        elif (
            not lanes and not has_children and is_constant(extent, LANES) and any(map(var.same_as, lane_vars))
        ):
            lanes.append(loop)
        else:
            spatial.append(loop)
    return spatial, summed, lanes


def _is_list_of_nests(func: tirx.PrimFunc) -> bool:
    """Whether all the function's work is in blocks, which is what schedule primitives can reach."""

    def is_nest(statement: tirx.Stmt) -> bool:
        if isinstance(statement, tirx.For):
            return all(map(is_nest, statements(statement.body)))
        return isinstance(statement, s_tir.SBlockRealize)

    root = func.body
    return isinstance(root, s_tir.SBlockRealize) and all(map(is_nest, statements(root.block.body)))


def _all_on_one_work_item(func: tirx.PrimFunc) -> tirx.PrimFunc:
    body = _on_one_work_item(tirx.Var("only", "int32"), func.body)
    return func.with_body(s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "kernel", body)))
