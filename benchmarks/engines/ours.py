"""Snaplight, as a user calls it: default plans and no tuning."""

from __future__ import annotations

import snaplight
from benchmarks.clock import Clock
from benchmarks.results import Timing
from benchmarks.workloads import Workload


def measure(workload: Workload, clock: Clock, accumulate: str) -> Timing:
    model = snaplight.compile(
        workload.model,
        target=f"adreno-{clock.gpu}",
        dtype="float16",
        accumulate=accumulate,
        # Inside a network a layer reads and writes textures, so it must do so here too.
        fuse_conversions=workload.layer is None,
    )
    inputs = [workload.input]
    error = workload.error(clock.run(model.plan, inputs))
    converts = [kernel.converts for kernel in model.kernels]
    return Timing.of_launches(clock.microseconds(model.plan, inputs), converts, error)
