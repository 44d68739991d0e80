"""Runs an ONNX model in tinygrad, in a process of its own because tinygrad reads its settings on import.

    python -m benchmarks.engines.tinygrad_worker FOLDER DEVICE [--layer] [--timed PASSES]

Reads model.onnx and input.npy from FOLDER. Writes outputs.npz, and the time of each launch of the last pass.
"""

from __future__ import annotations

import argparse
import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tinygrad import Tensor, TinyJit
from tinygrad.engine import realize
from tinygrad.nn.onnx import OnnxRunner
from tinygrad.runtime.autogen import opencl
from tinygrad.runtime.ops_cl import CLDevice, CLProgram

from snaplight.runtime.devices import find_device

POOLS = ("GlobalAveragePool", "MaxPool")
WARM_UP_PASSES = 2  # the JIT records the second, and drops the launches that depend on weights alone


class Untuned:
    """Stands in for tinygrad's cache of tuned work-groups: tuning on a CPU is slow and means nothing."""

    def get(self, _kernel: bytes) -> tuple[int, int, int]:
        return 1, 1, 1


def _after_storing(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Left alone, tinygrad fuses a conv into the pool after it, which leaves that conv few work-items."""

    def unfused(x: Tensor, **attributes: Any) -> Tensor:
        stored = x.permute(0, 2, 3, 1).half().contiguous()
        return pool(stored.float().permute(0, 3, 1, 2), **attributes)

    return unfused


def run(folder: Path, is_layer: bool, passes: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The outputs, and the median microseconds of each launch."""
    runner = OnnxRunner(folder / "model.onnx")
    pools = {name: _after_storing(runner.onnx_ops[name]) for name in POOLS}
    runner.onnx_ops = runner.onnx_ops | pools
    data = np.load(folder / "input.npy")

    def forward(x: Tensor) -> list[Tensor]:
        outputs = list(runner({"x": x}).values())
        if is_layer:  # store it as the next conv would read it
            outputs = [y.permute(0, 2, 3, 1).half() for y in outputs]
        return [y.contiguous().realize() for y in outputs]

    seconds: list[list[float]] = []
    launch = CLProgram.__call__

    def timed_launch(*arguments: Any, **options: Any) -> float:
        seconds[-1].append(launch(*arguments, **options | {"wait": True}))
        return seconds[-1][-1]

    compiled = TinyJit(forward, prune=True)
    with mock.patch.object(CLProgram, "__call__", timed_launch):
        for _ in range(WARM_UP_PASSES + passes):
            seconds.append([])
            outputs = compiled(Tensor(data).realize())
    arrays = [y.numpy().transpose(0, 3, 1, 2) if is_layer else y.numpy() for y in outputs]
    return arrays, np.median(seconds[WARM_UP_PASSES:], axis=0) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("device")
    parser.add_argument("--layer", action="store_true")
    parser.add_argument(
        "--timed", type=int, metavar="PASSES", help="tune work-groups, and time this many passes"
    )
    options = parser.parse_args()
    CLDevice.device_ids = [ctypes.cast(find_device(options.device).handle.int_ptr, opencl.cl_device_id)]
    if not options.timed:
        realize.local_size_cache = Untuned()
    outputs, microseconds = run(options.folder, options.layer, options.timed or 1)
    np.savez(options.folder / "outputs.npz", *outputs)
    np.save(options.folder / "microseconds.npy", microseconds)


if __name__ == "__main__":
    main()
