"""Writes stages as an unscheduled PrimFunc."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tvm import ir, s_tir, tirx
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import Buffer, Expr, Var, index, loads, substitute
from snaplight.analysis.stages import Stage


def function_of(
    params: Sequence[Buffer], blocks: Mapping[str, Sequence[Stage]], attrs: Any = None
) -> tirx.PrimFunc:
    """One block for each name. The stages of a block have the same axes."""
    written = dict.fromkeys(stage.buffer for stages in blocks.values() for stage in stages)
    scratch = [buffer for buffer in written if buffer not in set(params)]
    body = tirx.stmt_seq(*(_nest(name, stages) for name, stages in blocks.items()))
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body, alloc_buffers=scratch))
    func = tirx.PrimFunc(list(params), root, attrs=attrs)
    return func.with_attr({"s_tir": True, "tirx.noalias": True})


def specialized(func: tirx.PrimFunc, values: Mapping[Var, Expr]) -> tirx.PrimFunc:
    """Only `specialize` reaches the variables in buffers' types, and it takes only parameters."""
    if not values:
        return func
    params = list(dict.fromkeys([*func.params, *values]))
    return tirx.PrimFunc(params, func.body, func.ret_type, func.attrs).specialize(dict(values))


def _nest(name: str, stages: Sequence[Stage]) -> tirx.Stmt:
    first = stages[0]
    axes = first.axes + first.reduce_axes
    own = {axis.var: tirx.Var(f"v_{axis.var.name}", "int32") for axis in axes}
    body = substitute(tirx.stmt_seq(*map(_store, stages)), own)
    stages = [stage.substituting(own) for stage in stages]
    kinds = [tirx.IterVar.DataPar] * len(first.axes) + [tirx.IterVar.CommReduce] * len(first.reduce_axes)
    starts = [tirx.BufferStore(one.buffer, one.fold.identity, one.indices) for one in stages if one.fold]
    block = s_tir.SBlock(
        [tirx.IterVar((0, axis.extent), own[axis.var], kind) for axis, kind in zip(axes, kinds, strict=True)],
        _regions((at.source, at.indices) for stage in stages for at in stage.loads),
        _regions((stage.buffer, stage.indices) for stage in stages),
        name,
        body,
        init=tirx.stmt_seq(*starts) if starts else None,
    )
    loop_vars = [tirx.Var(axis.var.name, "int32") for axis in axes]
    nest: tirx.Stmt = s_tir.SBlockRealize(loop_vars, True, block)
    for var, axis in reversed(list(zip(loop_vars, axes, strict=True))):
        nest = tirx.For(var, index(0), index(axis.extent), tirx.ForKind.SERIAL, nest)
    return nest


def _store(stage: Stage) -> tirx.Stmt:
    value = stage.value
    if stage.fold:
        value = stage.fold.combine(tirx.BufferLoad(stage.buffer, stage.indices), value)
    store = tirx.BufferStore(stage.buffer, value, stage.indices)
    return store if stage.condition is None else tirx.IfThenElse(stage.condition, store, None)


def _regions(accesses: Iterable[tuple[Buffer, Sequence[Expr]]]) -> list[ir.TensorRegion]:
    """One region a buffer. Along each axis it is the one index that is used, or else the whole axis."""
    used: dict[Buffer, list[Sequence[Expr]]] = {}
    for buffer, indices in accesses:
        used.setdefault(buffer, []).append(indices)
    return [
        tirx.BufferRegion(buffer, list(map(_range, zip(*indices, strict=True), buffer.shape)))
        for buffer, indices in used.items()
    ]


def _range(positions: Sequence[Expr], extent: Expr) -> ir.Range:
    first, *others = positions
    is_plain = isinstance(first, ir.Var | tirx.IntImm) or not loads(first)
    if is_plain and all(structural_equal(first, other) for other in others):
        return ir.Range.from_min_extent(first, tirx.const(1, first.ty))
    return ir.Range(extent)
