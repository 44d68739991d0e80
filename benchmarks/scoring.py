"""Prices a launch plan with the Adreno cost model, in this process and without an OpenCL device."""

from __future__ import annotations

import functools

import numpy as np

from benchmarks.adreno_cost import launch as model
from benchmarks.adreno_cost.roofline import GPUS, Cost
from benchmarks.adreno_cost.score import score
from snaplight.runtime.plan import Image, Launch, LaunchPlan, Scalar

# Runners leave out a launch whose grid is empty, as over an empty cache.
SKIPPED = Cost(0, "empty grid", {}, {}, dram_bytes=0, registers=0, wave_size=0, waves=0, resident_waves=0)


def score_plan(plan: LaunchPlan, gpu: int = 740) -> list[Cost]:
    """The cost of each launch. Scores are remembered, so an equal launch is scored once in a process."""
    return [_cost(gpu, _as_captured(plan, launch), _aliases(launch)) for launch in plan.launches]


@functools.cache
def _cost(gpu: int, launch: model.Launch, _aliases: tuple[int, ...]) -> Cost:
    return score(GPUS[gpu], launch).cost if all(launch.global_size) else SKIPPED


def _aliases(launch: Launch) -> tuple[int, ...]:
    """Which arguments share memory. DRAM traffic depends on it, but equality of launches ignores it."""
    return tuple(map(launch.arguments.index, launch.arguments))


def _as_captured(plan: LaunchPlan, launch: Launch) -> model.Launch:
    """The launch as the capture layer would have recorded it."""
    kernel = plan.kernels[launch.kernel]
    arguments = tuple(_argument(plan, argument) for argument in launch.arguments)
    return model.Launch(
        model.Program(kernel.source), kernel.name, launch.global_size, launch.local_size, arguments=arguments
    )


def _argument(plan: LaunchPlan, argument: int | Scalar) -> model.Argument:
    if isinstance(argument, Scalar):
        value = np.array(argument.value, argument.dtype).tobytes()
        return model.Argument(len(value), value)
    memory = plan.memories[argument]
    if isinstance(memory, Image):
        texel_bytes = 4 * np.dtype(memory.dtype).itemsize
        described = model.Memory(memory.nbytes, texel_bytes, memory.width, memory.height, handle=argument)
    else:
        described = model.Memory(memory.nbytes, handle=argument)
    return model.Argument(model.HANDLE_BYTES, memory=described)
