"""Snaplight, as a user calls it: default plans and no tuning."""

from __future__ import annotations

import time
from dataclasses import replace

import snaplight
from benchmarks.clock import Clock
from benchmarks.results import Footprint, Timing
from benchmarks.workloads import BOUNDS, STACKS, TRANSFORMERS, Workload
from examples import llama
from snaplight.runtime.inputs import ordered_inputs
from snaplight.runtime.sharing import Arena


def measure(workload: Workload, clock: Clock, accumulate: str) -> Timing:
    start = time.perf_counter()
    model = _compile(workload, clock, accumulate)
    seconds = time.perf_counter() - start
    *earlier, last = workload.runs or [workload.inputs]
    for inputs in earlier:
        model.run(inputs, clock.device.id)
    plan, sizes = model.plan, _sizes(workload)
    error = workload.error(model.run(last, clock.device.id))
    kernels = model.kernels if plan.route(sizes) is plan else model.step_kernels
    replayed = plan.at(sizes)
    microseconds = clock.microseconds(replayed, ordered_inputs(replayed.inputs, last))
    timing = Timing.of_launches(microseconds, [kernel.converts for kernel in kernels], error)
    if workload.name not in TRANSFORMERS:
        return timing
    weights, caches = (
        sum(plan.memories[number].nbytes for number in kind)
        for kind in (plan.constants, plan.caches.values())
    )
    launches = _launches_a_layer(workload, clock, accumulate) if workload.name in STACKS else None
    return replace(timing, footprint=Footprint(seconds, weights, caches + Arena.of(plan).nbytes, launches))


def _compile(workload: Workload, clock: Clock, accumulate: str) -> snaplight.Model:
    return snaplight.compile(
        workload.model,
        target=f"adreno-{clock.gpu}",
        dtype="float16",
        accumulate=accumulate,
        bounds=BOUNDS if workload.runs else None,
        caches=llama.caches(workload.model) if workload.runs else None,
        # Inside a network a layer reads and writes textures, so it must do so here too.
        fuse_conversions=workload.layer is None,
    )


def _sizes(workload: Workload) -> dict[str, int]:
    """Those of the timed run."""
    lengths = [inputs["input_ids"].size for inputs in workload.runs]
    return {"sequence": lengths[-1], "past": sum(lengths[:-1])} if lengths else {}


def _launches_a_layer(workload: Workload, clock: Clock, accumulate: str) -> int:
    cuts = (_compile(Workload.named(workload.name, layers), clock, accumulate) for layers in (1, 2))
    one, two = (len(cut.plan.route(_sizes(workload)).launches) for cut in cuts)
    return two - one
