"""Counts what evaluating an expression costs a work-item."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tvm import ir, tirx
from tvm.ir import prim
from tvm_ffi import StructuralKey

from snaplight.analysis.cost import Count
from snaplight.analysis.expressions import ARITHMETIC, Expr, Var, dtype_of, find, loads, rewrite, variables
from snaplight.analysis.stages import Axis, Stage, volume
from snaplight.texture.border import drop_border_guards
from snaplight.texture.scopes import is_texture

WORD_BYTES = 8


@dataclass(frozen=True)
class Traffic:
    """For one texel's worth of values. A word is 64 bits, and a smaller access costs as much as one."""

    reads: float = 0
    texture_words: float = 0
    buffer_words: float = 0
    operations: float = 0

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(*(mine + theirs for mine, theirs in zip(self._counts, other._counts, strict=True)))

    def __mul__(self, times: Count) -> Traffic:
        return Traffic(*(count * times for count in self._counts))

    @property
    def _counts(self) -> tuple[Count, ...]:
        return self.reads, self.texture_words, self.buffer_words, self.operations


def traffic_of(
    values: Sequence[Expr], lanes: Sequence[Axis], varying: Collection[Var] | None = None
) -> Traffic:
    """With `varying`, reads that use none of those variables are left out: they are made once."""
    textures = {at.source for at in loads(values) if is_texture(at.source.scope())}
    values = drop_border_guards(list(values), textures)
    reads, texture_words, buffer_words = 0, 0.0, 0.0
    for at in {StructuralKey(at): at for at in loads(values)}.values():
        if varying is None or not variables(at).isdisjoint(varying):
            count, words = _accesses(at.source, at.indices, lanes)
            reads += count
            texture_words += words if at.source in textures else 0
            buffer_words += 0 if at.source in textures else words
    without_indices = rewrite(values, ir.TensorLoad, lambda at: tirx.Var("value", at.ty))
    steps = find(
        without_indices, (*ARITHMETIC, prim.BitwiseAnd, prim.RShift, tirx.Cast, tirx.Select, ir.Call)
    )
    steps = [step for step in steps if not _is_lookup(step)]
    return Traffic(reads, texture_words, buffer_words, sum(map(_operations, steps)) * volume(lanes))


def _is_lookup(step: Expr) -> bool:
    """A step of choosing a coefficient by position, which is done once, or at compile time."""
    is_index = dtype_of(step) == "int32" or (isinstance(step, tirx.Cast) and "int" in dtype_of(step))
    return is_index or (isinstance(step, tirx.Select) and isinstance(step.true_value, tirx.FloatImm))


def _operations(step: Expr) -> float:
    """In float32 instructions. An add comes free with its multiply."""
    if isinstance(step, tirx.Add) and isinstance(step.b, tirx.Mul):
        return 0
    return 0.5 if dtype_of(step) == "float16" and not isinstance(step, tirx.Cast) else 1


def store_words(stores: Sequence[Stage], lane: Axis) -> float:
    return sum(_accesses(store.buffer, store.indices, [lane])[1] for store in stores)


def _accesses(buffer: Var, indices: Sequence[Expr], lanes: Sequence[Axis]) -> tuple[int, float]:
    """How many accesses cover the lanes, and their words."""
    position = variables(list(indices[:-1]))
    count = volume(axis for axis in lanes if axis.var in position)
    elements = 4 if is_texture(buffer.scope()) else volume(lanes) // count
    return count, count * max(1, elements * buffer.dtype.itemsize / WORD_BYTES)
