"""Times a compile in a fresh process: from the loaded ONNX model to generated code, without imports."""

from __future__ import annotations

import functools
import subprocess
import sys
import time
from collections.abc import Callable

import onnx

from benchmarks import ROOT, models

COMPILERS = ("snaplight", "tvm")


def compile_seconds(compiler: str, network: str, gpu: int) -> float:
    command = [sys.executable, "-m", "benchmarks.compile_time", compiler, network, str(gpu)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


def _import_compiler(compiler: str, gpu: int) -> Callable[[onnx.ModelProto], object]:
    if compiler == "tvm":
        from benchmarks.engines.stock_build import build

        return build
    import snaplight

    return functools.partial(snaplight.compile, target=f"adreno-{gpu}", dtype="float16")


def _time_here(compiler: str, network: str, gpu: str) -> float:
    # TVM imports these in the middle of a compile.
    import tvm.relax.frontend.onnx
    import tvm.s_tir.dlight  # noqa: F401

    compile_model, model = _import_compiler(compiler, int(gpu)), models.load(network)
    start = time.perf_counter()
    compile_model(model)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_time_here(*sys.argv[1:]))
