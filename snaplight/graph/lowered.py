"""Schedules and lowers one function, and reads its kernels and launches off the result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tvm
from tvm import ir, tirx
from tvm.sym import Analyzer
from tvm.target import Target

from snaplight.analysis.expressions import (
    Buffer,
    bytes_of,
    dtype_of,
    find,
    index,
    is_call,
    is_static,
    shape_of,
    substitute,
)
from snaplight.analysis.parsing import statements
from snaplight.analysis.widths import INT32_MAX
from snaplight.errors import LoweringError
from snaplight.graph.formulas import NoFormula, formula_of, negated
from snaplight.hexagon.objects import build_kernel
from snaplight.runtime import plan
from snaplight.runtime.formulas import Extent, combine, evaluate, is_fixed
from snaplight.runtime.sizing import Sizing
from snaplight.targets import Limits, is_hexagon
from snaplight.texture.allocation import allocates_texture
from snaplight.texture.flat import FLAT, Sheet, with_flat_images
from snaplight.texture.pipeline import device_passes, lowering_passes
from snaplight.texture.scopes import image_extents, is_texture


@dataclass(frozen=True)
class LoweredFunction:
    """A launch plan in small. Its memories are the function's buffers, then its own scratch space."""

    memories: tuple[plan.Memory, ...]
    kernels: tuple[plan.Kernel, ...]
    launches: tuple[plan.Launch, ...]


def lower(
    name: str,
    func: tirx.PrimFunc,
    target: Target,
    flat: bool,
    sizing: Sizing,
    values: Mapping[ir.Var, Extent],  # of the function's variables
) -> LoweredFunction:
    """No host code is generated: the launches are all that the runner needs of it."""
    if is_hexagon(target):
        launch = plan.Launch(0, tuple(range(len(func.params))), (1, 1, 1), (1, 1, 1))
        memories = tuple(plan.Buffer(bytes_of(param)) for param in func.params)
        return LoweredFunction(memories, (build_kernel(name, func, target),), (launch,))
    func = func.with_attr({"global_symbol": name, "target": target, FLAT: flat})
    mod = lowering_passes()(tvm.IRModule({name: func}))
    host = _HostReader(name, sizing, values)
    for param in filter(tirx.is_buffer_var, mod[name].params):
        host.allocate(param, Limits.of(target).image_side if flat else None)
    host.read(mod[name].body)
    kernels = tuple(_kernel(mod, kernel, target, flat) for kernel in host.kernels)
    return LoweredFunction(tuple(host.memories), kernels, tuple(host.launches))


def buffer_for(name: str, shape: Sequence[Extent], dtype: str, sizing: Sizing) -> plan.Buffer:
    """Large enough for any sizes."""
    largest = [max(0, sizing.span(extent)[1]) for extent in shape]
    if math.prod(largest) > INT32_MAX and not is_fixed(shape):
        raise LoweringError(f"{name} has the shape {largest} at the bounds: too large for 32-bit indices")
    return plan.Buffer(math.prod(largest) * tvm.DataType(dtype).itemsize)


def _image_of(texture: Buffer, flat_side: int | None) -> plan.Image:
    if not is_static(texture):
        raise LoweringError(f"{texture.name!r} is a texture, whose shape cannot change from run to run")
    if flat_side:
        sheet = Sheet.of(texture, flat_side)
        return plan.Image(sheet.width, sheet.height, 1, dtype_of(texture), is_array=False)
    return plan.Image(*image_extents(shape_of(texture), texture.scope()), dtype_of(texture))


def _kernel(mod: tvm.IRModule, name: str, target: Target, flat: bool) -> plan.Kernel:
    device = device_passes()(tvm.IRModule({name: mod[name]}))
    source = tvm.get_global_func("target.build.opencl")(device, target).inspect_source()
    allocations = (one.buffer for one in find(device[name].body, tirx.AllocBuffer))
    local_bytes = sum(bytes_of(one) for one in allocations if one.scope() == "shared")
    return plan.Kernel(name, with_flat_images(source) if flat else source, local_bytes)


