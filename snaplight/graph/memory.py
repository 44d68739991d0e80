"""Lets tensors that are never alive together share memory."""

from __future__ import annotations

from dataclasses import replace

from snaplight.runtime.plan import Buffer, LaunchPlan, Memory


def share_memory(plan: LaunchPlan) -> LaunchPlan:
    """An image is reused only at the same extents: a larger one would put old values where its border was."""
    pinned = [*plan.constants, *(port.memory for port in plan.inputs + plan.outputs)]
    moved = {old: new for new, old in enumerate(dict.fromkeys(pinned))}
    memories = [plan.memories[old] for old in moved]
    uses = [
        [one for one in launch.arguments if isinstance(one, int) and one not in moved]
        for launch in plan.launches
    ]
    last_use = {old: step for step, used in enumerate(uses) for old in used}
    free: list[int] = []
    for step, used in enumerate(uses):
        for old in used:
            if old not in moved:
                moved[old] = _take(plan.memories[old], memories, free)
        free += {moved[old] for old in used if last_use[old] == step}
    return replace(
        plan,
        memories=tuple(memories),
        constants={moved[old]: array for old, array in plan.constants.items()},
        inputs=tuple(replace(port, memory=moved[port.memory]) for port in plan.inputs),
        outputs=tuple(replace(port, memory=moved[port.memory]) for port in plan.outputs),
        launches=tuple(
            replace(
                launch,
                arguments=tuple(moved[one] if isinstance(one, int) else one for one in launch.arguments),
            )
            for launch in plan.launches
        ),
    )


def _take(wanted: Memory, memories: list[Memory], free: list[int]) -> int:
    fitting = [
        n
        for n in free
        if memories[n] == wanted or (isinstance(wanted, Buffer) and isinstance(memories[n], Buffer))
    ]
    if not fitting:
        memories.append(wanted)
        return len(memories) - 1
    chosen = min(fitting, key=lambda n: abs(memories[n].nbytes - wanted.nbytes))
    free.remove(chosen)
    memories[chosen] = max(memories[chosen], wanted, key=lambda memory: memory.nbytes)
    return chosen
