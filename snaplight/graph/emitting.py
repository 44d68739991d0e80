"""Gives packed tensors their scopes, and writes packed kernels back as Relax bindings."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import tvm
from tvm import ir, relax, tirx
from tvm.target import Target
from tvm_ffi import StructuralKey

from snaplight.analysis.expressions import Buffer, dtype_of, is_static, shape_of
from snaplight.analysis.reads import Reads, reads_in
from snaplight.analysis.stages import vars_of
from snaplight.graph.caches import CACHE
from snaplight.graph.merging import Merger
from snaplight.graph.options import Options
from snaplight.graph.packed import PackedKernel
from snaplight.targets import Limits
from snaplight.texture.scopes import GLOBAL, TEXTURE_SCOPES
from snaplight.texture.storage import Storage, Tensor, choose_storage

STORAGE_REASON = "snaplight.storage_reason"  # function attributes, which reports read
CONVERTS = "snaplight.converts"
BOUNDARY = Storage(GLOBAL, "it leaves in the model's own layout")
NOTHING: Mapping = {}


class Emitter:
    """Collects the functions of all a module's regions. Equal kernels share one."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.functions: dict[ir.GlobalVar, tirx.PrimFunc] = {}
        self._texture_devices: dict[str, relax.VDevice] = {}
        self._known: dict[StructuralKey, ir.GlobalVar] = {}
        self._names = {var.name_hint for var in mod.get_global_vars()}

    def emit(
        self,
        kernels: Sequence[PackedKernel],
        inputs: Mapping[Buffer, ir.Var],
        outputs: Mapping[Buffer, ir.Var],
        constants: Mapping[Buffer, np.ndarray],
        sizes: Mapping[ir.Var, ir.Expr] = NOTHING,  # what to pass for kernels' scalar parameters
        caches: Mapping[Buffer, int] = NOTHING,  # the number of the model's input that each stands for
    ) -> list[relax.Binding]:
        storage = self._choose_storage(kernels, caches) | dict.fromkeys([*inputs, *outputs], BOUNDARY)
        types = {buffer: self._type(buffer, chosen.scope) for buffer, chosen in storage.items()}
        types |= {buffer: var.ty for buffer, var in outputs.items() if not is_static(buffer)}
        values = {**inputs, **sizes} | {one: _constant(array, types[one]) for one, array in constants.items()}
        bindings: list[relax.Binding] = []
        for buffer, number in caches.items():
            values[buffer] = ir.Var("cache", types[buffer])
            made = relax.call_pure_packed(CACHE, tirx.const(number, "int64"), ty_args=types[buffer])
            bindings.append(relax.VarBinding(values[buffer], _normalized(made)))
        for kernel in self._merged(kernels, storage):
            results = [stage.buffer for stage in kernel.outputs]
            # A result that already has a value is a concat that an earlier kernel began.
            arguments = kernel.sources + [one for one in results if one in values] + kernel.sizes
            params = list(dict.fromkeys(arguments + results))
            callee = self._function(kernel, params, storage)
            places = [arguments.index(one) if one in arguments else -1 for one in results]
            call = _call(callee, [values[one] for one in arguments], places, [types[one] for one in results])
            fields = [call]
            if len(results) > 1:
                bindings.append(relax.VarBinding(whole := ir.Var("results", call.ty), call))
                fields = [_normalized(ir.TupleGetItem(whole, n)) for n in range(len(results))]
            for buffer, field in zip(results, fields, strict=True):
                values[buffer] = outputs[buffer] if buffer in outputs else ir.Var(kernel.name, types[buffer])
                bindings.append(relax.VarBinding(values[buffer], field))
        return bindings

    def _choose_storage(
        self, kernels: Sequence[PackedKernel], caches: Collection[Buffer]
    ) -> dict[Buffer, Storage]:
        tensors = (
            one for kernel in kernels for one in (*kernel.sources, *(out.buffer for out in kernel.outputs))
        )
        return dict.fromkeys(tensors, Storage(GLOBAL, "the target has no textures"))

    def _merged(
        self, kernels: Sequence[PackedKernel], storage: Mapping[Buffer, Storage]
    ) -> Sequence[PackedKernel]:
        return kernels

    def _type(self, buffer: Buffer, scope: str) -> relax.TensorType:
        return relax.TensorType(
            list(map(int, shape_of(buffer))), dtype_of(buffer), self._texture_devices.get(scope)
        )

    def _function(
        self, kernel: PackedKernel, params: list[Buffer], storage: Mapping[Buffer, Storage]
    ) -> ir.GlobalVar:
        reason = storage[kernel.outputs[0].buffer].reason
        func = kernel.function(params, {one: storage[one].scope for one in params if one in storage})
        key = StructuralKey(func.with_attr(CONVERTS, kernel.kind == "conversion"))
        if key not in self._known:
            name = next(
                name for n in range(len(self._names) + 1) if (name := f"{kernel.name}_{n}") not in self._names
            )
            self._names.add(name)
            self._known[key] = callee = ir.GlobalVar(name)
            relax.expr._update_type(callee, func.ty)
            self.functions[callee] = key.key.with_attr(STORAGE_REASON, reason)
        return self._known[key]


class TextureEmitter(Emitter):
    def __init__(self, mod: tvm.IRModule, target: Target, options: Options) -> None:
        super().__init__(mod)
        self.devices = list(mod.global_infos.get("vdevice", [])) or [relax.VDevice(target, 0, GLOBAL)]
        self._texture_devices = {scope: relax.VDevice(target, 0, scope) for scope in TEXTURE_SCOPES}
        self.devices += self._texture_devices.values()
        self._limits = Limits.of(target)
        self._merger = Merger(target, options.accumulate)

    def _choose_storage(
        self, kernels: Sequence[PackedKernel], caches: Collection[Buffer]
    ) -> dict[Buffer, Storage]:
        reads = {stage.buffer: Reads() for kernel in kernels for stage in kernel.outputs}
        for stage in (stage for kernel in kernels for stage in kernel.stages):
            found = reads_in(stage.value, set(vars_of(stage.axes)), set(vars_of(stage.reduce_axes)))
            for buffer, how in found.items():
                reads[buffer] = reads.get(buffer, Reads()) | how
        reads |= dict.fromkeys(caches, Reads())  # other plans share them, and may read them otherwise
        return {
            buffer: choose_storage([Tensor.of(buffer, how)], self._limits) for buffer, how in reads.items()
        }

    def _merged(
        self, kernels: Sequence[PackedKernel], storage: Mapping[Buffer, Storage]
    ) -> Sequence[PackedKernel]:
        return self._merger.merge(kernels, {one: chosen.scope for one, chosen in storage.items()})


def _constant(array: np.ndarray, ty: relax.TensorType) -> ir.GenericConst:
    return ir.GenericConst(tvm.runtime.tensor(array), ty)


def _call(
    callee: ir.GlobalVar, arguments: list[ir.Expr], places: list[int], types: list[relax.TensorType]
) -> ir.Call:
    if max(places) < 0:
        return _normalized(relax.call_tir(callee, arguments, types))
    return _normalized(relax.call_tir_inplace(callee, arguments, places, types))


def _normalized(expr: ir.Expr) -> ir.Expr:
    return relax.BlockBuilder().normalize(expr)
