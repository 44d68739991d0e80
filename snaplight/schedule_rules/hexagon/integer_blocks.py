"""The rule for integer functions whose activations lie in the 8-bit blocks of TVM's runtime."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import ir, s_tir, tirx
from tvm.target import Target
from tvm_ffi import structural_equal

from snaplight.analysis.building import function_of
from snaplight.analysis.evaluation import evaluate
from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    analyzer_for,
    dtype_of,
    flatten,
    index,
    is_call,
    is_constant,
    load,
    new_buffer,
    shape_of,
)
from snaplight.analysis.parsing import stages_of
from snaplight.analysis.stages import Declined, Stage, extents_of, vars_of
from snaplight.analysis.windows import BYTES
from snaplight.hexagon.instructions import VECTOR_BYTES, WORDS
from snaplight.hexagon.layouts import ACTIVATIONS_8BIT, BLOCK_BYTES, every_index
from snaplight.hexagon.pointers import byte_at, word_at
from snaplight.schedule_rules.base import Plan
from snaplight.schedule_rules.hexagon.base import HexagonRule
from snaplight.schedule_rules.hexagon.hvx.copies import Copy, Dimension, fill_bytes
from snaplight.schedule_rules.hexagon.hvx.program import Program

LAYOUT = ACTIVATIONS_8BIT


@dataclass(frozen=True, eq=False)
class Blocked:
    """A tensor in blocks, and the same in NHWC."""

    blocks: Buffer
    plain: Buffer
    table: Buffer | None = None  # of pointers, through which an input's blocks are fetched
    fill: int = 0  # of an output's blocks, past the tensor's edges

    def copies(self) -> list[Copy]:
        """Into the blocks: the whole ones, and those at each ragged edge. The index map gives the strides."""
        shape, copies = shape_of(self.plain), [Copy(self.blocks, 0, self.plain, 0, ())]
        for axis, size in enumerate(LAYOUT.block_extents):
            step, block_step = (_place(shape, [n * (one == axis) for one in range(4)]) for n in (1, size))
            along = Dimension(shape[axis], step, math.prod(shape[axis + 1 :]))
            copies = [part for copy in copies for part in copy.in_blocks(along, size, block_step)]
        return copies


@dataclass(frozen=True, eq=False)
class InBlocks:
    func: tirx.PrimFunc
    inputs: list[Blocked]
    outputs: list[Blocked]
    rule: HexagonRule
    matched: Any  # by that rule, in the function between the NHWC tensors


@dataclass(frozen=True)
class BlocksPlan:
    rule: str
    inner: Plan
    microseconds: None = None

    def __str__(self) -> str:
        return f"{self.rule}, {self.inner}"


class Blocks(HexagonRule[InBlocks, BlocksPlan]):
    """A window crosses blocks, so they are copied to NHWC in vectors, and one of `rules` does the rest."""

    name = "blocks"

    def __init__(self, rules: Sequence[HexagonRule]) -> None:
        self._rules = rules

    def match(self, func: tirx.PrimFunc) -> InBlocks:
        stages = stages_of(func)
        inputs = [one for stage in stages if (one := _input(stage, func))]
        outputs = [one for stage in stages if (one := _output(stage, func))]
        if not inputs and not outputs:
            raise Declined("no tensor is in 8-bit activation blocks")
        blocks, gathered = {one.blocks for one in inputs + outputs}, {one.plain for one in inputs}
        rest = [stage for stage in stages if stage.buffer not in blocks | gathered]
        if not rest or any(source in blocks for stage in rest for source in stage.sources):
            raise Declined("it does not compute on the NHWC form of its blocks")
        if any(stage.fold for stage in rest):
            results = {one.plain for one in outputs}
            rest = [_in_source_order(stage) if stage.buffer in results else stage for stage in rest]
        params = dict.fromkeys([*func.params, *(one.plain for one in inputs + outputs)])
        inner = function_of(list(params), {f"stage{n}": [stage] for n, stage in enumerate(rest)})
        reasons = []
        for rule in self._rules:
            try:
                return InBlocks(func, inputs, outputs, rule, rule.match(inner))
            except Declined as reason:
                reasons.append(f"{rule.name}: {reason}")
        raise Declined(f"no integer rule takes its NHWC form ({'; '.join(reasons)})")

    def plan(self, matched: InBlocks, target: Target) -> Sequence[BlocksPlan]:
        return [BlocksPlan(matched.rule.name, one) for one in matched.rule.plan(matched.matched, target)]

    def schedule(self, matched: InBlocks, plan: BlocksPlan) -> s_tir.Schedule:
        program, func = Program(), matched.func
        for one in matched.inputs:
            if one.table is not None:
                _fetch(program, one.table, one.blocks)
            for copy in one.copies():
                copy.reversed().emit(program)
        program.include(matched.rule.schedule(matched.matched, plan.inner))
        for one in matched.outputs:
            if math.prod(shape_of(one.blocks)) > math.prod(shape_of(one.plain)):
                fill_bytes(program, one.blocks, one.fill)
            for copy in one.copies():
                copy.emit(program)
        used = (buffer for one in matched.inputs + matched.outputs for buffer in (one.blocks, one.plain))
        return program.schedule(func, [one for one in dict.fromkeys(used) if one not in set(func.params)])


def _fetch(program: Program, table: Buffer, blocks: Buffer) -> None:
    with program.loop(shape_of(blocks)[0]) as block, program.loop(BLOCK_BYTES // VECTOR_BYTES) as number:
        words = word_at(load(table, [block]), tirx.Ramp(index(number * WORDS), index(1), WORDS))
        program.store(blocks, block * BLOCK_BYTES + number * VECTOR_BYTES, words)


def _input(stage: Stage, func: tirx.PrimFunc) -> Blocked | None:
    at = stage.value
    if not _moves_bytes(stage) or not isinstance(at, ir.TensorLoad) or not _fits(at.source, stage.buffer):
        return None
    table = None
    for writer in (one for one in stages_of(func) if one.buffer.same_as(at.source)):
        if (table := _table(writer)) is None:
            return None
    is_blocked = np.array_equal(_read(stage, _position(at)), _place(stage.shape, every_index(stage.shape)))
    return Blocked(at.source, stage.buffer, table) if is_blocked else None


def _output(stage: Stage, func: tirx.PrimFunc) -> Blocked | None:
    guard, at, fill = (
        stage.value.args if is_call(stage.value, "if_then_else") else (None, stage.value, index(0))
    )
    if not _moves_bytes(stage) or stage.buffer not in set(func.params) or not isinstance(fill, tirx.IntImm):
        return None
    if not isinstance(at, ir.TensorLoad) or not _fits(stage.buffer, at.source):
        return None
    shape, expected = shape_of(at.source), np.full(math.prod(stage.shape), -1)
    expected[_place(shape, every_index(shape))] = flatten(every_index(shape), shape)
    read = _read(stage, _position(at) if guard is None else tirx.Select(guard, _position(at), index(-1)))
    is_blocked = np.array_equal(read.ravel(), expected)
    return Blocked(stage.buffer, at.source, fill=fill.value) if is_blocked else None


def _table(stage: Stage) -> Buffer | None:
    """The pointer table, if the stage fetches whole blocks through one."""
    if not _moves_bytes(stage) or len(stage.sources) != 1 or stage.shape[1:] != (BLOCK_BYTES,):
        return None
    (table,), (block, offset) = stage.sources, vars_of(stage.axes)
    if shape_of(table) != stage.shape[:1] or dtype_of(table) != "uint32":
        return None
    fetched = byte_at(load(table, [block]), offset, dtype_of(stage.buffer))
    simplified = map(analyzer_for(extents_of(stage.axes)).simplify, (stage.value, fetched))
    return table if structural_equal(*simplified) else None


def _in_source_order(stage: Stage) -> Stage:
    """A transposition as a store to permuted indices, which a reduction's rule can do as it finishes."""
    at, by_var = stage.value, {axis.var: axis for axis in stage.axes}
    if stage.fold or not isinstance(at, ir.TensorLoad):
        return stage
    ones = (axis for axis in stage.axes if axis.extent == 1 and axis.var not in set(at.indices))
    axes = [next(ones, None) if is_constant(one, 0) else by_var.get(one) for one in at.indices]
    is_permuted = len(axes) == len(stage.axes) and set(axes) == set(stage.axes)
    return replace(stage, axes=tuple(filter(None, axes))) if is_permuted else stage


def _moves_bytes(stage: Stage) -> bool:
    return not stage.fold and stage.fills_buffer and dtype_of(stage.buffer) in BYTES


def _fits(blocks: Buffer, plain: Buffer) -> bool:
    return len(plain.shape) == 4 and shape_of(blocks) == LAYOUT.physical_shape(shape_of(plain))


def _place(shape: Sequence[int], at: Sequence[Any]) -> Any:
    """Where an element is when the blocks lie end to end."""
    return flatten(LAYOUT.locate(shape, *at), LAYOUT.physical_shape(shape))


def _position(at: ir.TensorLoad) -> Expr:
    return flatten(at.indices, shape_of(at.source))


def _read(stage: Stage, position: Expr) -> np.ndarray:
    """`position` at each point of the stage. Values are compared because TVM rewrites index expressions."""
    with contextlib.suppress(Declined, KeyError):  # an index that depends on data has no value here
        return evaluate(replace(stage, buffer=new_buffer("read", stage.shape, "int32"), value=position), {})
    return np.empty(0)
