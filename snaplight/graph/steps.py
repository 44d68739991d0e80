"""Joins a model's plan with the one for a single new position, so that the two share their memory."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np

from snaplight.errors import LoweringError
from snaplight.runtime.plan import LaunchPlan, Memory, Port


def with_step(plan: LaunchPlan, step: LaunchPlan) -> LaunchPlan:
    """The step uses the caches of `plan`, and those of its kernels and constants that equal its own."""
    kernels = {kernel: number for number, kernel in enumerate(dict.fromkeys(plan.kernels + step.kernels))}
    memories, constants = list(plan.memories), dict(plan.constants)
    stored = {_identity(plan.memories[number], array): number for number, array in constants.items()}
    moved = {number: plan.caches[name] for name, number in step.caches.items()}
    for name, number in step.caches.items():
        if step.memories[number] != memories[moved[number]]:
            raise LoweringError(f"cache {name!r} is stored in one way for one position, and another for more")
    for number, memory in enumerate(step.memories):
        if number in step.constants:
            moved[number] = stored.setdefault(_identity(memory, step.constants[number]), len(memories))
            constants.setdefault(moved[number], step.constants[number])
        if moved.setdefault(number, len(memories)) == len(memories):
            memories.append(memory)

    def ports(side: tuple[Port, ...]) -> tuple[Port, ...]:
        return tuple(replace(port, memory=moved[port.memory]) for port in side)

    launches = tuple(
        replace(
            launch,
            kernel=kernels[step.kernels[launch.kernel]],
            arguments=tuple(moved[one] if isinstance(one, int) else one for one in launch.arguments),
        )
        for launch in step.launches
    )
    shared = replace(plan, kernels=tuple(kernels), memories=tuple(memories), constants=constants)
    inputs, outputs = ports(step.inputs), ports(step.outputs)
    return replace(
        shared, step=replace(shared, inputs=inputs, outputs=outputs, launches=launches, sizing=step.sizing)
    )


def _identity(memory: Memory, array: np.ndarray) -> tuple[Memory, bytes]:
    return memory, hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
