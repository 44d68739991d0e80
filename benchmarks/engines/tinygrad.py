"""tinygrad from PyPI, as its Adreno users run it: on fp16 images, without local memory. Its sums are fp32."""

from __future__ import annotations

import functools
import itertools
import math
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx

from benchmarks import ROOT
from benchmarks.adreno_cost import capture
from benchmarks.adreno_cost.launch import Launch, Triple
from benchmarks.adreno_cost.roofline import GPUS
from benchmarks.adreno_cost.score import score
from benchmarks.clock import REPEAT, Clock
from benchmarks.layers import Layer
from benchmarks.results import Timing
from benchmarks.workloads import Workload
from snaplight.runtime.adb.client import is_adb

SETTINGS = {
    "DEV": "CL",
    "IMAGE": "1",
    "FLOAT16": "1",
    "NOLOCALS": "1",
    "OPENPILOT_HACKS": "1",
    "CACHELEVEL": "0",
}
TUNED_SIDES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)  # tinygrad's tuner also tries each whole axis
TUNED_ITEMS = range(16, 1025)
SHAPES_OF_A_SIZE = 2


def measure(workload: Workload, clock: Clock) -> Timing | None:
    if is_adb(clock.device.id):  # tinygrad makes its own OpenCL calls, on this machine
        return None
    if not (workload.is_convolutional or workload.matmul):
        return None
    with tempfile.TemporaryDirectory(prefix="snaplight-tinygrad-") as name:
        folder = Path(name)
        _run_worker(workload, clock, folder)
        with np.load(folder / "outputs.npz") as outputs:
            error = workload.error(list(outputs.values()))
        microseconds = np.load(folder / "microseconds.npy").tolist()
        if clock.modelled:
            last_pass = capture.read_trace(folder / "launches.trace")[-len(microseconds) :]
            microseconds = [_best_price(launch, clock.gpu) for launch in last_pass]
    # The first launch packs the input into an image.
    return Timing.of_launches(microseconds, [i == 0 for i in range(len(microseconds))], error)


def _run_worker(workload: Workload, clock: Clock, folder: Path) -> None:
    onnx.save(workload.model, folder / "model.onnx")
    np.save(folder / "input.npy", workload.input)
    command = [sys.executable, "-m", "benchmarks.engines.tinygrad_worker", str(folder), clock.device.id]
    command += ["--layer"] if isinstance(workload.layer, Layer) else []
    environment = os.environ | SETTINGS | _loader()
    if clock.modelled:
        environment |= capture.start_trace(folder / "launches.trace")
    else:
        command += ["--timed", str(REPEAT)]
    subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=True)


def _loader() -> dict[str, str]:
    """Points tinygrad at the OpenCL loader in pyopencl's wheel, so that both see the same devices."""
    loaders = [file for file in metadata.files("pyopencl") or () if file.name.startswith("libOpenCL")]
    return {"OPENCL_PATH": str(loaders[0].locate())} if loaders else {}


@functools.cache
def _best_price(launch: Launch, gpu: int) -> float:
    """tinygrad times work-groups on the device and keeps the best, so here the model picks one."""
    candidates = (replace(launch, local_size=group) for group in work_groups(launch.global_size))
    return min(score(GPUS[gpu], candidate).cost.microseconds for candidate in candidates)


def work_groups(grid: Triple) -> list[Triple]:
    """Of the work-groups that tinygrad tries, the shapes of each size that overhang the grid least."""
    xs, ys, zs = (sorted({extent, *(side for side in TUNED_SIDES if side <= extent)}) for extent in grid)
    by_size: defaultdict[int, list[Triple]] = defaultdict(list)
    for group in itertools.product(xs, ys, zs):
        if math.prod(group) in TUNED_ITEMS:
            by_size[math.prod(group)].append(group)

    def count(group: Triple) -> int:
        return math.prod(math.ceil(extent / side) for extent, side in zip(grid, group, strict=True))

    best = [group for groups in by_size.values() for group in sorted(groups, key=count)[:SHAPES_OF_A_SIZE]]
    return best or [(1, 1, 1)]
