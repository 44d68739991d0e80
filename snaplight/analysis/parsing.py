"""Reads a PrimFunc's blocks as stages."""

from __future__ import annotations

import functools
import math

import tvm_ffi
from tvm import ir, s_tir, tirx

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    Var,
    find,
    is_constant,
    is_static,
    loads,
    rewrite,
    shape_of,
    substitute,
    variables,
)
from snaplight.analysis.extents import INT32_MAX, extent_of, is_symbolic
from snaplight.analysis.stages import Axis, Declined, Fold, Stage, extents_of, volume
from snaplight.analysis.widths import narrow_indices

COMBINERS = (tirx.Add, tirx.Mul, tirx.Min, tirx.Max)


def statements(body: tirx.Stmt) -> list[tirx.Stmt]:
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def uses_threads(statement: tirx.Stmt) -> bool:
    return any(
        one.kind == tirx.ForKind.THREAD_BINDING
        if isinstance(one, tirx.For)
        else one.attr_key == "thread_extent"
        for one in find(statement, (tirx.For, tirx.AttrStmt))
    )


@functools.lru_cache(maxsize=4)  # each rule in a list asks about the same function in turn
def stages_of(func: tirx.PrimFunc, symbolic: bool = False) -> tuple[Stage, ...]:
    """As `read_stages`, for a function that is to be one kernel."""
    stages, tensors = read_stages(func, symbolic), filter(tirx.is_buffer_var, func.params)
    indexed = tensors if symbolic else (*tensors, *(stage.buffer for stage in stages))
    if any(math.prod(map(int, shape_of(buffer))) > INT32_MAX for buffer in indexed):
        raise Declined("a tensor is too large for 32-bit indices")
    return stages


def read_stages(func: tirx.PrimFunc, symbolic: bool) -> tuple[Stage, ...]:
    """The function's stages in order. Each buffer is written by one stage, before any stage reads it.

    With `symbolic`, the function may have scalar parameters, and an axis's extent may be a `SymbolicExtent`.
    """
    if not isinstance(func.body, s_tir.SBlockRealize) or func.body.block.match_buffers:
        raise Declined("it is not a list of blocks")
    root = func.body.block
    if uses_threads(root):
        raise Declined("it is partly scheduled")
    if not symbolic and not all(map(tirx.is_buffer_var, func.params)):
        raise Declined("it has scalar parameters")
    buffers = [*filter(tirx.is_buffer_var, func.params), *root.alloc_buffers]
    if not symbolic and not all(map(is_static, buffers)):
        raise Declined("its shapes are symbolic")
    if not all(0 < extent <= INT32_MAX for buffer in buffers for extent in shape_of(buffer)):
        raise Declined("a tensor is empty, or too large for 32-bit indices")
    stages = tuple(stage for nest in statements(root.body) for stage in _read_nest(nest))
    if not symbolic and any(is_symbolic(*extents_of(one.axes + one.reduce_axes).values()) for one in stages):
        raise Declined("a loop's bounds are not constant")
    if any(volume(stage.reduce_axes) > INT32_MAX for stage in stages):
        raise Declined("a reduction has too many terms for 32-bit indices")
    touched: set[Buffer] = set()
    for stage in stages:
        touched.update(stage.sources)
        if stage.buffer in touched:
            raise Declined("it updates a buffer in place")
        touched.add(stage.buffer)
    return stages


def _read_nest(nest: tirx.Stmt) -> list[Stage]:
    loops: dict[Var, int] = {}
    while isinstance(nest, tirx.For):
        is_ragged = loads(nest.extent) or not variables(nest.extent).isdisjoint(loops)
        if is_ragged or not is_constant(nest.min, 0) or nest.step is not None:
            raise Declined("a loop's bounds are not constant")
        loops[nest.loop_var] = extent_of(nest.extent)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not is_constant(nest.predicate, 1):
        raise Declined("a loop nest does not end in one block")
    block = nest.block
    if block.alloc_buffers or block.match_buffers:
        raise Declined("a block has buffers of its own")

    axes: dict[int, list[Axis]] = {tirx.IterVar.DataPar: [], tirx.IterVar.CommReduce: []}
    narrow = {}
    for iterator, value in zip(block.iter_vars, nest.iter_values, strict=True):
        extent = 1 if is_constant(value, 0) else loops.pop(value, None)
        if not extent or iterator.iter_type not in axes:
            raise Declined("a block's iterators are opaque, or are not its loops")
        axes[iterator.iter_type].append(axis := Axis.new(iterator.var.name, extent))
        narrow[iterator.var] = axis.var
    if any(extent != 1 for extent in loops.values()):
        raise Declined("a loop repeats its block")
    spatial, reduced = (tuple(kind) for kind in axes.values())

    body, init = substitute([block.body, block.init], dict.fromkeys(loops, 0))
    body, init = narrow_indices([_without_bindings(body), init], narrow, extents_of(spatial + reduced))
    condition = None
    if isinstance(body, tirx.IfThenElse) and body.else_case is None and not reduced:
        condition, body = body.condition, body.then_case
    stores = statements(body)
    if not all(isinstance(store, tirx.BufferStore) for store in stores):
        raise Declined("a block does more than store values")
    if any(getattr(call.op, "name", "").endswith(("_data", "address_of")) for call in find(body, ir.Call)):
        raise Declined("a block takes a buffer's address")
    if not reduced:
        return [Stage(one.buffer, spatial, tuple(one.indices), one.value, None, condition) for one in stores]
    identities = {store.buffer: store.value for store in find(init, tirx.BufferStore)}
    return [_read_reduction(store, spatial, reduced, identities) for store in stores]


def _read_reduction(
    store: tirx.BufferStore, spatial: tuple[Axis, ...], reduced: tuple[Axis, ...], starts: dict[Buffer, Expr]
) -> Stage:
    update, start = store.value, starts.get(store.buffer)
    if not isinstance(update, COMBINERS) or start is None or variables(start):
        raise Declined("a reduction is not a plain sum, product, minimum or maximum")
    if not isinstance(update, tirx.Min | tirx.Max) and not is_constant(start, isinstance(update, tirx.Mul)):
        raise Declined("a reduction does not start from its identity")
    so_far = tirx.BufferLoad(store.buffer, store.indices)
    for own, term in ((update.a, update.b), (update.b, update.a)):
        if tvm_ffi.structural_equal(own, so_far) and not any(at.source in starts for at in loads(term)):
            return Stage(
                store.buffer, spatial, tuple(store.indices), term, Fold(reduced, type(update), start)
            )
    raise Declined("a reduction is not a plain sum, product, minimum or maximum")


def _without_bindings(body: tirx.Stmt) -> tirx.Stmt:
    bound: dict[Var, Expr] = {}
    rest = []
    for statement in statements(body):
        if not isinstance(statement, tirx.Bind):
            rest.append(substitute(statement, bound) if bound else statement)
        elif rest:
            raise Declined("a block does more than store values")
        else:
            bound[statement.var] = substitute(statement.value, bound)
    return rewrite(tirx.stmt_seq(*rest), tirx.Let, lambda let: substitute(let.body, {let.var: let.value}))
