"""Builds a launch plan from calls of kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from tvm import ir, tirx
from tvm.target import Target

from snaplight.analysis.accesses import written_params
from snaplight.analysis.expressions import shape_of
from snaplight.errors import ModelError
from snaplight.graph.emitting import CONVERTS, STORAGE_REASON
from snaplight.graph.lowered import LoweredFunction, buffer_for, lower
from snaplight.graph.reports import KernelReport
from snaplight.graph.sources import with_values
from snaplight.runtime import plan
from snaplight.runtime.formulas import Extent, combine, evaluate, is_fixed
from snaplight.runtime.sizing import Sizing
from snaplight.schedule_rules.base import Decision, Rule, decide
from snaplight.targets import Limits
from snaplight.texture.flat import Sheet
from snaplight.texture.names import identifier
from snaplight.texture.scopes import image_extents, is_texture


@dataclass(frozen=True)
class Tensor:
    shape: tuple[Extent, ...]
    dtype: str
    memory: int
    constant: np.ndarray | None = field(default=None, compare=False)


Argument: TypeAlias = Tensor | Extent | float


@dataclass(frozen=True, eq=False)
class Call:
    """What it takes to build one call again, with another plan."""

    name: str
    func: tirx.PrimFunc  # not yet scheduled
    rule: str
    arguments: tuple[Argument, ...]
    sizing: Sizing
    flat: bool
    has_stand_in: bool  # the emulator runs other code than the chip would


@dataclass(frozen=True)
class _Callee:
    decision: Decision
    lowered: LoweredFunction
    first_kernel: int


class PlanBuilder:
    """Each function is scheduled and lowered once, however often it is called."""

    def __init__(self, target: Target, rules: Sequence[Rule], flat: bool, sizing: Sizing) -> None:
        self._target, self._rules, self._flat, self._sizing = target, rules, flat, sizing
        self._callees: dict[tuple[str, tuple[Argument, ...]], _Callee] = {}
        self._memories: list[plan.Memory] = []
        self._claimed: set[int] = set()  # memories whose kind a kernel has fixed
        self._constants: dict[int, np.ndarray] = {}
        self._kernels: list[plan.Kernel] = []
        self._launches: list[plan.Launch] = []
        self._requirements: dict[Extent, None] = {}
        self.reports: list[KernelReport] = []
        self.calls: list[Call] = []

    def require(self, condition: Extent) -> None:
        """Has each run check a comparison of its sizes."""
        least, most = self._sizing.span(condition)
        if not most:
            need = f", which needs {condition}" if condition else ""
            raise ModelError(f"no sizes of its inputs suit the model{need}")
        if not least:
            self._requirements[condition] = None

    def tensor(self, shape: Sequence[Extent], dtype: str, constant: np.ndarray | None = None) -> Tensor:
        tensor = Tensor(tuple(shape), dtype, len(self._memories), constant)
        self._memories.append(buffer_for("a tensor", shape, dtype, self._sizing))
        for extent in shape:
            self.require(combine("<=", 0, extent))
        if constant is not None:
            self._constants[tensor.memory] = constant
        return tensor

    def call(self, name: str, func: tirx.PrimFunc, arguments: Sequence[Argument]) -> None:
        callee = self._callee(name, func, arguments)
        memories = [argument.memory for argument in arguments if isinstance(argument, Tensor)]
        buffers = filter(tirx.is_buffer_var, callee.decision.func.params)
        for number, param, wanted in zip(memories, buffers, callee.lowered.memories, strict=False):
            self._claim(name, number, param, wanted)
        for scratch in callee.lowered.memories[len(memories) :]:
            memories.append(len(self._memories))
            self._memories.append(scratch)
        for launch in callee.lowered.launches:
            moved = tuple(memories[one] if isinstance(one, int) else one for one in launch.arguments)
            self._launches.append(
                replace(launch, kernel=callee.first_kernel + launch.kernel, arguments=moved)
            )
            self.reports.append(_report(callee, launch))
        if (source := callee.decision.source) is not None:
            open_arguments = tuple(one for one in arguments if not isinstance(one, int | float))
            has_stand_in = any(getattr(kernel, "stand_in", "") for kernel in callee.lowered.kernels)
            rule = callee.decision.rule
            self.calls.append(
                Call(name, source, rule, open_arguments, self._sizing, self._flat, has_stand_in)
            )

    def finish(
        self,
        inputs: Sequence[tuple[str, Tensor]],
        outputs: Sequence[tuple[str, Tensor]],
        caches: Mapping[str, Tensor] | None = None,
    ) -> plan.LaunchPlan:
        return plan.LaunchPlan(
            tuple(self._kernels),
            tuple(self._memories),
            self._constants,
            tuple(self._port(*one) for one in inputs),
            tuple(self._port(*one) for one in outputs),
            tuple(self._launches),
            replace(self._sizing, requirements=tuple(self._requirements)),
            {name: tensor.memory for name, tensor in (caches or {}).items()},
        )

    def _port(self, name: str, tensor: Tensor) -> plan.Port:
        shape = tuple(max(0, evaluate(extent, self._sizing.largest)) for extent in tensor.shape)
        formulas = None if is_fixed(tensor.shape) else tensor.shape
        return plan.Port(name, shape, tensor.dtype, tensor.memory, formulas)

    def _claim(self, name: str, number: int, param: ir.Var, wanted: plan.Memory) -> None:
        held = self._memories[number]
        if isinstance(held, plan.Buffer) and isinstance(wanted, plan.Buffer):
            # Two formulas for one extent may differ in how large it seems to get.
            self._memories[number] = max(held, wanted, key=lambda one: one.nbytes)
        elif number not in self._claimed:
            self._memories[number] = wanted
            if self._flat and number in self._constants:
                sheet = Sheet.of(param, Limits.of(self._target).image_side)
                self._constants[number] = sheet.arrange(self._constants[number])
        elif held != wanted:
            raise ModelError(f"{name} takes a tensor in another scope than the one that it is stored in")
        self._claimed.add(number)

    def _callee(self, name: str, func: tirx.PrimFunc, arguments: Sequence[Argument]) -> _Callee:
        values: dict[ir.Var, Any] = {}
        for param, argument in zip(func.params, arguments, strict=True):
            pairs = (
                zip(param.shape, argument.shape, strict=True)
                if isinstance(argument, Tensor)
                else [(param, argument)]
            )
            values |= {symbol: value for symbol, value in pairs if isinstance(symbol, ir.Var)}
        key = (name, tuple(values.values()))
        if key not in self._callees:
            fixed = {symbol: value for symbol, value in values.items() if isinstance(value, int | float)}
            decision = decide(with_values(func, fixed, values), self._rules, self._target)
            lowered = lower(self._unused(name), decision.func, self._target, self._flat, self._sizing, values)
            self._callees[key] = _Callee(decision, lowered, len(self._kernels))
            self._kernels += lowered.kernels
        return self._callees[key]

    def _unused(self, name: str) -> str:
        """Hexagon kernels are linked into one program, so each needs a name of its own."""
        name, taken = identifier(name), {kernel.name for kernel in self._kernels}
        while name in taken:
            name += "_"
        return name


def _report(callee: _Callee, launch: plan.Launch) -> KernelReport:
    decision, func = callee.decision, callee.decision.func
    output = [*written_params(func), *filter(tirx.is_buffer_var, func.params[::-1])][0]
    scope, kernel = output.scope(), callee.lowered.kernels[launch.kernel]
    on_hexagon = isinstance(kernel, plan.HexagonKernel)
    return KernelReport(
        name=kernel.name.replace("_kernel", ""),
        rule=decision.rule,
        plan=str(decision.plan or "as scheduled"),
        storage=scope,
        image=str(image_extents(shape_of(output), scope)) if is_texture(scope) else "",
        storage_reason="" if on_hexagon else str(func.attrs.get(STORAGE_REASON, "the function declares it")),
        declined=decision.declined,
        global_size=launch.global_size,
        local_size=launch.local_size,
        estimated_microseconds=decision.plan.microseconds if decision.plan else None,
        converts=bool(func.attrs.get(CONVERTS)),
        stand_in=kernel.stand_in if isinstance(kernel, plan.HexagonKernel) else "",
        tuned=decision.tuned,
        plan_reason=decision.plan_reason,
    )
