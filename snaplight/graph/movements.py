"""Recognises stages that only move elements: slices, pads, transposes, reshapes and concats."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import ir, tirx

from snaplight.analysis.expressions import Buffer, Expr, is_call, load, loads, shape_of, variables
from snaplight.analysis.stages import Stage, axes_for, vars_of


def is_movement(value: Expr) -> bool:
    """Whether the value is at most one load, so that repeating it costs no more than reading a copy."""
    if is_call(value, "if_then_else"):
        test, chosen, otherwise = value.args
        return not loads([test, otherwise]) and is_movement(chosen)
    if isinstance(value, ir.TensorLoad):
        return not loads(list(value.indices))
    return isinstance(value, tirx.IntImm | tirx.FloatImm)


def offset_from(position: Expr, var: ir.Var) -> int | None:
    """`n` where `position` is `var + n`."""
    if position.same_as(var):
        return 0
    if (
        isinstance(position, tirx.Add | tirx.Sub)
        and position.a.same_as(var)
        and isinstance(position.b, tirx.IntImm)
    ):
        return position.b.value if isinstance(position, tirx.Add) else -position.b.value
    return None


@dataclass(frozen=True)
class Concat:
    axis: int
    parts: dict[int, Buffer]  # by where each starts, in order

    def placements(self, buffer: Buffer) -> list[Stage]:
        """One stage for each part, which copies it to its place in `buffer`."""
        stages = []
        for start, part in self.parts.items():
            axes = axes_for(shape_of(part))
            indices = tuple(axis.var + start * (n == self.axis) for n, axis in enumerate(axes))
            stages.append(Stage(buffer, axes, indices, load(part, vars_of(axes))))
        return stages


def find_concat(stage: Stage) -> Concat | None:
    """A chain of `if_then_else(start <= i, part[..., i - start, ...], earlier parts)`."""
    value, found = stage.value, []
    while is_call(value, "if_then_else"):
        test, chosen, value = value.args
        if not (isinstance(test, tirx.LE) and isinstance(test.a, tirx.IntImm) and isinstance(test.b, ir.Var)):
            return None
        found.append((test.a.value, test.b, chosen))
    axis = next((n for n, one in enumerate(stage.axes) if found and one.var.same_as(found[0][1])), None)
    if stage.fold or axis is None:
        return None
    parts, end = {}, 0
    for start, var, at in [(0, stage.axes[axis].var, value), *reversed(found)]:
        if start != end or not var.same_as(stage.axes[axis].var) or not _is_part(stage, at, axis, start):
            return None
        parts[start], end = at.source, start + shape_of(at.source)[axis]
    return Concat(axis, parts) if end == stage.shape[axis] else None


def _is_part(stage: Stage, at: Expr, axis: int, start: int) -> bool:
    if not isinstance(at, ir.TensorLoad) or len(at.indices) != len(stage.axes):
        return False
    return all(
        (extent == own.extent or n == axis)
        and (
            offset_from(position, own.var) == -start * (n == axis)
            or (extent == 1 and not variables(position))
        )
        for n, (position, extent, own) in enumerate(
            zip(at.indices, shape_of(at.source), stage.axes, strict=True)
        )
    )
