"""The Relax pipeline."""

from __future__ import annotations

from collections.abc import Sequence

import tvm
from tvm import relax
from tvm.ir.transform import Pass, Sequential, module_pass
from tvm.relax.backend import gpu_generic
from tvm.s_tir import dlight
from tvm.target import Target

from snaplight import targets
from snaplight.graph import hexagon
from snaplight.graph.half_factors import halve_factors
from snaplight.graph.hexagon.sums import widen_sums
from snaplight.graph.kernels import form_kernels
from snaplight.graph.legalizing import LEGALIZATIONS
from snaplight.graph.options import Options
from snaplight.graph.scans import sum_in_blocks
from snaplight.graph.vm_storage import repair_storage
from snaplight.records import AnyRecords
from snaplight.schedule_rules import adreno_rules, hexagon_rules
from snaplight.schedule_rules.base import Rule


def relax_pipeline(
    target: str | Target, dtype: str | None = None, accumulate: str = "float32", records: AnyRecords = None
) -> Pass:
    """The `relax_pipeline` for `tvm.compile`. The options are as for `snaplight.compile`."""
    return pipeline_for(targets.target(target), Options.of(dtype, accumulate, records=records))


def rules_for(target: Target, options: Options) -> Sequence[Rule]:
    if targets.is_hexagon(target):
        return hexagon_rules(options.records)
    return adreno_rules(options.accumulate, options.records)


def pipeline_for(target: Target, options: Options) -> Pass:
    schedule = dlight.ApplyDefaultSchedule(*rules_for(target, options))

    def run(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
        with target:
            lowering = gpu_generic.dataflow_lower_passes(target) + gpu_generic.finalize_passes(target)
            # This one turns copies into views, and a view of an image would have to keep its extents.
            lowering = [one for one in lowering if one.info.name != "RewriteDataflowReshape"]
            return repair_storage(Sequential([schedule, *lowering])(to_kernels(mod, target, options)), target)

    return module_pass(run, opt_level=0, name="snaplight.relax_pipeline")


def to_kernels(mod: tvm.IRModule, target: Target, options: Options) -> tvm.IRModule:
    """From Relax operators to calls of unscheduled kernels."""
    transform, options = relax.transform, options.for_module(mod)
    before = [
        transform.InlinePrivateFunctions(),
        transform.DecomposeOpsForInference(),
        widen_sums if targets.is_hexagon(target) else sum_in_blocks,
        *gpu_generic.library_dispatch_passes(target),
        transform.CanonicalizeBindings(),
        *([halve_factors] if targets.is_hexagon(target) and options.dtype == "float16" else []),
        transform.LegalizeOps(LEGALIZATIONS),
        transform.DeadCodeElimination(),
    ]
    if targets.is_hexagon(target):
        with target:
            return hexagon.to_kernels(Sequential(before)(mod), target)
    with target:
        return transform.DeadCodeElimination()(form_kernels(Sequential(before)(mod), target, options))
