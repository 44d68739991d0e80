"""The kernels of a model that can be tuned, each as a launch plan of its own."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import ir, tirx
from tvm.target import Target

from snaplight.analysis.accesses import overwritten_params, written_params
from snaplight.errors import LoweringError
from snaplight.graph.launches import Argument, Call, PlanBuilder, Tensor
from snaplight.records import Data
from snaplight.runtime.formulas import evaluate, is_fixed
from snaplight.runtime.inputs import random_array
from snaplight.runtime.plan import LaunchPlan, Port
from snaplight.runtime.sizing import Sizing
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
        """With the model's own constants, and sizes at their bounds.

        Outputs are inputs too, so that they can start as poison.
        """
        call = self.call
        builder = PlanBuilder(self.target, [self._pinned(settings)], call.flat, call.sizing)
        arguments = [
            builder.tensor(one.shape, one.dtype, one.constant) if isinstance(one, Tensor) else one
            for one in call.arguments
        ]
        builder.call(call.name, self.func, arguments)
        plan, written = builder.finish([], []), set(written_params(self.func))
        ports = {}
        for param, tensor in self._variables(arguments).items():
            size = plan.memories[tensor.memory].nbytes // np.dtype(tensor.dtype).itemsize
            if not is_fixed(tensor.shape):
                size = math.prod(self._shape(tensor))
            ports[param] = Port(param.name, (size,), tensor.dtype, tensor.memory)
        outputs = tuple(port for param, port in ports.items() if param in written)
        launches = tuple(launch.at(call.sizing.largest) for launch in plan.launches)
        return replace(
            plan, inputs=tuple(ports.values()), outputs=outputs, launches=launches, sizing=Sizing()
        )

    def inputs(self) -> list[np.ndarray]:
        """For `launches`, the same each time."""
        arrays, overwritten = [], set(overwritten_params(self.func))
        for seed, (param, tensor) in enumerate(self._variables(self.call.arguments).items()):
            array = random_array(Port("", self._shape(tensor), tensor.dtype, 0), seed)
            if self.call.flat and is_texture(param.scope()):
                array = Sheet.of(param, Limits.of(self.target).image_side).arrange(array)
            arrays.append(array.ravel())
            if param in overwritten:
                arrays[-1].view(np.uint8).fill(POISON)
        return arrays

    def _variables(self, arguments: Sequence[Argument]) -> dict[ir.Var, Tensor]:
        """The parameters that are tensors, but not constants."""
        pairs = zip(self.func.params, arguments, strict=True)
        return {param: one for param, one in pairs if isinstance(one, Tensor) and one.constant is None}

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(evaluate(extent, self.call.sizing.largest) for extent in tensor.shape)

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
