"""The Relax pass that turns runs of legalised operators into fused, packed, texture-scoped kernels."""

from __future__ import annotations

import abc
import contextlib
import re
from collections import Counter
from collections.abc import Sequence

import tvm
from tvm import ir, relax, tirx
from tvm.target import Target
from tvm_ffi import StructuralKey

from snaplight.analysis.building import specialized
from snaplight.analysis.expressions import find, is_call, rewrite
from snaplight.analysis.extents import extent_of
from snaplight.analysis.stages import Declined
from snaplight.graph.attention import fuse_attention
from snaplight.graph.caches import APPEND, is_packed_call
from snaplight.graph.decoders import keep_weights_packed, starts_decoding
from snaplight.graph.emitting import Emitter, TextureEmitter
from snaplight.graph.folding import fold_constants, fold_scales, share_reductions
from snaplight.graph.fusion import fuse
from snaplight.graph.normalizations import fuse_normalizations
from snaplight.graph.options import Options
from snaplight.graph.packing import Packer
from snaplight.graph.precision import keep_wide
from snaplight.graph.projections import merge_projections
from snaplight.graph.region import Cache, Operator, Region
from snaplight.graph.side_by_side import launch_side_by_side
from snaplight.graph.sizes import Sizes
from snaplight.graph.winograd import use_winograd
from snaplight.schedule_rules.base import needs_schedule
from snaplight.targets import Limits


def form_kernels(mod: tvm.IRModule, target: Target, options: Options) -> tvm.IRModule:
    emitter = TextureEmitter(mod, target, options)
    formed = _TextureFormer(mod, emitter, target, options).rewritten()
    formed.update_global_info("vdevice", emitter.devices)
    return formed


class KernelFormer(abc.ABC):
    """Bindings of any other kind stay as they are, and see their tensors in the model's own layout."""

    takes_sizes = False
    sizes: Sizes  # of the function that is being rewritten

    def __init__(self, mod: tvm.IRModule, emitter: Emitter) -> None:
        self.mod, self.emitter = mod, emitter
        self.operators: dict[tuple[ir.GlobalVar, StructuralKey], Operator | None] = {}

    @abc.abstractmethod
    def compile(self, region: Region) -> list[relax.Binding]:
        """The calls of kernels that compute the region's outputs."""

    def accepts(self, func: tirx.PrimFunc) -> bool:
        return True

    def rewritten(self) -> tvm.IRModule:
        functions = {
            name: self.rewrite(func) if isinstance(func, relax.Function) else func
            for name, func in self.mod.functions_items()
        }
        return tvm.IRModule(functions | self.emitter.functions, self.mod.attrs, dict(self.mod.global_infos))

    def rewrite(self, func: relax.Function) -> relax.Function:
        mentions, self.sizes = Counter(find(func, ir.Var)), Sizes(func)
        return rewrite(func, relax.BindingBlock, lambda block: self._block(block, mentions))

    def _block(self, block: relax.BindingBlock, mentions: Counter[ir.Var]) -> relax.BindingBlock:
        bindings: list[relax.Binding] = []
        region, taken = Region(), []
        for binding in block.bindings:
            if self._take(region, binding):
                taken.append(binding)
            else:
                bindings += [*self._finish(region, taken, mentions), binding]
                region, taken = Region(), []
        return type(block)(bindings + self._finish(region, taken, mentions))

    def _take(self, region: Region, binding: relax.Binding) -> bool:
        value = binding.value
        if isinstance(binding, relax.MatchCast):
            return False
        if isinstance(value, ir.TupleGetItem) and value.tuple_value in region.values:
            region.values[binding.var] = region.values[value.tuple_value][value.index]
        elif isinstance(value, ir.Var) and value in region.values:
            region.values[binding.var] = region.values[value]
        elif is_call(value, "call_tir") and len(value.args) == 2 and (operator := self._operator(value)):
            region.add_call(binding.var, operator, _tensors(value))
        elif self.takes_sizes and is_packed_call(value, APPEND):
            _, number, axis, length, new = value.args
            start, *shape = (extent_of(self.sizes.bounded(one)) for one in (length, *new.ty.shape.values))
            region.add_append(binding.var, Cache(number.value, axis.value, int(start)), start, new, shape)
        else:
            return False
        return True

    def _operator(self, call: ir.Call) -> Operator | None:
        callee, func = call.args[0], self.mod[call.args[0]]
        if not isinstance(func, tirx.PrimFunc):
            return None
        try:
            values = self.sizes.of_call(func, call) if self.takes_sizes else {}
        except Declined:
            return None
        key = callee, StructuralKey(list(values.values()))
        if key not in self.operators:
            self.operators[key] = None
            name = re.sub(r"[^A-Za-z0-9_]|^[\d_]+", "", callee.name_hint) or "kernel"
            if needs_schedule(func) and self.accepts(func):
                with contextlib.suppress(Declined):
                    name, func = re.sub(r"(?<=\D)\d+$", "", name), specialized(func, values)
                    self.operators[key] = Operator.of(name, func, len(_tensors(call)), self.takes_sizes)
        return self.operators[key]

    def _finish(
        self, region: Region, taken: Sequence[relax.Binding], mentions: Counter[ir.Var]
    ) -> list[relax.Binding]:
        """The bindings that replace `taken`. What is mentioned outside them is an output."""
        within, tuples = Counter(find(list(taken), ir.Var)), []
        for var in (binding.var for binding in taken if mentions[binding.var] > within[binding.var]):
            if isinstance(value := region.values[var], tuple):
                fields = [ir.Var(var.name, ty) for ty in var.ty.fields]
                tuples.append(relax.VarBinding(var, relax.BlockBuilder().normalize(ir.Tuple(fields))))
                for field, buffer in zip(fields, value, strict=True):
                    region.add_output(field, buffer)
            else:
                region.add_output(var, value)
        return self.compile(region) + tuples


def _tensors(call: ir.Call) -> list[ir.Expr]:
    return [one for one in call.args[1].fields if not ir.is_prim_expr(one)]


class _TextureFormer(KernelFormer):
    takes_sizes = True

    def __init__(self, mod: tvm.IRModule, emitter: Emitter, target: Target, options: Options) -> None:
        super().__init__(mod, emitter)
        self.target, self.options, self.limits = target, options, Limits.of(target)

    def compile(self, region: Region) -> list[relax.Binding]:
        tensors = self.limits.arguments - len(self.sizes.arguments)  # that one kernel may take
        fold_constants(region, unless=starts_decoding)
        keep_weights_packed(region)
        fold_constants(region)
        region.drop_unused()
        share_reductions(region)
        fold_scales(region)
        fuse_attention(region, tensors)
        region.drop_unused()
        merge_projections(region)
        keep_wide(region)
        fuse_normalizations(region, tensors)
        use_winograd(region, self.target, self.options)
        region.drop_unused()

        kernels, layouts = fuse(region, tensors, self.options.fuse_conversions)
        packer = Packer(region, layouts, self.options, self.limits.image_side)
        packed = launch_side_by_side([packer.pack(kernel) for kernel in kernels], self.limits.arguments)
        inputs = {packer.stored(buffer): var for buffer, var in region.inputs.items()}
        outputs = {packer.stored(buffer): var for buffer, var in region.outputs.items()}
        caches = {
            packer.stored(buffer): one.number for buffer, one in region.caches.items() if buffer in layouts
        }
        return self.emitter.emit(packed, inputs, outputs, packer.constants, self.sizes.arguments, caches)
