"""Stock TVM on Hexagon. It has no rules there, so a kernel is unscheduled, or tensorised with its intrinsic.

Its kernels get every favour: channels come last, the input is already padded, and a product is only its int32
sums, without zero points or rescaling. The first build turns on LLVM's HVX auto-vectoriser for the whole
process, so `count` must be called in a process of its own.
"""

from __future__ import annotations

import functools
import runpy
from pathlib import Path

import numpy as np
import tvm
from tvm import s_tir, te, tirx

from benchmarks.hexagon.problems import Add, Conv, Matmul, Problem, random_bytes
from snaplight import targets
from snaplight.analysis.expressions import dtype_of, shape_of
from snaplight.runtime.hexagon.emulator import Emulator
from snaplight.runtime.plan import Buffer, HexagonKernel, Launch, LaunchPlan, Port

LANES, GROUP = 32, 4  # `vrmpy` adds four products to each of 32 sums


@functools.cache
def count(problem: Problem, chip: str, intrinsic: bool = False) -> int:
    """The packets of a kernel whose result equals that of the host's build of the same definition."""
    definition = te.create_prim_func(_define(problem, intrinsic))
    arrays = [random_bytes(shape_of(one), dtype_of(one), n) for n, one in enumerate(definition.params[:-1])]
    func = _with_vrmpy(definition) if intrinsic else definition
    result = Emulator(_plan(func, chip), targets.hexagon_of(targets.target(chip))).run(arrays)
    tensors = [tvm.runtime.tensor(one) for one in (*arrays, np.zeros_like(result.outputs[0]))]
    tvm.compile(definition, "llvm")(*tensors)
    if not np.array_equal(result.outputs[0], tensors[-1].numpy()):
        raise ValueError("its result differs from the host's")
    return result.packets[0]


def _define(problem: Problem, packed: bool) -> list[te.Tensor]:
    if isinstance(problem, Matmul):
        return _matmul(problem, packed)
    return _conv(problem) if isinstance(problem, Conv) else _add(problem)


def _matmul(problem: Matmul, packed: bool) -> list[te.Tensor]:
    """The intrinsic needs whole vectors, so its operands are padded to them."""
    depth, columns = problem.depth, problem.columns
    if packed:
        depth, columns = depth + -depth % GROUP, columns + -columns % LANES
    x, k = te.placeholder((problem.rows, depth), "uint8"), te.reduce_axis((0, depth))
    w = te.placeholder(
        (columns // LANES, depth // GROUP, LANES, GROUP) if packed else (columns, depth), "int8"
    )

    def element(i: tirx.Var, j: tirx.Var) -> tirx.Reduce:
        weight = w[j // LANES, k // GROUP, j % LANES, k % GROUP] if packed else w[j, k]
        return te.sum(x[i, k].astype("int32") * weight.astype("int32"), k)

    return [x, w, te.compute((problem.rows, columns), element, "sums")]


def _conv(problem: Conv) -> list[te.Tensor]:
    layer, (features, channels, *window) = problem.layer, problem.weight_shape
    sides = (side + 2 * layer.padding for side in (layer.height, layer.width))
    x = te.placeholder((layer.batch, *sides, layer.in_channels), "uint8")
    is_depthwise = channels == 1
    w = te.placeholder((*window, features) if is_depthwise else (features, *window, channels), "int8")
    row, column, channel = taps = [te.reduce_axis((0, extent)) for extent in (*window, channels)]

    def element(n: tirx.Var, i: tirx.Var, j: tirx.Var, o: tirx.Var) -> tirx.Reduce:
        first = o // (features // layer.groups) * channels
        value = x[n, i * layer.stride + row, j * layer.stride + column, first + channel]
        weight = w[row, column, o] if is_depthwise else w[o, row, column, channel]
        return te.sum(value.astype("int32") * weight.astype("int32"), taps)

    return [x, w, te.compute((layer.batch, *layer.output_shape[2:], features), element)]


def _add(problem: Add) -> list[te.Tensor]:
    x, y = (te.placeholder((problem.size,), "uint8") for _ in range(2))

    def rescaled(i: tirx.Var) -> tirx.Cast:
        total = x[i].astype("int32") * 7321 + y[i].astype("int32") * 11852 - 333117 >> 14
        return tirx.max(tirx.min(total, 255), 0).astype("uint8")

    return [x, y, te.compute(x.shape, rescaled if problem.rescaled else lambda i: x[i] + y[i])]


def _with_vrmpy(func: tirx.PrimFunc) -> tirx.PrimFunc:
    schedule = s_tir.Schedule(func)
    block = schedule.get_sblock("sums")
    row, column, k = schedule.get_loops(block)
    (vector, lane), (group, member) = schedule.split(column, [None, LANES]), schedule.split(k, [None, GROUP])
    schedule.reorder(row, vector, group, lane, member)
    schedule.vectorize(schedule.get_loops(schedule.decompose_reduction(block, group))[-1])
    schedule.tensorize(lane, _vrmpy())
    return schedule.mod["main"]


@functools.cache
def _vrmpy() -> str:
    """Importing its package would register every other target's intrinsics too, which takes 25 s."""
    path = Path(s_tir.__file__).parent / "tensor_intrin" / "hexagon.py"
    return runpy.run_path(str(path), run_name="tvm.s_tir.tensor_intrin.hexagon")["VRMPY_u8i8i32_INTRIN"]


def _plan(func: tirx.PrimFunc, chip: str) -> LaunchPlan:
    params = tuple((shape_of(one), dtype_of(one)) for one in func.params)
    ports = [Port(f"tensor{n}", *param, n) for n, param in enumerate(params)]
    kernel = HexagonKernel("main", "", code=_build(func, chip), params=params)
    launch = Launch(0, tuple(range(len(ports))), (1, 1, 1), (1, 1, 1))
    memories = tuple(Buffer(port.nbytes) for port in ports)
    return LaunchPlan((kernel,), memories, {}, tuple(ports[:-1]), (ports[-1],), (launch,))


def _build(func: tirx.PrimFunc, chip: str) -> bytes:
    """`tvm.compile` would return x86 code, so these are its steps. The object is taken from the link step."""
    objects = []

    def link(library: str, paths: list[tirx.StringImm], _options: object) -> int:
        objects.append(Path(paths[0].value).read_bytes())
        Path(library).touch()
        return 0

    tvm.register_global_func("tvm.contrib.hexagon.link_shared", link, override=True)
    target = tvm.target.Target(f"qcom/{chip}", host=f"qcom/{chip}")
    lower, finish, _ = tirx.get_tir_pipeline("s_tir")
    mod = finish()(lower(tirx.transform.BindTarget(target)(tvm.IRModule({"main": func}))))
    tvm.get_global_func("target.build.hexagon")(mod, target)
    return objects[0]
