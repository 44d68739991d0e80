"""Repairs and checks a lowered Relax module's storage, by what TVM's OpenCL runtime does with it.

That runtime lays each image over the start of a planned buffer, and checks only the tensor's unpadded size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, relax, tirx
from tvm.target import Target
from tvm_ffi import StructuralKey

from snaplight.analysis.expressions import find, is_call, rewrite
from snaplight.errors import LoweringError
from snaplight.graph.functions import map_relax_functions, relax_functions
from snaplight.graph.tensors import static_shape, tensor_dtype
from snaplight.runtime.sharing import round_up
from snaplight.targets import Limits
from snaplight.texture.scopes import GLOBAL, LEAST_RANK, TEXTURE, image_extents, is_texture
from snaplight.texture.storage import Tensor, why_not_an_image, why_too_large

# In bytes. The runtime pads rows to the device's CL_DEVICE_IMAGE_PITCH_ALIGNMENT, which TVM takes to be 64.
ROW_ALIGNMENT = 256

_VIEW = "vm.builtin.reshape"  # which copies nothing, and keeps the tensor's scope


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    dtype: str
    scope: str


def planned_bytes(mod: tvm.IRModule) -> int:
    """All the storage that the module's functions allocate, their outputs' included."""
    return sum(_size(value) or 0 for value in _values(mod).values() if is_call(value, "vm.alloc_storage"))


def repair_storage(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    return separate_constants(fit_storage(_on_physical_devices(mod), target))


def _on_physical_devices(mod: tvm.IRModule) -> tvm.IRModule:
    """Take the storage of textures from the device that holds the buffers.

    Works around TVM: each scope needs a virtual device, whose position the VM takes for that of a real one.
    With the usual single device, textures would be allocated on the host.
    """
    devices = mod.global_infos.get("vdevice", ())
    gpu = next((n for n, one in enumerate(devices) if one.target.kind.name == "opencl"), 0)
    textures = {n for n, one in enumerate(devices) if is_texture(one.memory_scope)}

    def move(call: ir.Call) -> ir.Call:
        if not is_call(call, "vm.alloc_storage") or getattr(call.args[1], "value", None) not in textures:
            return call
        size, _, *rest = call.args
        return ir.Call(call.op, [size, tirx.const(gpu, "int64"), *rest], ret_ty=call.ty)

    return _rewritten(mod, ir.Call, move)


def fit_storage(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Give each storage under an image the size of its largest tensor. One with a symbolic one only grows.

    Works around TVM's planner, which multiplies an image's bytes by the size of an element once more.
    """
    sizes = _needs(mod, target)

    def resize(call: ir.Call) -> ir.Call:
        if call not in sizes:
            return call
        return ir.Call(call.op, [relax.ShapeExpr([sizes[call]]), *call.args[1:]], ret_ty=call.ty)

    return _rewritten(mod, ir.Call, resize)


def separate_constants(mod: tvm.IRModule) -> tvm.IRModule:
    """Store a constant that another scope holds too with further axes of one element, and use a view of it.

    Works around TVM's VM, which merges equal constants and keeps one scope for them.
    """
    scopes: dict[StructuralKey, str] = {}
    views: list[ir.Call] = []

    def separate(constant: ir.GenericConst) -> ir.Expr:
        if not isinstance(constant.ty, relax.TensorType):
            return constant
        data, scope = constant.value, _scope(constant)
        while scopes.setdefault(StructuralKey(data), scope) != scope:
            data = data._create_view(_with_unit_axis(data.shape, scope))
        if len(data.shape) == constant.ty.ndim:
            return constant
        stored = ir.GenericConst(data, relax.TensorType(data.shape, data.dtype, constant.ty.vdevice))
        views.append(ir.Call(relax.ExternFunc(_VIEW), [stored, constant.ty.shape], ty_args=[constant.ty]))
        return views[-1]

    separated = _rewritten(mod, ir.GenericConst, separate)
    return relax.transform.Normalize()(separated) if views else mod


def _with_unit_axis(shape: Sequence[int], scope: str) -> tuple[int, ...]:
    """A shape with the same image."""
    return (*shape[:-1], 1, shape[-1]) if is_texture(scope) and scope != TEXTURE else (1, *shape)


