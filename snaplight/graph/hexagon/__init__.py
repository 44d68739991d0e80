"""Turns a graph's integer operators into kernels for the HVX rules, and leaves the rest to TVM's fusion."""

from __future__ import annotations

import tvm
from tvm import relax, tirx
from tvm.ir.transform import Sequential
from tvm.target import Target

from snaplight.analysis.expressions import dtype_of
from snaplight.analysis.identities import with_infinite_identities
from snaplight.analysis.passes import on_functions
from snaplight.analysis.windows import BYTES
from snaplight.graph.emitting import Emitter
from snaplight.graph.folding import fold_constants
from snaplight.graph.hexagon.blocking import Blocker
from snaplight.graph.hexagon.chains import chains_of
from snaplight.graph.hexagon.constants import with_constants_folded
from snaplight.graph.kernels import KernelFormer
from snaplight.graph.region import Region

OPAQUE = 8  # TVM's `OpPatternKind` for a function that its fusion must leave alone


def to_kernels(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """From legalised operators to calls of unscheduled kernels."""
    transform = relax.transform
    with target:
        mod = with_constants_folded(on_functions(with_infinite_identities)(mod))
        former = _IntegerFormer(mod, Emitter(mod))
        mod = former.rewritten()
        for name in former.emitter.functions:
            mod[name] = mod[name].with_attr("op_pattern", OPAQUE)
        fusion = [transform.AnnotateTIROpPattern(), transform.FuseOps(), transform.FuseTIR()]
        return Sequential([transform.DeadCodeElimination(), *fusion, transform.DeadCodeElimination()])(mod)


class _IntegerFormer(KernelFormer):
    def accepts(self, func: tirx.PrimFunc) -> bool:
        return all(dtype_of(param) in ("int16", "int32", *BYTES) for param in func.params)

    def compile(self, region: Region) -> list[relax.Binding]:
        fold_constants(region)
        region.drop_unused()
        blocker = Blocker(region)
        kernels = blocker.pack(chains_of(region))
        read = {source for kernel in kernels for source in kernel.sources}
        constants = {buffer: array for buffer, array in region.constants.items() if buffer in read}
        return self.emitter.emit(kernels, region.inputs, region.outputs, constants)
