"""The default Hexagon schedule, and the last rule, which takes any function."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import ir, s_tir, tirx
from tvm.s_tir.dlight.analysis.common_analysis import get_sblockrealize
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.sym import Analyzer
from tvm.target import Target

from snaplight.analysis.expressions import (
    Var,
    dtype_of,
    find,
    flatten,
    is_call,
    loads,
    rewrite,
    substitute,
    variables,
)
from snaplight.analysis.widths import check_indexable
from snaplight.schedule_rules.hexagon.base import HexagonRule
from snaplight.schedule_rules.inlining import schedule_inline_blocks, top_blocks
from snaplight.schedule_rules.nests import (
    fills_plain_loops,
    is_list_of_nests,
    is_plain_reduction,
    summed_vars,
)
from snaplight.schedule_rules.sums import with_float32_sums
from snaplight.targets import HVX_BYTES, hexagon_of

LEAST_PARALLEL_STEPS = 256  # of the innermost loop body; a guess at what pays for waking the threads
LEAST_LANES = 8  # a shorter row takes fewer packets in scalar registers


@dataclass(frozen=True)
class FallbackPlan:
    threads: int
    float_vectors: bool
    microseconds: float | None = None

    def __str__(self) -> str:
        return "rows in vectors where they can be"

    @classmethod
    def for_target(cls, target: Target) -> FallbackPlan:
        chip = hexagon_of(target)
        return cls(chip.threads, chip.has_float_vectors)


class Fallback(HexagonRule[tirx.PrimFunc, FallbackPlan]):
    """A loop nest for each block that is not inlined. What cannot be reordered stays as it was written."""

    name = "default"

    def match(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        return func

    def plan(self, matched: tirx.PrimFunc, target: Target) -> Sequence[FallbackPlan]:
        return [FallbackPlan.for_target(target)]

    def schedule(self, matched: tirx.PrimFunc, plan: FallbackPlan) -> s_tir.Schedule:
        check_indexable(matched)
        by_hand = any(loop.kind != tirx.ForKind.SERIAL for loop in find(matched.body, tirx.For))
        if by_hand or not is_list_of_nests(matched):
            return s_tir.Schedule(matched)
        sch = s_tir.Schedule(with_float32_sums(matched))
        schedule_inline_blocks(sch, [one for one in top_blocks(sch) if not _pads_a_reduction(sch, one)])
        for block in top_blocks(sch):
            schedule_block(sch, block, plan)
        return sch


def _pads_a_reduction(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    """Inlined, its test would run for every tap and keep the reduction scalar."""
    tests = any(is_call(call, "if_then_else") for call in find(sch.get(block).body, ir.Call))
    return tests and any(sch.get(consumer).init is not None for consumer in sch.get_consumers(block))


def schedule_block(sch: s_tir.Schedule, block: SBlockRV, plan: FallbackPlan) -> None:
    """Outer loops over the threads and the last axis in vectors, if TVM agrees that this is safe."""
    if fills_plain_loops(sch, block) and not sch.get_child_blocks(block):
        with contextlib.suppress(s_tir.ScheduleError):
            _spread(sch.copy(), block, plan)  # a refusal halfway must leave `sch` as it was
            _spread(sch, block, plan)


def _spread(sch: s_tir.Schedule, block: SBlockRV, plan: FallbackPlan) -> None:
    realize, loops = get_sblockrealize(sch, block), sch.get_loops(block)
    sums = summed_vars(realize)
    spatial = [loop for loop in loops if sch.get(loop).loop_var not in sums]
    summed = [loop for loop in loops if sch.get(loop).loop_var in sums]
    if not spatial:
        return
    row = _row(realize, [sch.get(loop) for loop in spatial], plan)
    lanes = _lanes(realize.block) if row else 1
    steps = math.prod(getattr(sch.get(loop).extent, "value", LEAST_PARALLEL_STEPS) for loop in loops) // lanes
    sch.reorder(*spatial, *summed)
    inner = []
    if row:
        whole = sch.fuse(*spatial[-row:])
        vectors, lane = sch.split(whole, [None, min(lanes, sch.get(whole).extent.value)])
        spatial, inner = [*spatial[:-row], vectors], [lane]
        sch.reorder(*summed, lane)
    if summed and is_plain_reduction(realize) and row <= 1:
        sch.reverse_compute_at(copy := sch.cache_write(block, 0, "local"), spatial[-1], True)
        if row:
            sch.vectorize(sch.fuse(*sch.get_loops(copy)[len(spatial) :]))
    if plan.threads > 1 and steps >= LEAST_PARALLEL_STEPS:
        sch.parallel(_outer(sch, spatial, plan.threads))
    for lane in inner:
        sch.vectorize(lane)
    if summed and realize.block.init is not None:
        sch.decompose_reduction(block, summed[0])


def _outer(sch: s_tir.Schedule, loops: Sequence[LoopRV], threads: int) -> LoopRV:
    """The fewest outer loops that share out evenly, fused: each fused loop costs a division."""
    tasks = 1
    for count, loop in enumerate(loops, 1):
        tasks *= getattr(sch.get(loop).extent, "value", threads)
        if tasks % threads == 0 or tasks >= 8 * threads:
            return sch.fuse(*loops[:count])
    return sch.fuse(*loops)


def _lanes(block: s_tir.SBlock) -> int:
    """As many as fill a vector with the narrowest elements."""
    return HVX_BYTES // min(region.source.dtype.itemsize for region in (*block.reads, *block.writes))


def _row(realize: s_tir.SBlockRealize, loops: Sequence[tirx.For], plan: FallbackPlan) -> int:
    """How many of the last loops form one row, along which each access is contiguous or stays in place."""
    store = realize.block.body
    if not isinstance(store, tirx.BufferStore):
        return 0
    store = substitute(
        store, dict(zip((it.var for it in realize.block.iter_vars), realize.iter_values, strict=True))
    )
    places = [flatten(store.indices, store.buffer.shape)]
    places += [flatten(at.indices, at.source.shape) for at in loads(store.value)]
    count, length, steps = 0, 1, None
    for loop in reversed(loops):
        if not isinstance(loop.extent, tirx.IntImm):
            break
        if loop.extent.value > 1:
            strides = [_stride(place, loop.loop_var) for place in places]
            steps = steps or [1, *(int(bool(stride)) for stride in strides[1:])]
            if strides != [step * length for step in steps] or not _is_hvx_work(
                store.value, loop.loop_var, plan
            ):
                break
        count, length = count + 1, length * loop.extent.value
    return count if length >= LEAST_LANES else 0


def _stride(place: ir.Expr, var: Var) -> int | None:
    return getattr(Analyzer().simplify(substitute(place, {var: var + 1}) - place), "value", None)


def _is_hvx_work(value: ir.Expr, var: Var, plan: FallbackPlan) -> bool:
    """Whether HVX has instructions for all that varies with `var`. LLVM would do the rest lane by lane."""
    elements: set[Var] = set()

    def element(at: ir.TensorLoad) -> ir.Expr:
        stand_in = tirx.Var("element", dtype_of(at))
        if var in variables(at):
            elements.add(stand_in)
        return stand_in

    value = rewrite(value, ir.TensorLoad, element)
    if var in variables(value):
        return False
    varying = [node for node in find(value, ir.Expr) if not elements.isdisjoint(variables(node))]
    dtypes = {dtype_of(node) for node in (value, *varying)}
    floats = {dtype for dtype in dtypes if "float" in dtype}
    if floats:  # HVX neither rounds nor converts as IEEE does, so a quantisation stays scalar
        fits = plan.float_vectors and floats == dtypes and floats <= {"float16", "float32"}
    else:
        fits = not any(dtype.endswith("64") for dtype in dtypes) and dtype_of(value) != "bool"
    return fits and not any(map(_is_scalar_only, varying))


def _is_scalar_only(node: ir.Expr) -> bool:
    if isinstance(node, tirx.Div | tirx.Mod | tirx.FloorDiv | tirx.FloorMod):
        return not (isinstance(node.b, tirx.IntImm) and node.b.value.bit_count() == 1)
    return isinstance(node, ir.Call) and not any(
        word in getattr(node.op, "name", "") for word in ("shift_", "bitwise_")
    )
