"""The Relax pass that turns runs of legalised operators into fused, packed, texture-scoped kernels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

import tvm
from tvm import ir, relax, tirx
from tvm.target import Target

from snaplight.analysis.expressions import find, is_call, rewrite
from snaplight.analysis.stages import Declined
from snaplight.graph.emitting import Emitter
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
    """Bindings of any other kind stay as they are, and see their tensors in the model's own layout."""
    former = _KernelFormer(mod, target, options)
    functions = {
        name: former.rewrite(func) if isinstance(func, relax.Function) else func
        for name, func in mod.functions_items()
    }
    infos = {**mod.global_infos, "vdevice": former.emitter.devices}
    return tvm.IRModule(functions | former.emitter.functions, mod.attrs, infos)


class _KernelFormer:
    def __init__(self, mod: tvm.IRModule, target: Target, options: Options) -> None:
        self.mod, self.target, self.options, self.limits = mod, target, options, Limits.of(target)
        self.emitter = Emitter(mod, target, options)
        self.operators: dict[ir.GlobalVar, Operator | None] = {}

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
                plain = isinstance(func, tirx.PrimFunc) and needs_schedule(func)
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
        return self._compile(region) + tuples

    def _compile(self, region: Region) -> list[relax.Binding]:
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
