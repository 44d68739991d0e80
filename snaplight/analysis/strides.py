"""Reads and writes as a first element and one stride for each axis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx
from tvm.sym import Analyzer, detect_linear_equation

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    Var,
    analyzer_for,
    cast,
    find,
    loads,
    shape_of,
    simplify_indices,
)
from snaplight.analysis.stages import Axis, Declined, Stage, extents_of, vars_of, volume

Offset = Any  # an int, or a TIR expression
Point = Mapping[Axis, Offset]


@dataclass(frozen=True, eq=False)
class Access:
    """Counted in elements of the flattened buffer. An axis that is not listed has a stride of zero."""

    buffer: Buffer
    offset: Offset
    strides: Mapping[Axis, int]

    @classmethod
    def of(cls, buffer: Buffer, indices: Sequence[Expr], axes: Sequence[Axis]) -> Access:
        if buffer.strides or not isinstance(buffer.elem_offset, tirx.IntImm) or buffer.elem_offset.value:
            raise Declined("a tensor has strides or an offset")
        offset, strides = 0, dict.fromkeys(axes, 0)
        for position, extent in zip(indices, shape_of(buffer), strict=True):
            steps, start = linear(position, axes)
            offset = offset * extent + start
            strides = {axis: stride * extent + steps.get(axis, 0) for axis, stride in strides.items()}
        return cls(buffer, offset, {axis: stride for axis, stride in strides.items() if stride})

    @classmethod
    def reading(cls, at: ir.TensorLoad, axes: Sequence[Axis]) -> Access:
        return cls.of(at.source, at.indices, axes)

    def stride(self, axis: Axis) -> int:
        return self.strides.get(axis, 0)

    def at(self, point: Point) -> Offset:
        return sum(
            (value * self.strides[axis] for axis, value in point.items() if self.stride(axis)), self.offset
        )

    def moved(self, point: Point) -> Access:
        return replace(self, offset=self.at(point))

    def follows(self, strides: Mapping[Axis, int], scale: int = 1) -> bool:
        return all(
            axis.extent == 1 or self.stride(axis) == stride * scale for axis, stride in strides.items()
        )


def linear(position: Expr, axes: Sequence[Axis]) -> tuple[dict[Axis, int], int]:
    """The step of each axis that moves `position`, and where it starts."""
    if not loads(position):
        position = Analyzer().simplify(cast(position, "int32"))
        terms = list(detect_linear_equation(position, list(vars_of(axes))))
        if terms and all(isinstance(term, tirx.IntImm) for term in terms):
            steps = zip(axes, (term.value for term in terms), strict=False)
            return {axis: step for axis, step in steps if step and axis.extent > 1}, terms[-1].value
    raise Declined("an index is not linear in the axes")


def dense(axes: Iterable[Axis], innermost: int = 1) -> dict[Axis, int]:
    """Row-major strides."""
    strides = {}
    for axis in reversed(list(axes)):
        strides[axis], innermost = innermost, innermost * axis.extent
    return strides


def run_of(axes: Sequence[Axis], accesses: Sequence[Access], innermost: int = 1) -> list[Axis]:
    """The axes, outermost first, along which the first access is contiguous, and others too or still."""
    run: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.extent > 1), key=accesses[0].stride):
        strides = dense([axis, *run], innermost)
        if not accesses[0].follows(strides) or not all(
            one.follows(strides) or one.follows(strides, 0) for one in accesses
        ):
            break
        run.insert(0, axis)
    return run


def divided_axis(root: Any, axes: Iterable[Axis]) -> tuple[Axis, int] | None:
    """An axis that is divided by a constant under `root`, as in a blocked layout, and that constant."""
    by_var: dict[Var, Axis] = {axis.var: axis for axis in axes}
    for node in find(root, (tirx.FloorDiv, tirx.FloorMod)):
        if node.a in by_var and isinstance(node.b, tirx.IntImm) and node.b.value > 0:
            return by_var[node.a], node.b.value
    return None


def linear_pieces(stage: Stage) -> list[Stage]:
    """Whole blocks and a ragged one, if the stage divides an axis or tests `block * n + i < c`."""
    if stage.condition is not None:
        test, stage = stage.condition, replace(stage, condition=None)
        steps, start = linear(test.a - test.b, stage.axes) if isinstance(test, tirx.LT) else ({}, 0)
        inner, *outer = sorted(steps, key=steps.__getitem__) or [Axis.new("none", 0)]
        if steps != dense([*outer, inner]) or len(outer) > 1 or not 0 < -start <= volume(steps):
            raise Declined("it is guarded by more than the end of a blocked axis")
        old, size, count = [*outer, inner], inner.extent, -start
    elif divided := divided_axis([stage.value, stage.indices], stage.axes):
        old, size, count = [divided[0]], divided[1], divided[0].extent
    else:
        return [stage]
    pieces = []
    for first, blocks, length in ((0, count // size, size), (count // size, 1, count % size)):
        if blocks and length:
            block, part = Axis.new("block", blocks), Axis.new("part", length)
            values = (
                [block.var + first, part.var] if len(old) == 2 else [(block.var + first) * size + part.var]
            )
            axes = [*(axis for axis in stage.axes if axis not in old), block, part]
            piece = stage.substituting(dict(zip(vars_of(old), values, strict=True)), axes)
            piece = replace(
                piece, value=simplify_indices(piece.value, analyzer_for(extents_of([block, part])))
            )
            if divided_axis(piece.value, [block, part]):
                raise Declined("an index is not linear in the axes")
            pieces += linear_pieces(piece)
    return pieces
