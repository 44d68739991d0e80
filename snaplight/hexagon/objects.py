"""From a scheduled function to Hexagon object code."""

from __future__ import annotations

import tempfile
from pathlib import Path

import tvm
from tvm import tirx
from tvm.s_tir.pipeline import finalize_host_passes
from tvm.target import Target
from tvm.target.codegen import llvm_get_intrinsic_name

from snaplight import targets
from snaplight.analysis.expressions import dtype_of, find, shape_of
from snaplight.hexagon.pipeline import lowering_passes
from snaplight.runtime.hexagon.opcodes import NEWEST_EMULATED, unemulated
from snaplight.runtime.plan import HexagonKernel


def build_kernel(name: str, func: tirx.PrimFunc, target: Target) -> HexagonKernel:
    """The chip's assembly, and code that the emulator reads correctly if there can be any."""
    built = _generate(name, func, target)
    assembly, stand_in = built.inspect_source("s"), ""
    if found := unemulated(assembly):
        # LLVM ends the process on an intrinsic that the older chip lacks.
        if unemulated(" ".join(_intrinsics(func))):
            stand_in = f"not run: qemu lacks {found.what}, and the kernel names its instructions"
            built = None
        else:
            stand_in = f"{found.build} build: qemu lacks {found.what}"
            built = _generate(name, func, _emulated(target))
    params = tuple((shape_of(param), dtype_of(param)) for param in func.params)
    code = b"" if built is None else object_code(built)
    return HexagonKernel(name, assembly, code=code, params=params, stand_in=stand_in)


def object_code(built: tvm.runtime.Module) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        built.write_to_file(str(path := Path(folder, "kernel.o")), "o")
        return path.read_bytes()


def _generate(name: str, func: tirx.PrimFunc, target: Target) -> tvm.runtime.Module:
    mod = tvm.IRModule({name: func.with_attr({"global_symbol": name, "target": target})})
    lowered = lowering_passes(qfloat=targets.hexagon_of(target).has_float_vectors)(mod)
    return tvm.get_global_func("target.build.llvm")(finalize_host_passes()(lowered), target.host)


def _emulated(target: Target) -> Target:
    chip = targets.hexagon_of(target)
    return targets.target(NEWEST_EMULATED, vtcm_capacity=chip.vtcm_bytes, num_cores=chip.threads)


def _intrinsics(func: tirx.PrimFunc) -> list[str]:
    calls = (call for call in find(func.body, tvm.ir.Call) if "call_llvm" in getattr(call.op, "name", ""))
    return [llvm_get_intrinsic_name(call.args[0].value) for call in calls]
