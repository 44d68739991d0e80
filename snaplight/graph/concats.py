"""Concats, as parts that are each written straight to their place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from snaplight.analysis.expressions import Buffer, Expr, is_call, load, shape_of
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.stages import Stage, axes_for, vars_of
from snaplight.graph.groups import Kernel
from snaplight.graph.movements import offset_from
from snaplight.graph.region import readers_of


@dataclass(frozen=True)
class Concat:
    axis: int
    parts: dict[int, Buffer]  # by where each starts, in order

    def rejoining(self, slices: Mapping[Buffer, Stage]) -> Concat:
        """With each run of parts that `slices` cut from one tensor, in order and in full, as that tensor."""
        parts: dict[int, Buffer] = {}
        run: list[int] = []
        for start, part in self.parts.items():
            parts[start] = part
            cut = slices.get(part)
            if cut and _is_shifted(cut, cut.value, self.axis, 0):
                run, whole = [start], cut.value.source
            elif (
                run
                and cut
                and _is_shifted(cut, cut.value, self.axis, start - run[0])
                and cut.value.source == whole
            ):
                run.append(start)
            else:
                run = []
            if run and start - run[0] + shape_of(part)[self.axis] == shape_of(whole)[self.axis]:
                parts = {at: one for at, one in parts.items() if at < run[0]} | {run[0]: whole}
        return Concat(self.axis, parts)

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
    if stage.fold or axis is None or is_symbolic(stage.shape[axis]):
        return None
    parts, end = {}, 0
    for start, var, at in [(0, stage.axes[axis].var, value), *reversed(found)]:
        if start != end or not var.same_as(stage.axes[axis].var) or not _is_shifted(stage, at, axis, -start):
            return None
        parts[start], end = at.source, start + shape_of(at.source)[axis]
    return Concat(axis, parts) if end == stage.shape[axis] else None


def _is_shifted(stage: Stage, at: Expr, axis: int, shift: int) -> bool:
    """Whether `at` is a load at the stage's own point, moved by `shift` along one axis."""
    if not isinstance(at, ir.TensorLoad) or len(at.indices) != len(stage.axes):
        return False
    for n, (position, extent, own) in enumerate(
        zip(at.indices, shape_of(at.source), stage.axes, strict=True)
    ):
        # An axis of one element is a constant once simplified.
        is_fixed = isinstance(position, tirx.IntImm) and 1 in (extent, own.extent)
        wanted = shift * (n == axis)
        moved = position.value == max(0, wanted) if is_fixed else offset_from(position, own.var) == wanted
        if not moved or (extent != own.extent and n != axis):
            return False
    return True


def read_in_place(kernels: Sequence[Kernel], placements: Sequence[Stage]) -> None:
    """Have a part's other readers read it from the concat, so that its kernel stores it only once.

    Each of `placements` is stored by the kernel that computes its part. A reader that writes that same concat
    rules this out, since one kernel cannot both read and write an image.
    """
    readers = readers_of(kernels)
    for placement in placements:
        part, users = placement.value.source, readers.get(placement.value.source, [])
        if any(placement.buffer in user.members for user in users):
            continue
        view = {part: Stage.filling(part, placement.axes, load(placement.buffer, placement.indices))}
        for user in users:
            user.reduction = user.reduction and user.reduction.inlining(view)
            user.inner = [stage.inlining(view) for stage in user.inner]
            user.members = {buffer: stage.inlining(view) for buffer, stage in user.members.items()}
