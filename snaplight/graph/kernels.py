"""The Relax pass that turns runs of legalised operators into fused, packed, texture-scoped kernels."""

from __future__ import annotations

import abc
import re
from collections import Counter
from collections.abc import Sequence

import tvm
from tvm import ir, relax, tirx
from tvm.target import Target

from snaplight.analysis.expressions import find, is_call, rewrite
from snaplight.analysis.stages import Declined
from snaplight.graph.emitting import Emitter, TextureEmitter
from snaplight.graph.folding import fold_constants, fold_scales, share_reductions
from snaplight.graph.fusion import fuse
from snaplight.graph.options import Options
from snaplight.graph.packing import Packer
from snaplight.graph.precision import widen_sums_of_squares
from snaplight.graph.region import Operator, Region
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

    def __init__(self, mod: tvm.IRModule, emitter: Emitter) -> None:
        self.mod, self.emitter = mod, emitter
        self.operators: dict[ir.GlobalVar, Operator | None] = {}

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
        mentions = Counter(find(func, ir.Var))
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
            region.add_call(binding.var, operator, list(value.args[1].fields))
        else:
            return False
        return True

    def _operator(self, call: ir.Call) -> Operator | None:
        callee, arguments = call.args
        if callee not in self.operators:
            func, name = self.mod[callee], re.sub(r"[^A-Za-z0-9_]|^[\d_]+", "", callee.name_hint) or "kernel"
            try:
                plain = isinstance(func, tirx.PrimFunc) and needs_schedule(func) and self.accepts(func)
                name = re.sub(r"(?<=\D)\d+$", "", name)
                self.operators[callee] = Operator.of(name, func, len(arguments.fields)) if plain else None
            except Declined:
                self.operators[callee] = None
        return self.operators[callee]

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


class _TextureFormer(KernelFormer):
    def __init__(self, mod: tvm.IRModule, emitter: Emitter, target: Target, options: Options) -> None:
        super().__init__(mod, emitter)
        self.target, self.options, self.limits = target, options, Limits.of(target)

    def compile(self, region: Region) -> list[relax.Binding]:
        fold_constants(region)
        region.drop_unused()
        share_reductions(region)
        fold_scales(region)
        widen_sums_of_squares(region)
        use_winograd(region, self.target, self.options)
        region.drop_unused()

        kernels, layouts = fuse(region, self.limits.arguments, self.options.fuse_conversions)
        packer = Packer(region, layouts, self.options)
        packed = [packer.pack(kernel) for kernel in kernels]
        inputs = {packer.stored(buffer): var for buffer, var in region.inputs.items()}
        outputs = {packer.stored(buffer): var for buffer, var in region.outputs.items()}
        return self.emitter.emit(packed, inputs, outputs, packer.constants)
