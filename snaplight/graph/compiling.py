"""From a model with fixed or bounded shapes to a launch plan."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from snaplight.analysis.accesses import buffers_of, overwritten_params, written_params
from snaplight.analysis.expressions import (
    dtype_of,
    find,
    is_static,
    new_buffer,
    substitute,
)
from snaplight.analysis.reads import reads_of
from snaplight.errors import InputError, LoweringError, ModelError, SnaplightError, first_line
from snaplight.graph.emitting import STORAGE_REASON
from snaplight.graph.formulas import formula_of
from snaplight.graph.graphs import Graph
from snaplight.graph.interpreting import Interpreter
from snaplight.graph.launches import Argument, Call, PlanBuilder
from snaplight.graph.options import OVERSIZED, Options
from snaplight.graph.pipeline import rules_for
from snaplight.graph.reports import KernelReport
from snaplight.graph.shapes import Bounds, Caches, Shapes
from snaplight.graph.sources import PrimFuncSource, Source
from snaplight.graph.steps import with_step
from snaplight.hexagon.pointers import pointer_tables
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.replay import Progress
from snaplight.runtime.sizing import Sizing
from snaplight.schedule_rules.base import needs_schedule
from snaplight.targets import Limits, is_hexagon
from snaplight.texture.flat import Sheet
from snaplight.texture.scopes import GLOBAL, is_texture
from snaplight.texture.storage import Tensor, choose_storage


@dataclass(frozen=True)
class Compiled:
    plan: LaunchPlan
    kernels: tuple[KernelReport, ...]  # one for each launch
    calls: tuple[Call, ...] = ()  # for the tuner
    step_kernels: tuple[KernelReport, ...] = ()


def compile_source(
    source: Source,
    shapes: Shapes,
    target: Target,
    options: Options,
    progress: Progress | None,
    bounds: Bounds | None = None,
    caches: Caches | None = None,
) -> Compiled:
    bounds = bounds or {}
    with reporting_failures(), _naming_oversized(source, shapes, bounds):
        if isinstance(source, PrimFuncSource):
            builder = PlanBuilder(target, rules_for(target, options), False, Sizing(bounds))
            plan = _plan_function(builder, source, shapes, bounds, target, options)
            return Compiled(plan, tuple(builder.reports), tuple(builder.calls))
        graphs = [Graph.of(source, shapes, bounds, caches or {}, target, options)]
        if added := graphs[0].stepping_size:
            # Tiles that suit many positions would waste most of their work on one.
            one = {name: [1 if dim == added else dim for dim in shape] for name, shape in shapes.items()}
            others = {size: bound for size, bound in bounds.items() if size != added}
            graphs.append(Graph.of(source, one, others, caches or {}, target, options))
        flat = not is_hexagon(target) and all(_can_be_flat(graph.mod, target) for graph in graphs)
        whole, *steps = (_plan_graph(graph, flat, target, options, progress) for graph in graphs)
    if not steps:
        return whole
    (step,) = steps
    return Compiled(with_step(whole.plan, step.plan), whole.kernels, whole.calls + step.calls, step.kernels)


def _plan_graph(
    graph: Graph, flat: bool, target: Target, options: Options, progress: Progress | None
) -> Compiled:
    builder = PlanBuilder(target, rules_for(target, options), flat, graph.sizing)
    for condition in graph.conditions:
        builder.require(condition)
    main = Interpreter(builder, graph.mod, graph.cached)
    outputs = main.outputs(progress)
    plan = builder.finish(
        [(graph.inputs[position], tensor) for position, tensor in main.inputs.items()],
        list(zip(graph.output_names(len(outputs)), outputs, strict=True)),
        {graph.inputs[position]: tensor for position, tensor in main.caches.items()},
    )
    return Compiled(plan, tuple(builder.reports), tuple(builder.calls))


@contextmanager
def reporting_failures() -> Iterator[None]:
    try:
        yield
    except SnaplightError:
        raise
    except (tvm.error.InternalError, s_tir.ScheduleError, ValueError) as error:
        raise ModelError(f"TVM could not compile the model: {first_line(error)}") from error


@contextmanager
def _naming_oversized(source: Source, shapes: Shapes, bounds: Bounds) -> Iterator[None]:
    """Lowering knows such a tensor only by a kernel's own name for it, and in its packed shape."""
    try:
        yield
    except LoweringError as error:
        attrs = source.with_shapes(shapes, bounds).attrs if "32-bit" in str(error) else None
        if not attrs or OVERSIZED not in attrs:
            raise
        raise LoweringError(f"{attrs[OVERSIZED]} is too large for 32-bit indices") from error


