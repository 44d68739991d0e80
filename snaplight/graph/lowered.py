"""Schedules and lowers one function, and reads its kernels and launches off the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import ir, tirx
from tvm.sym import Analyzer
from tvm.target import Target

from snaplight.analysis.expressions import Buffer, bytes_of, dtype_of, find, is_call, shape_of, substitute
from snaplight.analysis.parsing import statements
from snaplight.errors import LoweringError
from snaplight.hexagon.objects import build_kernel
from snaplight.runtime import plan
from snaplight.targets import Limits, is_hexagon
from snaplight.texture.allocation import allocates_texture
from snaplight.texture.flat import FLAT, Sheet, with_flat_images
from snaplight.texture.pipeline import device_passes, lowering_passes
from snaplight.texture.scopes import image_extents, is_texture


@dataclass(frozen=True)
class LoweredFunction:
    """A launch plan in small. Its memories are the function's parameters, then its own scratch space."""

    memories: tuple[plan.Memory, ...]
    kernels: tuple[plan.Kernel, ...]
    launches: tuple[plan.Launch, ...]


def lower(name: str, func: tirx.PrimFunc, target: Target, flat: bool = False) -> LoweredFunction:
    """No host code is generated: the launches are all that the runner needs of it."""
    if is_hexagon(target):
        launch = plan.Launch(0, tuple(range(len(func.params))), (1, 1, 1), (1, 1, 1))
        memories = tuple(plan.Buffer(bytes_of(param)) for param in func.params)
        return LoweredFunction(memories, (build_kernel(name, func, target),), (launch,))
    func = func.with_attr({"global_symbol": name, "target": target, FLAT: flat})
    mod = lowering_passes()(tvm.IRModule({name: func}))
    host = _HostReader(name, mod[name].params, Limits.of(target).image_side if flat else None)
    host.read(mod[name].body)
    kernels = tuple(_kernel(mod, kernel, target, flat) for kernel in host.kernels)
    return LoweredFunction(tuple(host.memories), kernels, tuple(host.launches))


def _memory_of(buffer: Buffer, flat_side: int | None = None) -> plan.Memory:
    if not is_texture(buffer.scope()):
        return plan.Buffer(bytes_of(buffer))
    if flat_side:
        sheet = Sheet.of(buffer, flat_side)
        return plan.Image(sheet.width, sheet.height, 1, dtype_of(buffer), is_array=False)
    return plan.Image(*image_extents(shape_of(buffer), buffer.scope()), dtype_of(buffer))


def _kernel(mod: tvm.IRModule, name: str, target: Target, flat: bool) -> plan.Kernel:
    device = device_passes()(tvm.IRModule({name: mod[name]}))
    source = tvm.get_global_func("target.build.opencl")(device, target).inspect_source()
    allocations = (one.buffer for one in find(device[name].body, tirx.AllocBuffer))
    local_bytes = sum(bytes_of(one) for one in allocations if one.scope() == "shared")
    return plan.Kernel(name, with_flat_images(source) if flat else source, local_bytes)


class _HostReader:
    def __init__(self, name: str, params: Sequence[Buffer], flat_side: int | None) -> None:
        self.name = name
        self.memories = [_memory_of(param, flat_side) for param in params]
        self.kernels: list[str] = []
        self.launches: list[plan.Launch] = []
        self._numbers = {param: number for number, param in enumerate(params)}
        self._bound: dict[ir.Var, ir.Expr] = {}

    def read(self, body: tirx.Stmt) -> None:
        for statement in statements(body):
            if isinstance(statement, tirx.AllocBuffer):
                self._allocate(statement.buffer, _memory_of(statement.buffer))
            elif allocates_texture(statement):
                width, height, depth = map(self._number, statement.data.args[2].args)
                self._allocate(statement.buffer, plan.Image(width, height, depth, dtype_of(statement.buffer)))
            elif isinstance(statement, tirx.DeclBuffer):
                self._numbers[statement.buffer] = self._numbers[statement.data.args[0]]
            elif isinstance(statement, tirx.Bind):
                self._bound[statement.var] = substitute(statement.value, self._bound)
            elif isinstance(statement, tirx.Evaluate) and is_call(statement.value, "call_ffi_kernel"):
                self._launch(statement.value)
            elif isinstance(statement, tirx.AttrStmt):
                self.read(statement.body)
            elif isinstance(statement, tirx.IfThenElse):
                branch = statement.then_case if self._number(statement.condition) else statement.else_case
                if branch is not None:
                    self.read(branch)
            elif isinstance(statement, tirx.For):
                start = self._number(statement.min)
                for value in range(start, start + self._number(statement.extent)):
                    self._bound[statement.loop_var] = value
                    self.read(statement.body)
            elif not (isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)):
                raise LoweringError(f"{self.name} does work on the host, which a launch plan cannot hold")

    def _allocate(self, buffer: Buffer, memory: plan.Memory) -> None:
        self._numbers[buffer] = len(self.memories)
        self.memories.append(memory)

    def _launch(self, call: ir.Call) -> None:
        name, *values = call.args
        tags = [str(tag) for tag in call.attrs.launch_params]
        arguments, extents = values[: len(values) - len(tags)], values[len(values) - len(tags) :]
        sizes = dict(zip(tags, map(self._number, extents), strict=True))
        local, groups = (
            [sizes.get(f"{level}.{axis}", 1) for axis in "xyz"] for level in ("threadIdx", "blockIdx")
        )
        if name.value not in self.kernels:
            self.kernels.append(name.value)
        x, y, z = (math.prod(pair) for pair in zip(local, groups, strict=True))
        number = self.kernels.index(name.value)
        self.launches.append(
            plan.Launch(
                number, tuple(map(self._argument, arguments)), (x, y, z), (local[0], local[1], local[2])
            )
        )

    def _argument(self, value: ir.Expr) -> int | plan.Scalar:
        if is_call(value, "buffer_data"):
            return self._numbers[value.args[0]]
        return plan.Scalar(self._number(value), dtype_of(value))

    def _number(self, value: ir.Expr) -> int:
        known = Analyzer().simplify(substitute(value, self._bound))
        if not isinstance(known, tirx.IntImm | tirx.FloatImm):
            raise LoweringError(f"{self.name} depends on {known}, which is not known until it runs")
        return known.value
