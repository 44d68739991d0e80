"""The TIR pipeline that lowers scheduled functions, textures included, to OpenCL kernels."""

from __future__ import annotations

from collections.abc import Callable

import tvm
from tvm import ir, s_tir, tirx
from tvm.ir.transform import Pass, Sequential
from tvm.s_tir import pipeline as stock

from snaplight.analysis.expressions import dtype_of, find, is_call
from snaplight.analysis.reductions import LANES
from snaplight.errors import LoweringError
from snaplight.targets import Limits
from snaplight.texture.border import drop_border_guards
from snaplight.texture.lowering import lower_textures
from snaplight.texture.scopes import is_texture
from snaplight.texture.staging import stage_through_buffers
from snaplight.texture.storage import Tensor, why_not_an_image, why_too_large

TIR_PIPELINE = "snaplight-adreno"

# Works around TVM, which defines these two macros without the sampler unless the version is 2.0 or 3.0.
# It leaves them undefined when it sees no version.
ALWAYS_SAMPLE = """#undef __OPENCL_VERSION__
#define READ_IMAGEH(image, sampler, coord) read_imageh(image, sampler, coord)
#define READ_IMAGEF(image, sampler, coord) read_imagef(image, sampler, coord)
"""


def lowering_passes() -> Pass:
    """From scheduled functions to host functions that launch device functions."""
    block, loop = s_tir.transform, tirx.transform
    return Sequential(
        [
            _on_opencl(_use_border),
            block.CanonicalizeLoop(),
            block.LowerCrossThreadReduction(),
            block.LowerInitBlock(),
            block.PlanAndUpdateBufferAllocationLocation(),
            block.ConvertBlocksToOpaque(),
            block.LiftThreadBinding(),
            block.ManifestSharedMemoryLocalStage(),
            block.CompactBufferAllocation(),
            block.LowerAutoCopy(),
            block.UnifyThreadBinding(),
            block.LowerMatchBuffer(),
            block.StmtSimplify(),
            block.InjectSoftwarePipeline(),
            block.LowerOpaqueBlock(),
            _on_opencl(_use_images),
            s_tir.backend.adreno.transform.InjectTextureAlloc(),
            loop.FlattenBuffer(),
            loop.BF16ComputeLegalize(),
            loop.NarrowDataType(32),
            loop.VectorizeLoop(),
            block.InjectVirtualThread(),
            block.InjectDoubleBuffer(),
            loop.StorageRewrite(),
            loop.UnrollLoop(),
            loop.StmtSimplify(),
            loop.RemoveNoOp(),
            block.RewriteUnsafeSelect(),
            loop.CommonSubexprElim(),
            loop.VerifyMemory(),
            loop.AnnotateEntryFunc(),
            block.ThreadSync("shared"),
            block.ThreadSync("shared.dyn"),
            block.LowerThreadAllreduce(),
            block.MergeSharedMemoryAllocations(),
            loop.SplitHostDevice(),
        ]
    )


def device_passes() -> Pass:
    return Sequential([stock.finalize_device_passes(), _on_opencl(_finish_kernel)])


def verify_texture_stores(func: tirx.PrimFunc) -> None:
    """TVM's code generator takes a scalar texture store without complaint, and writes it to all lanes."""
    for evaluate in find(func.body, tirx.Evaluate):
        if is_call(evaluate.value, "texture2d_store"):
            dtype = dtype_of(evaluate.value.args[-1])
            if not dtype.endswith(f"x{LANES}"):
                name = func.attrs.get("global_symbol", "a kernel")
                raise LoweringError(f"{name} stores a {dtype} to a texture instead of a whole texel")


def _on_opencl(change: Callable[[tirx.PrimFunc], tirx.Stmt]) -> Pass:
    def transform(func: tirx.PrimFunc, _mod: tvm.IRModule, _context: object) -> tirx.PrimFunc:
        target = func.attrs.get("target")
        return func.with_body(change(func)) if target and target.kind.name == "opencl" else func

    return tirx.transform.prim_func_pass(transform, opt_level=0, name=f"snaplight{change.__name__}")


def _textures(func: tirx.PrimFunc) -> list[ir.Var]:
    scratch = [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]
    return [one for one in (*func.params, *scratch) if tirx.is_buffer_var(one) and is_texture(one.scope())]


def _use_border(func: tirx.PrimFunc) -> tirx.Stmt:
    textures, limits = _textures(func), Limits.of(func.attrs["target"])
    for texture in textures:
        tensor = Tensor.of(texture, None).with_unbounded_as_one()
        if reason := why_not_an_image(tensor) or why_too_large(tensor, texture.scope(), limits):
            raise LoweringError(f"{texture.name!r} cannot be a texture: {reason}")
    # A texture that is written may be staged through a buffer, which has no border.
    written = {store.buffer for store in find(func.body, tirx.BufferStore)}
    return drop_border_guards(func.body, set(textures) - written)


def _use_images(func: tirx.PrimFunc) -> tirx.Stmt:
    threads = min(64, Limits.of(func.attrs["target"]).threads)
    return lower_textures(stage_through_buffers(func.body, threads))


def _finish_kernel(func: tirx.PrimFunc) -> tirx.Stmt:
    verify_texture_stores(func)
    if not any(is_texture(getattr(param.ty, "storage_scope", "")) for param in func.params):
        return func.body
    return tirx.AttrStmt(0, "pragma_import_c", ir.StringImm(ALWAYS_SAMPLE), func.body)


def _pipeline() -> tuple[Pass, Callable[[], Pass], Callable[[], Pass]]:
    passes = [lowering_passes(), tirx.transform.MakePackedAPI(), tirx.transform.BF16StorageLegalize()]
    return Sequential(passes), stock.finalize_host_passes, device_passes


tirx.register_tir_pipeline(TIR_PIPELINE, _pipeline)
