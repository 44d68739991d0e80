"""Stock TVM's executable as a launch plan, because the wheel has no OpenCL runtime to run it with."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax, tirx

from benchmarks.clock import Clock
from benchmarks.engines import stock_build
from benchmarks.results import Timing
from benchmarks.workloads import Workload
from snaplight.runtime.plan import Buffer, Image, Kernel, Launch, LaunchPlan, Memory, Port, Triple
from snaplight.texture.scopes import image_extents, is_texture


def measure(workload: Workload, clock: Clock) -> Timing | None:
    if not workload.is_convolutional:
        return None
    plan, inputs = launch_plan(workload.model), [workload.input]
    error = workload.error(clock.run(plan, inputs))
    converts = [_converts(plan, launch) for launch in plan.launches]
    note = "" if stock_build.has_texture_rules(workload.model) else "on buffers"
    return Timing.of_launches(clock.microseconds(plan, inputs), converts, error, note)


def _converts(plan: LaunchPlan, launch: Launch) -> bool:
    at_port = any(port.memory in launch.arguments for port in (*plan.inputs, *plan.outputs))
    return at_port and plan.kernels[launch.kernel].name.startswith("te_layout_transform")


def launch_plan(model: onnx.ModelProto) -> LaunchPlan:
    stages = _Stages()
    with tvm.transform.PassContext(instruments=[stages]):
        executable = stock_build.build(model)
    hosts = stages.before["MakePackedAPI"]
    return _PlanReader(hosts, dict(_kernel_sources(executable.mod))).read(
        stages.before["StaticPlanBlockMemory"]["main"]
    )


@tvm.instrument.pass_instrument
class _Stages:
    """Keeps the module that each pass was last given, so that the build itself stays TVM's own."""

    def __init__(self) -> None:
        self.before: dict[str, tvm.IRModule] = {}

    def run_before_pass(self, module: tvm.IRModule, info: Any) -> None:
        self.before[info.name.rpartition(".")[2]] = module


def _kernel_sources(module: tvm.runtime.Module) -> Iterator[tuple[str, str]]:
    if module.kind == "opencl":
        pieces = re.split(r"^// Function: (\w+)\n", module.inspect_source(), flags=re.MULTILINE)
        yield from zip(pieces[1::2], pieces[2::2], strict=True)
    for imported in module.imports:
        yield from _kernel_sources(imported)


class _PlanReader:
    """Follows the Relax function's allocations and calls, and each host function's kernel launches."""

    def __init__(self, hosts: tvm.IRModule, sources: dict[str, str]) -> None:
        self._hosts = hosts
        self._sources = sources
        self._memories: list[Memory] = []
        self._constants: dict[int, np.ndarray] = {}
        self._launches: list[Launch] = []
        self._values: dict[relax.Var, int] = {}

    def read(self, main: relax.Function) -> LaunchPlan:
        self._values = {parameter: self._allocate(parameter.ty) for parameter in main.params}
        outputs = [main.body.body]
        for binding in (binding for block in main.body.blocks for binding in block.bindings):
            if isinstance(binding.value, relax.Tuple):
                outputs = list(binding.value.fields)
            else:
                self._follow(binding.var, binding.value)
        return LaunchPlan(
            kernels=tuple(Kernel(name, source) for name, source in self._sources.items()),
            memories=tuple(self._memories),
            constants=self._constants,
            inputs=tuple(map(self._port, main.params)),
            outputs=tuple(map(self._port, outputs)),
            launches=tuple(self._launches),
        )

    def _follow(self, result: relax.Var, value: relax.Expr) -> None:
        if isinstance(value, relax.Var):
            self._values[result] = self._values[value]
        elif isinstance(value.op, tvm.ir.GlobalVar):
            self._call(self._hosts[value.op.name_hint], value.args)
        elif value.op.name == "relax.builtin.alloc_tensor":
            self._values[result] = self._allocate(result.ty, value.args[3].value)
        elif value.op.name == "relax.reshape":
            self._values[result] = self._values[value.args[0]]
        else:
            raise ValueError(f"stock TVM left a call to {value.op.name}, which a launch plan cannot hold")

    def _call(self, host: tirx.PrimFunc, arguments: list[relax.Expr]) -> None:
        memories = {
            parameter: self._memory_of(argument, parameter.ty.storage_scope)
            for parameter, argument in zip(host.params, arguments, strict=True)
        }
        for statement in getattr(host.body, "seq", [host.body]):
            if isinstance(statement, tirx.AllocBuffer):
                memories[statement.buffer] = self._allocate(statement.buffer.ty)
            elif isinstance(statement, tirx.Evaluate):
                self._launch(statement.value, memories)
            elif isinstance(statement, tirx.DeclBuffer):
                memories[statement.buffer] = memories[statement.data.args[0]]
            else:
                raise ValueError(f"a launch plan cannot hold a {type(statement).__name__} on the host")

    def _launch(self, call: tvm.ir.Call, memories: dict[tvm.ir.Var, int]) -> None:
        axes = list(call.attrs.launch_params)
        name, *pointers = call.args[: -len(axes)]
        extents = dict(zip(axes, map(int, call.args[-len(axes) :]), strict=True))

        def sizes(*levels: str) -> Triple:
            x, y, z = (math.prod(extents.get(f"{level}.{axis}", 1) for level in levels) for axis in "xyz")
            return x, y, z

        kernel = list(self._sources).index(name.value)
        arguments = tuple(memories[pointer.args[0]] for pointer in pointers)
        self._launches.append(Launch(kernel, arguments, sizes("blockIdx", "threadIdx"), sizes("threadIdx")))

    def _memory_of(self, argument: relax.Expr, scope: str) -> int:
        if isinstance(argument, relax.Var):
            return self._values[argument]
        memory = self._allocate(argument.ty, scope)
        self._constants[memory] = argument.value.numpy()
        return memory

    def _allocate(self, tensor_type: Any, scope: str = "global") -> int:
        shape, dtype = _shape(tensor_type), tvm.DataType(str(tensor_type.dtype))
        if is_texture(scope):
            self._memories.append(Image(*image_extents(shape, scope), str(dtype)))
        else:
            self._memories.append(Buffer(math.prod(shape) * dtype.itemsize))
        return len(self._memories) - 1

    def _port(self, value: relax.Var) -> Port:
        return Port(value.name, _shape(value.ty), str(value.ty.dtype), self._values[value])


def _shape(tensor_type: Any) -> tuple[int, ...]:
    return tuple(int(extent) for extent in tensor_type.shape)
