"""From a scheduled function to Hexagon object code."""

from __future__ import annotations

import tempfile
from pathlib import Path

import tvm
from tvm import tirx
from tvm.s_tir.pipeline import finalize_host_passes
from tvm.target import Target

from snaplight import targets
from snaplight.analysis.expressions import dtype_of, shape_of
from snaplight.hexagon.pipeline import lowering_passes
from snaplight.runtime.hexagon.opcodes import NEWEST_EMULATED, unemulated
from snaplight.runtime.plan import HexagonKernel


def build_kernel(name: str, func: tirx.PrimFunc, target: Target) -> HexagonKernel:
    """The chip's assembly, and code that the emulator reads correctly if there can be any."""
    mod = tvm.IRModule({name: func.with_attr({"global_symbol": name, "target": target})})
    mod = finalize_host_passes()(lowering_passes()(mod))
    built = _generate(mod, target)
    assembly, stand_in = built.inspect_source("s"), ""
    if found := unemulated(assembly):
        # LLVM ends the process on an intrinsic that the older chip lacks.
        if unemulated(" ".join(_intrinsics(built))):
            stand_in = f"not run: qemu lacks {found.what}, and the kernel names its instructions"
            built = None
        else:
            stand_in = f"{found.build} build: qemu lacks {found.what}"
            built = _generate(mod, targets.target(NEWEST_EMULATED))
    params = tuple((shape_of(param), dtype_of(param)) for param in func.params)
    code = b"" if built is None else object_code(built)
    return HexagonKernel(name, assembly, code=code, params=params, stand_in=stand_in)


def object_code(built: tvm.runtime.Module) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        built.write_to_file(str(path := Path(folder, "kernel.o")), "o")
        return path.read_bytes()


def _generate(mod: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    return tvm.get_global_func("target.build.llvm")(mod, target.host)


def _intrinsics(built: tvm.runtime.Module) -> list[str]:
    return [line for line in built.inspect_source("ll").splitlines() if line.startswith("declare")]
