"""The Relax pipeline."""

from __future__ import annotations

from collections.abc import Sequence

import tvm
from tvm import ir, relax, tirx
from tvm.ir.transform import Pass, Sequential, module_pass
from tvm.relax.backend import gpu_generic
from tvm.s_tir import dlight
from tvm.target import Target

from snaplight import targets
from snaplight.analysis.expressions import is_call, rewrite
from snaplight.graph import hexagon
from snaplight.graph.half_factors import halve_factors
from snaplight.graph.kernels import form_kernels
from snaplight.graph.legalizing import LEGALIZATIONS
from snaplight.graph.options import Options
from snaplight.records import AnyRecords
from snaplight.schedule_rules import adreno_rules, hexagon_rules
from snaplight.schedule_rules.base import Rule
from snaplight.texture.scopes import is_texture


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
            return _on_physical_devices(Sequential([schedule, *lowering])(to_kernels(mod, target, options)))

    return module_pass(run, opt_level=0, name="snaplight.relax_pipeline")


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

    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = rewrite(func, ir.Call, move)
    return mod


def to_kernels(mod: tvm.IRModule, target: Target, options: Options) -> tvm.IRModule:
    """From Relax operators to calls of unscheduled kernels."""
    transform, options = relax.transform, options.for_module(mod)
    before = [
        transform.InlinePrivateFunctions(),
        transform.DecomposeOpsForInference(),
        *gpu_generic.library_dispatch_passes(target),
        transform.CanonicalizeBindings(),
        *([halve_factors] if targets.is_hexagon(target) and options.dtype == "float16" else []),
        transform.LegalizeOps(LEGALIZATIONS),
        transform.DeadCodeElimination(),
    ]
    if targets.is_hexagon(target):
        with target:
            return hexagon.to_kernels(Sequential(before)(mod), target, options)
    with target:
        return transform.DeadCodeElimination()(form_kernels(Sequential(before)(mod), target, options))
