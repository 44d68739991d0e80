"""The TIR pipeline that lowers scheduled functions for Hexagon."""

from __future__ import annotations

from collections.abc import Callable

from tvm import s_tir, tirx
from tvm.ir.transform import Pass, Sequential

from snaplight.analysis.flattening import show_divisions
from snaplight.hexagon.allocation import align_params, lower_allocations
from snaplight.hexagon.divisions import hide_offset_divisions, hide_row_positions, keep_gathers_scalar
from snaplight.hexagon.library_calls import call_library_maths, keep_vector_copies
from snaplight.hexagon.pointers import lower_pointers
from snaplight.hexagon.qfloat import use_qfloat
from snaplight.hexagon.stores import order_stores
from snaplight.hexagon.tails import keep_scalar_elements, mask_odd_vectors, split_tails


def lowering_passes(qfloat: bool = False) -> Pass:
    """From scheduled functions to packed ones, which TVM's final host passes take."""
    block, loop = s_tir.transform, tirx.transform
    return Sequential(
        [
            _each(align_params),
            _each(call_library_maths),
            block.CanonicalizeLoop(),
            block.LowerInitBlock(),
            block.PlanAndUpdateBufferAllocationLocation(),
            block.ConvertBlocksToOpaque(),
            block.CompactBufferAllocation(),
            block.LowerMatchBuffer(),
            _each_body(hide_row_positions),
            block.StmtSimplify(),
            block.InjectSoftwarePipeline(),
            block.LowerOpaqueBlock(),
            loop.ConvertSSA(),  # the pipeline's last turn repeats its body, buffers and all
            _each_body(hide_offset_divisions),
            loop.FlattenBuffer(),
            _each_body(show_divisions),
            loop.BF16ComputeLegalize(),
            loop.NarrowDataType(32),
            block.LoopPartition(),
            _each(split_tails),
            _each(lower_pointers),
            _each_body(keep_gathers_scalar),
            loop.VectorizeLoop(),
            *([_each(use_qfloat)] if qfloat else []),
            block.InjectDoubleBuffer(),
            _each(keep_scalar_elements),
            loop.StorageRewrite(),
            block.LowerAsyncDMA(),
            block.HoistIfThenElse(),
            loop.UnrollLoop(),
            block.RenormalizeSplitPattern(),
            loop.StmtSimplify(),
            loop.RemoveNoOp(),
            block.RewriteUnsafeSelect(),
            _each(order_stores),
            _each(mask_odd_vectors),
            _each(keep_vector_copies),
            _each(lower_allocations),
            loop.AnnotateEntryFunc(),
            loop.MakePackedAPI(),
            loop.BF16StorageLegalize(),
        ]
    )


def _each_body(change: Callable[[tirx.Stmt], tirx.Stmt]) -> Pass:
    return _each(lambda func: func.with_body(change(func.body)), change.__name__)


def _each(change: Callable[[tirx.PrimFunc], tirx.PrimFunc], name: str = "") -> Pass:
    return tirx.transform.prim_func_pass(
        lambda func, _mod, _context: change(func), opt_level=0, name=f"snaplight.{name or change.__name__}"
    )
