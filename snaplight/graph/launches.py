"""Builds a launch plan from calls of kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx
from tvm.target import Target

from snaplight.analysis.accesses import written_params
from snaplight.analysis.expressions import is_call, shape_of
from snaplight.errors import ModelError
from snaplight.graph.emitting import CONVERTS, STORAGE_REASON
from snaplight.graph.lowered import LoweredFunction, lower
from snaplight.graph.region import array_of, static_shape, tensor_dtype
from snaplight.graph.reports import KernelReport
from snaplight.graph.sources import with_values
from snaplight.runtime import plan
from snaplight.runtime.opencl import Progress
from snaplight.schedule_rules.base import Decision, Rule, decide
from snaplight.targets import Limits
from snaplight.texture.flat import Sheet
from snaplight.texture.names import identifier
from snaplight.texture.scopes import image_extents, is_texture

_VIEW = "vm.builtin.reshape"  # which TVM puts around its scans


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    memory: int
    constant: np.ndarray | None = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class Call:
    """What it takes to build one call again, with another plan."""

    name: str
    func: tirx.PrimFunc  # not yet scheduled
    rule: str
    constants: tuple[np.ndarray | None, ...]  # for each tensor that it takes
    flat: bool
    has_stand_in: bool  # the emulator runs other code than the chip would


@dataclass(frozen=True)
class _Callee:
    decision: Decision
    lowered: LoweredFunction
    first_kernel: int


class PlanBuilder:
    """Each function is scheduled and lowered once, however often it is called."""

    def __init__(self, target: Target, rules: Sequence[Rule], flat: bool = False) -> None:
        self._target, self._rules, self._flat = target, rules, flat
        self._callees: dict[tuple[str, tuple[int, ...]], _Callee] = {}
        self._memories: list[plan.Memory] = []
        self._claimed: set[int] = set()  # memories whose kind a kernel has fixed
        self._constants: dict[int, np.ndarray] = {}
        self._kernels: list[plan.Kernel] = []
        self._launches: list[plan.Launch] = []
        self.reports: list[KernelReport] = []
        self.calls: list[Call] = []

    def tensor(self, shape: Sequence[int], dtype: str, constant: np.ndarray | None = None) -> Tensor:
        tensor = Tensor(tuple(shape), dtype, len(self._memories), constant)
        self._memories.append(plan.Buffer(plan.Port("", tensor.shape, dtype, tensor.memory).nbytes))
        if constant is not None:
            self._constants[tensor.memory] = constant
        return tensor

    def call(self, name: str, func: tirx.PrimFunc, arguments: Sequence[Tensor | int | float]) -> None:
        callee = self._callee(name, func, arguments)
        memories = [argument.memory for argument in arguments if isinstance(argument, Tensor)]
        for number, param, wanted in zip(
            memories, callee.decision.func.params, callee.lowered.memories, strict=False
        ):
            if number in self._claimed and self._memories[number] != wanted:
                raise ModelError(f"{name} takes a tensor in another scope than the one that it is stored in")
            if (
                self._flat
                and is_texture(param.scope())
                and number in self._constants
                and number not in self._claimed
            ):
                sheet = Sheet.of(param, Limits.of(self._target).image_side)
                self._constants[number] = sheet.arrange(self._constants[number])
            self._memories[number] = wanted
            self._claimed.add(number)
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
            constants = tuple(one.constant for one in arguments if isinstance(one, Tensor))
            has_stand_in = any(getattr(kernel, "stand_in", "") for kernel in callee.lowered.kernels)
            self.calls.append(Call(name, source, callee.decision.rule, constants, self._flat, has_stand_in))

    def finish(
        self, inputs: Sequence[tuple[str, Tensor]], outputs: Sequence[tuple[str, Tensor]]
    ) -> plan.LaunchPlan:
        ports = [
            tuple(plan.Port(name, t.shape, t.dtype, t.memory) for name, t in side)
            for side in (inputs, outputs)
        ]
        kernels, memories, launches = tuple(self._kernels), tuple(self._memories), tuple(self._launches)
        return plan.LaunchPlan(kernels, memories, self._constants, ports[0], ports[1], launches)

    def _callee(self, name: str, func: tirx.PrimFunc, arguments: Sequence[Tensor | int | float]) -> _Callee:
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
            decision = decide(with_values(func, values), self._rules, self._target)
            lowered = lower(self._unused(name), decision.func, self._target, self._flat)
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
    output = next(iter(written_params(func)), func.params[-1])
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


def call_main(
    builder: PlanBuilder, mod: tvm.IRModule, progress: Progress | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Add the calls of a module's `main`, and return its inputs and outputs."""
    main = mod["main"]
    values: dict[ir.Expr, Any] = {param: _new_tensor(builder, param.ty, param.name) for param in main.params}

    def evaluate(expr: ir.Expr) -> Any:
        if isinstance(expr, ir.GenericConst) and expr not in values:
            array = array_of(expr)
            values[expr] = builder.tensor(array.shape, array.dtype.name, array)
        if expr in values:
            return values[expr]
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return expr.value
        if isinstance(expr, ir.Tuple | relax.ShapeExpr):
            return tuple(map(evaluate, expr.fields if isinstance(expr, ir.Tuple) else expr.values))
        if isinstance(expr, ir.TupleGetItem):
            return evaluate(expr.tuple_value)[expr.index]
        if is_call(expr, "call_tir") or is_call(expr, "call_tir_inplace"):
            return call(expr)
        if is_call(expr, "call_pure_packed") and getattr(expr.args[0], "global_symbol", "") == _VIEW:
            return replace(evaluate(expr.args[1]), shape=evaluate(expr.args[2]))
        what = getattr(expr.op, "name", expr.op) if isinstance(expr, ir.Call) else type(expr).__name__
        raise ModelError(f"{what} cannot be part of a launch plan, which holds only kernels of fixed shapes")

    def call(expr: ir.Call) -> Any:
        name, arguments = expr.args[0].name_hint, evaluate(expr.args[1])
        types = expr.ty.fields if isinstance(expr.ty, ir.TupleType) else [expr.ty]
        places = list(expr.attrs.inplace_indices) if is_call(expr, "call_tir_inplace") else [-1] * len(types)
        results = [
            arguments[n] if n >= 0 else _new_tensor(builder, ty, name)
            for n, ty in zip(places, types, strict=True)
        ]
        fresh = [result for n, result in zip(places, results, strict=True) if n < 0]
        builder.call(name, mod[name], [*arguments, *fresh])
        return tuple(results) if isinstance(expr.ty, ir.TupleType) else results[0]

    bindings = [binding for block in main.body.blocks for binding in block.bindings]
    for done, binding in enumerate(bindings, 1):
        values[binding.var] = evaluate(binding.value)
        if progress:
            progress(done, len(bindings))
    return [values[param] for param in main.params], _leaves(evaluate(main.body.body))


def _new_tensor(builder: PlanBuilder, ty: relax.TensorType, name: str) -> Tensor:
    if (shape := static_shape(ty)) is None:
        raise ModelError(f"the shape of {name} depends on the data, and a launch plan has fixed shapes")
    return builder.tensor(shape, tensor_dtype(ty))


def _leaves(value: object) -> list[Tensor]:
    if isinstance(value, tuple):
        return [leaf for part in value for leaf in _leaves(part)]
    if not isinstance(value, Tensor):
        raise ModelError("the model returns something other than tensors")
    return [value]
