"""Stages: the plain-value form of a block, which the matchers and the graph passes work on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tvm import ir, tirx

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    Var,
    all_of,
    is_constant,
    load,
    loads,
    rewrite,
    shape_of,
    substitute,
)

MOST_INLINED_LOADS = 96  # inlining a value that is used twice doubles it, so chains need a bound


class Declined(Exception):
    """A function is not of the form that a matcher looks for. The message says why."""


@dataclass(frozen=True, eq=False)
class Axis:
    var: Var
    extent: int

    @classmethod
    def new(cls, name: str, extent: int) -> Axis:
        return cls(tirx.Var(name, "int32"), extent)


def axes_for(shape: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(Axis.new(f"i{position}", extent) for position, extent in enumerate(shape))


def vars_of(axes: Iterable[Axis]) -> tuple[Var, ...]:
    return tuple(axis.var for axis in axes)


def extents_of(axes: Iterable[Axis]) -> dict[Var, int]:
    return {axis.var: axis.extent for axis in axes}


def moving(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Those of more than one point."""
    return tuple(axis for axis in axes if axis.extent != 1)


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


@dataclass(frozen=True, eq=False)
class Fold:
    """How a reduction combines its terms."""

    axes: tuple[Axis, ...]
    combine: Callable[[Expr, Expr], Expr]  # tirx.Add, Mul, Min or Max, in what is parsed
    identity: Expr


@dataclass(frozen=True, eq=False)
class Stage:
    """`buffer[indices] = value` at each point of `axes` where `condition` holds, folded if a reduction."""

    buffer: Buffer
    axes: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    value: Expr
    fold: Fold | None = None
    condition: Expr | None = None

    @classmethod
    def filling(cls, buffer: Buffer, axes: Sequence[Axis], value: Expr, fold: Fold | None = None) -> Stage:
        return cls(buffer, tuple(axes), vars_of(axes), value, fold)

    @classmethod
    def copy(cls, source: Buffer, destination: Buffer) -> Stage:
        axes = axes_for(shape_of(source))
        return cls.filling(destination, axes, load(source, vars_of(axes)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return self.fold.axes if self.fold else ()

    @cached_property
    def loads(self) -> list[ir.TensorLoad]:
        return loads([self.value, self.condition, self.indices])

    @cached_property
    def sources(self) -> list[Buffer]:
        return list(dict.fromkeys(at.source for at in self.loads))

    @cached_property
    def fills_buffer(self) -> bool:
        """Whether each point of the axes writes the element of the same indices, and all are written."""
        return self.condition is None and self.is_own_point(self.buffer, self.indices)

    def is_own_point(self, buffer: Buffer, indices: Sequence[Expr]) -> bool:
        """Whether `buffer[indices]` walks the whole buffer in step with this stage's axes."""
        return shape_of(buffer) == self.shape and all(
            value.same_as(axis.var) or (axis.extent == 1 and is_constant(value, 0))
            for value, axis in zip(indices, self.axes, strict=True)
        )

    def value_at(self, indices: Sequence[Expr]) -> Expr:
        return substitute(self.value, dict(zip(vars_of(self.axes), indices, strict=True)))

    def only_if(self, tests: Iterable[Expr | None]) -> Stage:
        return replace(self, condition=all_of([*tests, self.condition]))

    def inlining(self, producers: Mapping[Buffer, Stage]) -> Stage:
        """This stage with its loads of `producers` replaced by their values."""
        if not any(source in producers for source in self.sources):
            return self

        def expand(at: ir.TensorLoad) -> Expr:
            return producers[at.source].value_at(at.indices) if at.source in producers else at

        parts: list[Any] = [self.value, self.condition, self.indices]
        value, condition, indices = rewrite(parts, ir.TensorLoad, expand)
        return replace(self, value=value, condition=condition, indices=tuple(indices))

    def with_own_axes(self, buffers: Mapping[Buffer, Buffer]) -> Stage:
        """A copy on other buffers whose variables are new, so that it can be inlined into the original."""
        axes, summed = (
            [Axis.new(one.var.name, one.extent) for one in kind] for kind in (self.axes, self.reduce_axes)
        )
        names = dict(zip(vars_of(self.axes + self.reduce_axes), vars_of(axes + summed), strict=True))
        return replace(
            self.substituting({**buffers, **names}, axes),
            fold=self.fold and replace(self.fold, axes=tuple(summed)),
        )

    def substituting(self, values: Mapping[Var, int | Expr], axes: Sequence[Axis] | None = None) -> Stage:
        """This stage with variables or buffers replaced, and over other `axes` if given."""
        parts: list[Any] = [self.buffer, self.value, self.condition, self.indices]
        buffer, value, condition, indices = substitute(parts, values)
        axes = self.axes if axes is None else tuple(axes)
        return Stage(buffer, axes, tuple(indices), value, self.fold, condition)