def check_storage(mod: tvm.IRModule, target: Target) -> None:
    """Refuses an image that the runtime would not allocate, or would overrun or pass in another scope."""
    scopes: dict[ir.Expr, str] = {}
    for constant in find(relax_functions(mod), ir.GenericConst):
        if isinstance(constant.ty, relax.TensorType):
            scopes[constant] = _scope(constant)
            _check_image(_tensor(constant.ty, scopes[constant]), target)
    for var, value in _values(mod).items():
        if is_call(value, "vm.alloc_tensor"):
            scopes[var] = _allocated_scope(mod, value)
            if not _starts_its_storage(value):
                raise LoweringError("TVM's OpenCL runtime cannot place a tensor at an offset")
            _check_image(_tensor(var.ty, scopes[var]), target)
        elif isinstance(value, ir.Var | ir.GenericConst):
            scopes[var] = scopes.get(value, GLOBAL)
        elif isinstance(value, ir.Call) and getattr(value.op, "global_symbol", None) == _VIEW:
            scopes[var] = scopes.get(value.args[0], GLOBAL)
        elif isinstance(value, ir.Call) and isinstance(value.op, ir.GlobalVar):
            _check_call(value.op.name_hint, mod[value.op], [scopes.get(one, GLOBAL) for one in value.args])
    for storage, nbytes in _needs(mod, target).items():
        if nbytes > (_size(storage) or 0):
            raise LoweringError(f"an image of {nbytes} bytes does not fit the storage planned for it")


def _needs(mod: tvm.IRModule, target: Target) -> dict[ir.Call, int]:
    """The bytes that each storage under an image must have, unless that is known only at run time."""
    values = _values(mod)
    placed: dict[ir.Call, list[_Tensor | None]] = {}
    for var, value in values.items():
        if is_call(value, "vm.alloc_tensor") and is_call(values.get(value.args[0]), "vm.alloc_storage"):
            tensor = _tensor(var.ty, _allocated_scope(mod, value)) if _starts_its_storage(value) else None
            placed.setdefault(values[value.args[0]], []).append(tensor)
    needs = {}
    for storage, tensors in placed.items():
        planned = 0 if all(tensors) else _size(storage)  # TVM plans a symbolic tensor for its bounds
        if planned is not None and any(one and is_texture(one.scope) for one in tensors):
            needs[storage] = max(planned, *(_backing_bytes(one, target) for one in tensors if one))
    return needs


def _starts_its_storage(allocation: ir.Call) -> bool:
    return getattr(allocation.args[1], "value", None) == 0


def _allocated_scope(mod: tvm.IRModule, allocation: ir.Call) -> str:
    devices, number = mod.global_infos.get("vdevice", ()), int(allocation.args[4])
    return devices[number].memory_scope if 0 <= number < len(devices) else GLOBAL


def _check_call(name: str, func: ir.BaseFunc, scopes: Sequence[str]) -> None:
    if not isinstance(func, tirx.PrimFunc):
        return
    for param, scope in zip(func.params, scopes, strict=True):
        wanted = param.scope() if tirx.is_buffer_var(param) else GLOBAL
        if wanted != scope and (is_texture(wanted) or is_texture(scope)):
            raise LoweringError(
                f"{name} takes {param.name!r} in {wanted}, but the VM would pass it in {scope}"
            )


def _check_image(tensor: _Tensor | None, target: Target) -> None:
    if tensor is None or not is_texture(tensor.scope):
        return
    image = Tensor(tensor.shape, tensor.dtype)
    if reason := why_not_an_image(image) or why_too_large(image, tensor.scope, Limits.of(target)):
        raise LoweringError(f"TVM's runtime cannot allocate {tensor.dtype} {list(tensor.shape)}: {reason}")


def _backing_bytes(tensor: _Tensor, target: Target) -> int:
    """With each row padded as the runtime pads it."""
    shape, element = tensor.shape, tvm.DataType(tensor.dtype).itemsize
    if not is_texture(tensor.scope) or len(shape) < LEAST_RANK:
        return math.prod(shape) * element
    width, height, depth = image_extents(shape, tensor.scope)
    alignment = max(ROW_ALIGNMENT, int(target.attrs["image_base_address_alignment"]))
    return round_up(width * shape[-1] * element, alignment) * height * depth


def _values(mod: tvm.IRModule) -> dict[ir.Var, ir.Expr]:
    """In order, and those in branches too."""
    return {one.var: one.value for one in find(relax_functions(mod), relax.VarBinding)}


def _rewritten(mod: tvm.IRModule, kind: type, change: Callable[[Any], Any]) -> tvm.IRModule:
    return map_relax_functions(mod, lambda func: rewrite(func, kind, change))


def _scope(constant: ir.GenericConst) -> str:
    return constant.ty.vdevice.memory_scope if constant.ty.vdevice else GLOBAL


def _tensor(ty: ir.Type, scope: str) -> _Tensor | None:
    """None if its shape is known only at run time."""
    shape = static_shape(ty)
    return None if shape is None else _Tensor(tuple(shape), tensor_dtype(ty), scope)


def _size(storage: ir.Call) -> int | None:
    """None if it is known only at run time."""
    return getattr(getattr(storage.args[0], "values", [None])[0], "value", None)
