"""The Relax pipeline for Adreno."""

from __future__ import annotations

import tvm
from tvm import relax
from tvm.ir.transform import Pass, Sequential, module_pass
from tvm.relax.backend import gpu_generic
from tvm.s_tir import dlight
from tvm.target import Target

from snaplight import targets
from snaplight.graph.kernels import form_kernels
from snaplight.graph.legalizing import LEGALIZATIONS
from snaplight.graph.options import Options
from snaplight.schedule_rules import adreno_rules


def relax_pipeline(target: str | Target, dtype: str | None = None, accumulate: str = "float32") -> Pass:
    """The `relax_pipeline` for `tvm.compile`. `dtype` and `accumulate` are as for `snaplight.compile`."""
    target, options = targets.target(target), Options(dtype, accumulate)
    schedule = dlight.ApplyDefaultSchedule(*adreno_rules(accumulate))

    def run(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
        with target:
            lowering = gpu_generic.dataflow_lower_passes(target) + gpu_generic.finalize_passes(target)
            # This one turns copies into views, and a view of an image would have to keep its extents.
            lowering = [one for one in lowering if one.info.name != "RewriteDataflowReshape"]
            return Sequential([schedule, *lowering])(to_kernels(mod, target, options))

    return module_pass(run, opt_level=0, name="snaplight.relax_pipeline")


def to_kernels(mod: tvm.IRModule, target: Target, options: Options) -> tvm.IRModule:
    """From Relax operators to calls of unscheduled kernels."""
    transform = relax.transform
    before = [
        transform.InlinePrivateFunctions(),
        transform.DecomposeOpsForInference(),
        *gpu_generic.library_dispatch_passes(target),
        transform.CanonicalizeBindings(),
        transform.LegalizeOps(LEGALIZATIONS),
        transform.DeadCodeElimination(),
    ]
    with target:
        return transform.DeadCodeElimination()(form_kernels(Sequential(before)(mod), target, options))