class _HostReader:
    def __init__(self, name: str, sizing: Sizing, values: Mapping[ir.Var, Extent]) -> None:
        self.name = name
        self.memories: list[plan.Memory] = []
        self.kernels: list[str] = []
        self.launches: list[plan.Launch] = []
        self._sizing, self._values = sizing, values
        self._numbers: dict[Buffer, int] = {}
        self._bound: dict[ir.Var, ir.Expr] = {}

    def allocate(self, buffer: Buffer, flat_side: int | None = None) -> None:
        if is_texture(buffer.scope()):
            self._keep(buffer, _image_of(buffer, flat_side))
        else:
            shape = [self._extent(one) for one in buffer.shape]
            self._keep(buffer, buffer_for(repr(buffer.name), shape, dtype_of(buffer), self._sizing))

    def read(self, body: tirx.Stmt, runs: Extent = 1) -> None:
        """`runs` is 1 for the sizes at which the host reaches `body`, and else 0."""
        for statement in statements(body) if self._sizing.span(runs)[1] else ():
            if isinstance(statement, tirx.AllocBuffer):
                self.allocate(statement.buffer)
            elif allocates_texture(statement):
                width, height, depth = map(self._number, statement.data.args[2].args)
                self._keep(statement.buffer, plan.Image(width, height, depth, dtype_of(statement.buffer)))
            elif isinstance(statement, tirx.DeclBuffer):
                self._numbers[statement.buffer] = self._numbers[statement.data.args[0]]
            elif isinstance(statement, tirx.Bind):
                self._bound[statement.var] = substitute(statement.value, self._bound)
            elif isinstance(statement, tirx.Evaluate) and is_call(statement.value, "call_ffi_kernel"):
                self._launch(statement.value, runs)
            elif isinstance(statement, tirx.AttrStmt):
                self.read(statement.body, runs)
            elif isinstance(statement, tirx.IfThenElse):
                condition = self._extent(statement.condition)
                self.read(statement.then_case, combine("*", runs, condition))
                if statement.else_case is not None:
                    self.read(statement.else_case, combine("*", runs, negated(condition)))
            elif isinstance(statement, tirx.For):
                start, count = self._number(statement.min), self._extent(statement.extent)
                for turn in range(self._sizing.span(count)[1]):
                    self._bound[statement.loop_var] = start + turn
                    self.read(statement.body, combine("*", runs, combine("<=", turn + 1, count)))
            elif not (isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)):
                raise LoweringError(f"{self.name} does work on the host, which a launch plan cannot hold")

    def _keep(self, buffer: Buffer, memory: plan.Memory) -> None:
        self._numbers[buffer] = len(self.memories)
        self.memories.append(memory)

    def _launch(self, call: ir.Call, runs: Extent) -> None:
        name, *values = call.args
        tags = [str(tag) for tag in call.attrs.launch_params]
        arguments, extents = values[: len(values) - len(tags)], values[len(values) - len(tags) :]
        sizes, one = dict(zip(tags, extents, strict=True)), index(1)
        width, height, depth = (self._number(sizes.get(f"threadIdx.{axis}", one)) for axis in "xyz")
        x, y, z = (
            combine("*", self._extent(sizes.get(f"blockIdx.{axis}", one)), items)
            for axis, items in zip("xyz", (width, height, depth), strict=True)
        )
        grid = combine("*", runs, x), y, z
        if name.value not in self.kernels:
            self.kernels.append(name.value)
        self.launches.append(
            plan.Launch(
                self.kernels.index(name.value),
                tuple(map(self._argument, arguments)),
                plan.global_size_at(grid, self._sizing.largest),
                (width, height, depth),
                None if is_fixed(grid) else grid,
            )
        )

    def _argument(self, value: ir.Expr) -> int | plan.Scalar:
        if is_call(value, "buffer_data"):
            return self._numbers[value.args[0]]
        if isinstance(known := self._simplified(value), tirx.IntImm | tirx.FloatImm):
            return plan.Scalar(known.value, dtype_of(value))
        formula = self._extent(known)
        return plan.Scalar(evaluate(formula, self._sizing.largest), dtype_of(value), formula)

    def _simplified(self, value: ir.Expr) -> ir.Expr:
        return Analyzer().simplify(substitute(value, self._bound))

    def _extent(self, value: ir.Expr) -> Extent:
        try:
            return formula_of(known := self._simplified(value), self._values)
        except NoFormula:
            raise self._unknown(known) from None

    def _number(self, value: ir.Expr) -> int:
        if not isinstance(extent := self._extent(value), int):
            raise self._unknown(extent)
        return extent

    def _unknown(self, value: object) -> LoweringError:
        return LoweringError(f"{self.name} depends on {value}, which is not known until it runs")