def _can_be_flat(mod: tvm.IRModule, target: Target) -> bool:
    """Textures that a user's own function declares stay the arrays that it asked for."""
    side = Limits.of(target).image_side
    functions = (func for func in mod.functions.values() if isinstance(func, tirx.PrimFunc))
    return all(
        STORAGE_REASON in func.attrs and Sheet.of(buffer, side).height <= side
        for func in functions
        for buffer in buffers_of(func)
        if is_texture(buffer.scope())
    )


def _plan_function(
    builder: PlanBuilder,
    source: PrimFuncSource,
    shapes: Shapes,
    bounds: Bounds,
    target: Target,
    options: Options,
) -> LaunchPlan:
    func, sizes = source.with_shapes(shapes, bounds), source.symbols(shapes, bounds)
    if not source.outputs:
        raise ModelError("the function writes none of its parameters")
    for param in func.params:
        if not tirx.is_buffer_var(param) and param not in sizes:
            raise ModelError(f"parameter {param.name!r} is not a buffer: fix its value with `specialize`")
    buffers = dict(zip(source.buffers, filter(tirx.is_buffer_var, func.params), strict=True))
    dtypes = set(map(dtype_of, buffers.values()))
    if options.dtype and options.dtype not in dtypes and any(one.startswith("float") for one in dtypes):
        raise InputError(
            f"dtype={options.dtype!r} does not apply to a PrimFunc, whose buffers keep their own dtypes"
        )
    tensors = {
        one: builder.tensor([formula_of(extent, sizes) for extent in one.shape], dtype_of(one))
        for one in buffers.values()
    }
    arguments: list[Argument] = [tensors.get(param) or sizes[param] for param in func.params]
    name = str(func.attrs.get("global_symbol", "main"))
    builder.call(name, func if is_hexagon(target) else _with_scopes(func, Limits.of(target)), arguments)
    inputs, outputs = (
        [(name, tensors[buffers[name]]) for name in side] for side in (source.inputs, source.outputs)
    )
    tables = set(pointer_tables(func))
    return replace(
        builder.finish(inputs, outputs), tables=tuple(name for name, one in buffers.items() if one in tables)
    )


def _with_scopes(func: tirx.PrimFunc, limits: Limits) -> tirx.PrimFunc:
    """The runner can fill and read an image directly, so a lone function's parameters may be textures too."""
    blocks = find(func.body, s_tir.SBlock)
    if not needs_schedule(func) or any(block.match_buffers for block in blocks):
        return func
    reads, written = reads_of([func]), written_params(func)
    updated = set(written) - set(overwritten_params(func))  # no kernel can both read and write an image
    chosen = {
        one: choose_storage([Tensor.of(one, reads.get(one))], limits)
        for one in func.params
        if tirx.is_buffer_var(one) and one.scope() == GLOBAL and is_static(one) and one not in updated
    }
    scoped = {
        one: new_buffer(one.name, one.shape, dtype_of(one), storage.scope) for one, storage in chosen.items()
    }
    params, body = substitute([func.params, func.body], scoped)
    result = tirx.PrimFunc(list(params), body, func.ret_type, func.attrs)
    return result.with_attr(STORAGE_REASON, chosen[written[0]].reason) if written[0] in chosen else result
