"""The TIR pipeline that lowers scheduled functions for Hexagon."""

from __future__ import annotations

from tvm import s_tir, tirx
from tvm.ir.transform import Pass, Sequential

from snaplight.analysis.flattening import show_divisions
from snaplight.analysis.passes import on_bodies, on_functions
from snaplight.hexagon.allocation import align_params, lower_allocations
from snaplight.hexagon.divisions import hide_offset_divisions, hide_row_positions, keep_gathers_scalar
from snaplight.hexagon.library_calls import call_library_maths, keep_vector_copies
from snaplight.hexagon.odd_vectors import fill_half_comparisons, keep_scalar_elements, mask_odd_vectors
from snaplight.hexagon.pointers import lower_pointers
from snaplight.hexagon.qfloat import use_qfloat
from snaplight.hexagon.stores import order_stores
from snaplight.hexagon.tails import split_tails


def lowering_passes(qfloat: bool = False) -> Pass:
    """From scheduled functions to packed ones, which TVM's final host passes take."""
    block, loop = s_tir.transform, tirx.transform
    return Sequential(
        [
            on_functions(align_params),
            on_functions(call_library_maths),
            block.CanonicalizeLoop(),
            block.LowerInitBlock(),
            block.PlanAndUpdateBufferAllocationLocation(),
            block.ConvertBlocksToOpaque(),
            block.CompactBufferAllocation(),
            block.LowerMatchBuffer(),
            on_bodies(hide_row_positions),
            block.StmtSimplify(),
            block.InjectSoftwarePipeline(),
            block.LowerOpaqueBlock(),
            loop.ConvertSSA(),  # the pipeline's last turn repeats its body, buffers and all
            on_bodies(hide_offset_divisions),
            loop.FlattenBuffer(),
            on_bodies(show_divisions),
            loop.BF16ComputeLegalize(),
            loop.NarrowDataType(32),
            block.LoopPartition(),
            on_functions(split_tails),
            on_functions(lower_pointers),
            on_bodies(keep_gathers_scalar),
            loop.VectorizeLoop(),
            *([on_functions(use_qfloat)] if qfloat else []),
            block.InjectDoubleBuffer(),
            on_functions(keep_scalar_elements),
            loop.StorageRewrite(),
            block.LowerAsyncDMA(),
            block.HoistIfThenElse(),
            loop.UnrollLoop(),
            block.RenormalizeSplitPattern(),
            loop.StmtSimplify(),
            loop.RemoveNoOp(),
            block.RewriteUnsafeSelect(),
            on_functions(order_stores),
            on_functions(mask_odd_vectors),
            *([on_functions(fill_half_comparisons)] if qfloat else []),
            on_functions(keep_vector_copies),
            on_functions(lower_allocations),
            loop.AnnotateEntryFunc(),
            loop.MakePackedAPI(),
            loop.BF16StorageLegalize(),
        ]
    )
