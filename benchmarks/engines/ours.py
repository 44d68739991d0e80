"""Snaplight, as a user calls it: default plans and no tuning."""

from __future__ import annotations

import time
from dataclasses import replace

import snaplight
from benchmarks.clock import Clock
from benchmarks.results import Footprint, Timing
from benchmarks.workloads import STACKS, TRANSFORMERS, Workload
from snaplight.runtime.inputs import ordered_inputs
from snaplight.runtime.sharing import Arena


def measure(workload: Workload, clock: Clock, accumulate: str) -> Timing:
    start = time.perf_counter()
    model = _compile(workload, clock, accumulate)
    seconds = time.perf_counter() - start
    plan = model.plan
    inputs = ordered_inputs(plan.inputs, workload.inputs)
    error = workload.error(clock.run(plan, inputs))
    converts = [kernel.converts for kernel in model.kernels]
    timing = Timing.of_launches(clock.microseconds(plan, inputs), converts, error)
    if workload.name not in TRANSFORMERS:
        return timing
    weights = sum(plan.memories[number].nbytes for number in plan.constants)
    launches = _launches_a_layer(workload.name, clock, accumulate) if workload.name in STACKS else None
    return replace(timing, footprint=Footprint(seconds, weights, Arena.of(plan).nbytes, launches))


def _compile(workload: Workload, clock: Clock, accumulate: str) -> snaplight.Model:
    return snaplight.compile(
        workload.model,
        target=f"adreno-{clock.gpu}",
        dtype="float16",
        accumulate=accumulate,
        # Inside a network a layer reads and writes textures, so it must do so here too.
        fuse_conversions=workload.layer is None,
    )


def _launches_a_layer(name: str, clock: Clock, accumulate: str) -> int:
    one, two = (_compile(Workload.named(name, layers), clock, accumulate) for layers in (1, 2))
    return len(two.plan.launches) - len(one.plan.launches)
