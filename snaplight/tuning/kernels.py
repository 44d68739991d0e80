"""The kernels of a model that can be tuned, each as a launch plan of its own."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx
from tvm.target import Target

from snaplight.analysis.accesses import overwritten_params, written_params
from snaplight.analysis.expressions import dtype_of, shape_of
from snaplight.errors import LoweringError
from snaplight.graph.launches import Call, PlanBuilder
from snaplight.records import Data
from snaplight.runtime.inputs import random_array
from snaplight.runtime.plan import LaunchPlan, Port
from snaplight.schedule_rules.base import Choice, Plan, Rule
from snaplight.targets import Limits
from snaplight.texture.flat import Sheet
from snaplight.texture.scopes import is_texture

POISON = 0xFF  # in each byte of an output before a run: NaN in any float


@dataclass(frozen=True, eq=False)
class Kernel:
    """One function stands for all the calls that have its key."""

    key: str
    problem: Data
    call: Call
    calls: int
    rule: Rule
    target: Target
    space: tuple[Data, ...]  # the settings of each plan: the default, then the best predicted

    @property
    def func(self) -> tirx.PrimFunc:
        return self.call.func

    def plan(self, settings: Data) -> Plan | None:
        return self.rule.restore(self.rule.match(self.func), self.target, settings)

    def launches(self, settings: Data) -> LaunchPlan:
        """With the model's own constants. Outputs are inputs too, so that they can start as poison."""
        builder = PlanBuilder(self.target, [self._pinned(settings)], self.call.flat)
        tensors = [
            builder.tensor(shape_of(param), dtype_of(param), constant)
            for param, constant in zip(self.func.params, self.call.constants, strict=True)
        ]
        builder.call(self.call.name, self.func, tensors)
        plan, written = builder.finish([], []), set(written_params(self.func))
        ports = {}
        for param, tensor, constant in zip(self.func.params, tensors, self.call.constants, strict=True):
            size = plan.memories[tensor.memory].nbytes // np.dtype(tensor.dtype).itemsize
            if constant is None:
                ports[param] = Port(param.name, (size,), tensor.dtype, tensor.memory)
        outputs = tuple(port for param, port in ports.items() if param in written)
        return replace(plan, inputs=tuple(ports.values()), outputs=outputs)

    def inputs(self) -> list[np.ndarray]:
        """For `launches`, the same each time."""
        arrays, overwritten = [], set(overwritten_params(self.func))
        for seed, (param, constant) in enumerate(zip(self.func.params, self.call.constants, strict=True)):
            if constant is None:
                array = random_array(Port("", shape_of(param), dtype_of(param), 0), seed)
                if self.call.flat and is_texture(param.scope()):
                    array = Sheet.of(param, Limits.of(self.target).image_side).arrange(array)
                arrays.append(array.ravel())
                if param in overwritten:
                    arrays[-1].view(np.uint8).fill(POISON)
        return arrays

    def _pinned(self, settings: Data) -> Rule:
        if (plan := self.plan(settings)) is None:
            raise LoweringError("it is not a valid plan")
        rule = copy.copy(self.rule)
        rule.choose = lambda *_: Choice(plan)  # type: ignore[method-assign]
        return rule


def kernels_of(calls: Sequence[Call], rules: Sequence[Rule], target: Target) -> list[Kernel]:
    """Those with more than one plan, in the model's order."""
    tunable = {rule.name: rule for rule in rules if rule.knobs}
    kernels: dict[str, Kernel] = {}
    for call in calls:
        # The packets of a stand-in say nothing of the code that the chip gets.
        if (rule := tunable.get(call.rule)) and not call.has_stand_in:
            matched = rule.match(call.func)
            if known := kernels.get(key := rule.key(call.func, matched)):
                kernels[key] = replace(known, calls=known.calls + 1)
            else:
                space = tuple(map(rule.settings, rule.plan(matched, target)))
                kernels[key] = Kernel(key, rule.problem(call.func, matched), call, 1, rule, target, space)
    return [kernel for kernel in kernels.values() if len(kernel.space) > 1]
