"""The TIR pipeline that lowers scheduled functions, textures included, to OpenCL kernels."""

from __future__ import annotations

import functools

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.ir.transform import Pass, Sequential
from tvm.s_tir import pipeline as stock

from snaplight.analysis.accesses import buffers_of
from snaplight.analysis.expressions import dtype_of, find, is_call, rewrite
from snaplight.analysis.flattening import hide_divisions, show_divisions
from snaplight.analysis.passes import on_bodies, on_functions
from snaplight.analysis.reductions import LANES
from snaplight.analysis.widths import check_indexable
from snaplight.errors import LoweringError, SnaplightError
from snaplight.targets import Limits
from snaplight.texture.allocation import lower_allocations
from snaplight.texture.border import drop_border_guards
from snaplight.texture.builtins import with_opencl_builtins
from snaplight.texture.constants import with_exact_constants
from snaplight.texture.divisors import with_unsigned_divisors
from snaplight.texture.flat import FLAT, flatten_layers
from snaplight.texture.launching import skip_empty_launches
from snaplight.texture.lowering import guard_buffer_selects, lower_textures, name_store_indices
from snaplight.texture.names import with_valid_names
from snaplight.texture.scopes import GLOBAL, is_texture
from snaplight.texture.staging import stage_through_buffers
from snaplight.texture.storage import Tensor, why_not_an_image, why_too_large

_on_opencl = functools.partial(on_functions, kind="opencl")
_on_opencl_bodies = functools.partial(on_bodies, kind="opencl")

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
            _on_opencl(with_unsigned_divisors),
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
            _on_opencl_bodies(hide_divisions),
            loop.FlattenBuffer(),
            _on_opencl_bodies(show_divisions),
            loop.BF16ComputeLegalize(),
            loop.NarrowDataType(32),
            loop.VectorizeLoop(),
            block.InjectVirtualThread(),
            block.InjectDoubleBuffer(),
            loop.StorageRewrite(),
            loop.UnrollLoop(),
            loop.StmtSimplify(),
            loop.RemoveNoOp(),
            _on_opencl_bodies(guard_buffer_selects),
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
    return Sequential(
        [_on_opencl_bodies(with_opencl_builtins), stock.finalize_device_passes(), _on_opencl(_finish_kernel)]
    )


def verify_texture_stores(func: tirx.PrimFunc) -> None:
    """TVM's code generator takes a scalar texture store without complaint, and writes it to all lanes."""
    for evaluate in find(func.body, tirx.Evaluate):
        if is_call(evaluate.value, "texture2d_store"):
            dtype = dtype_of(evaluate.value.args[-1])
            if not dtype.endswith(f"x{LANES}"):
                name = func.attrs.get("global_symbol", "a kernel")
                raise LoweringError(f"{name} stores a {dtype} to a texture instead of a whole texel")


def _textures(func: tirx.PrimFunc) -> list[ir.Var]:
    return [one for one in buffers_of(func) if is_texture(one.scope())]


def _flat_side(func: tirx.PrimFunc) -> int | None:
    return Limits.of(func.attrs["target"]).image_side if func.attrs.get(FLAT) else None


def _use_border(func: tirx.PrimFunc) -> tirx.PrimFunc:
    check_indexable(func)
    textures, limits = _textures(func), Limits.of(func.attrs["target"])
    for texture in textures:
        tensor = Tensor.of(texture, None).with_unbounded_as_one()
        if reason := why_not_an_image(tensor) or why_too_large(tensor, texture.scope(), limits):
            raise LoweringError(f"{texture.name!r} cannot be a texture: {reason}")
    # A texture that is written may be staged through a buffer, which has no border.
    written = {store.buffer for store in find(func.body, tirx.BufferStore)}
    return func.with_body(drop_border_guards(func.body, set(textures) - written, _flat_side(func)))


def _verify_host_touches_no_tensor(func: tirx.PrimFunc) -> None:
    """TVM's `VerifyMemory` lets some through, and they would treat a device's handle as an address."""

    def without_kernel(attribute: tirx.AttrStmt) -> tirx.Stmt:
        return tirx.Evaluate(0) if attribute.attr_key == "thread_extent" else attribute

    for store in find(rewrite(func.body, tirx.AttrStmt, without_kernel), tirx.BufferStore):
        if store.buffer.scope().startswith(GLOBAL):
            name, written = func.attrs.get("global_symbol", "a function"), store.buffer.name
            raise LoweringError(f"in {name}, {written!r} is written on the host: its loops need a schedule")


def _use_images(func: tirx.PrimFunc) -> tirx.PrimFunc:
    _verify_host_touches_no_tensor(func)
    threads = min(64, Limits.of(func.attrs["target"]).threads)
    body, side = lower_textures(stage_through_buffers(func.body, threads)), _flat_side(func)
    return func.with_body(flatten_layers(body, side) if side else body)


def _finish_kernel(func: tirx.PrimFunc) -> tirx.PrimFunc:
    verify_texture_stores(func)
    if len(func.params) > (most := Limits.of(func.attrs["target"]).arguments):
        name = func.attrs["global_symbol"]
        raise LoweringError(f"{name} takes {len(func.params)} arguments, but the target allows {most}")
    func = with_valid_names(func.with_body(with_exact_constants(name_store_indices(func.body))))
    if not any(is_texture(getattr(param.ty, "storage_scope", "")) for param in func.params):
        return func
    return func.with_body(tirx.AttrStmt(0, "pragma_import_c", ir.StringImm(ALWAYS_SAMPLE), func.body))


def host_passes() -> Pass:
    return Sequential(
        [on_functions(lower_allocations), on_bodies(skip_empty_launches), stock.finalize_host_passes()]
    )


def packed_passes() -> Pass:
    """`lowering_passes`, for host functions that TVM's runtime calls."""
    return Sequential(
        [lowering_passes(), tirx.transform.MakePackedAPI(), tirx.transform.BF16StorageLegalize()]
    )


# An error that TVM does not know by name leaves a pass as a RuntimeError.
for _error in SnaplightError.__subclasses__():
    tvm_ffi.register_error(_error.__name__, _error)
