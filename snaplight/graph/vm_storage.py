"""Sizes and checks a lowered Relax module's storage, by what TVM's OpenCL runtime does with it.

That runtime lays each image over the start of a planned buffer, and checks only the tensor's unpadded size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx
from tvm.target import Target

from snaplight.analysis.expressions import is_call, rewrite
from snaplight.analysis.reductions import LANES
from snaplight.errors import LoweringError
from snaplight.graph.region import array_of, tensor_dtype
from snaplight.runtime.plan import Image
from snaplight.runtime.sharing import round_up
from snaplight.targets import Limits
from snaplight.texture.scopes import GLOBAL, LEAST_RANK, TEXEL_DTYPES, image_extents, is_texture

# In bytes. The runtime pads rows to the device's CL_DEVICE_IMAGE_PITCH_ALIGNMENT, which TVM takes to be 64.
ROW_ALIGNMENT = 256


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    dtype: str
    scope: str


def planned_bytes(mod: tvm.IRModule) -> int:
    """All the storage that `main` allocates, its outputs' included."""
    return sum(_size(value) or 0 for _, value in _bindings(mod) if is_call(value, "vm.alloc_storage"))


def fit_storage(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Give each storage under an image the size of its largest tensor.

    Works around TVM's planner, which multiplies an image's bytes by the size of an element once more.
    """
    values, needs = dict(_bindings(mod)), _needs(mod, target)
    sizes = {values[storage]: nbytes for storage, nbytes in needs.items()}

    def resize(call: ir.Call) -> ir.Call:
        if call not in sizes:
            return call
        return ir.Call(call.op, [relax.ShapeExpr([sizes[call]]), *call.args[1:]], ret_ty=call.ty)

    fitted = mod.clone()
    fitted["main"] = rewrite(mod["main"], ir.Call, resize)
    return fitted


def check_storage(mod: tvm.IRModule, target: Target) -> None:
    """Refuses an image that the runtime would not allocate, or would overrun or pass in another scope."""
    values = dict(_bindings(mod))
    for storage, nbytes in _needs(mod, target).items():
        if nbytes > (_size(values[storage]) or 0):
            raise LoweringError(f"an image of {nbytes} bytes does not fit the storage planned for it")
    scopes: dict[ir.Expr, str] = {}
    constants: dict[tuple[Any, ...], list[ir.GenericConst]] = {}
    for var, value in values.items():
        if is_call(value, "vm.alloc_tensor"):
            scopes[var] = _allocated_scope(mod, value)
        elif isinstance(value, ir.Var):
            scopes[var] = scopes.get(value, GLOBAL)
        elif isinstance(value, ir.Call) and isinstance(value.op, ir.GlobalVar):
            for constant in (one for one in value.args if isinstance(one, ir.GenericConst)):
                scopes[constant] = _check_constant(constant, constants, target)
            if isinstance(func := mod[value.op], tirx.PrimFunc):
                _check_call(value.op.name_hint, func.params, [scopes.get(one, GLOBAL) for one in value.args])


def _needs(mod: tvm.IRModule, target: Target) -> dict[ir.Var, int]:
    """The bytes that each storage under an image must have."""
    placed: dict[ir.Var, list[_Tensor]] = {}
    for var, value in _bindings(mod):
        if is_call(value, "vm.alloc_tensor"):
            storage, offset, shape, *_ = value.args
            if int(offset):
                raise LoweringError("TVM's OpenCL runtime cannot place a tensor at an offset")
            tensor = _Tensor(_extents(shape), tensor_dtype(var.ty), _allocated_scope(mod, value))
            placed.setdefault(storage, []).append(tensor)
    return {
        storage: max(_backing_bytes(one, target) for one in tensors)
        for storage, tensors in placed.items()
        if any(is_texture(one.scope) for one in tensors)
    }


def _allocated_scope(mod: tvm.IRModule, allocation: ir.Call) -> str:
    devices, number = mod.global_infos.get("vdevice", ()), int(allocation.args[4])
    return devices[number].memory_scope if 0 <= number < len(devices) else GLOBAL


def _check_call(name: str, params: Sequence[ir.Var], scopes: Sequence[str]) -> None:
    for param, scope in zip(params, scopes, strict=True):
        wanted = param.scope() if tirx.is_buffer_var(param) else GLOBAL
        if wanted != scope and (is_texture(wanted) or is_texture(scope)):
            raise LoweringError(
                f"{name} takes {param.name!r} in {wanted}, but the VM would pass it in {scope}"
            )


def _check_constant(
    constant: ir.GenericConst, seen: dict[tuple[Any, ...], list[ir.GenericConst]], target: Target
) -> str:
    tensor = _Tensor(_extents(constant.ty.shape), tensor_dtype(constant.ty), _scope(constant))
    _backing_bytes(tensor, target)  # which refuses an image that cannot be made
    alike = seen.setdefault((tensor.shape, tensor.dtype), [])
    for other in alike:
        # The VM merges equal constants, and keeps one scope for them.
        if _scope(other) != tensor.scope and np.array_equal(array_of(other), array_of(constant)):
            raise LoweringError(
                f"TVM's VM cannot hold equal constants in {_scope(other)} and {tensor.scope}: "
                "save a launch plan instead"
            )
    alike.append(constant)
    return tensor.scope


def _backing_bytes(tensor: _Tensor, target: Target) -> int:
    """With each row padded as the runtime pads it."""
    shape, limits = tensor.shape, Limits.of(target)
    if not is_texture(tensor.scope):
        return math.prod(shape) * np.dtype(tensor.dtype).itemsize
    if len(shape) >= LEAST_RANK and shape[-1] == LANES and tensor.dtype in TEXEL_DTYPES and all(shape):
        image = Image(*image_extents(shape, tensor.scope), tensor.dtype)
        if max(image.width, image.height) <= limits.image_side and image.depth <= limits.image_depth:
            alignment = max(ROW_ALIGNMENT, int(target.attrs["image_base_address_alignment"]))
            return round_up(image.width * image.texel_bytes, alignment) * image.height * image.depth
    raise LoweringError(f"TVM's runtime cannot allocate {tensor.dtype} {list(shape)} in {tensor.scope}")


def _bindings(mod: tvm.IRModule) -> Iterator[tuple[ir.Var, ir.Expr]]:
    return ((one.var, one.value) for block in mod["main"].body.blocks for one in block.bindings)


def _scope(constant: ir.GenericConst) -> str:
    return constant.ty.vdevice.memory_scope if constant.ty.vdevice else GLOBAL


def _extents(shape: relax.ShapeExpr) -> tuple[int, ...]:
    return tuple(map(int, shape.values))


def _size(storage: ir.Call) -> int | None:
    """None if it is known only at run time."""
    return getattr(getattr(storage.args[0], "values", [None])[0], "value", None)
