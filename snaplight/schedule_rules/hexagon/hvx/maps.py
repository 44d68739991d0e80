"""Computes each element of a tensor from the elements at the same place in others."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from tvm import ir

from snaplight.analysis.expressions import Expr, dtype_of, loads, substitute, variables
from snaplight.analysis.stages import Axis, Declined, vars_of, volume
from snaplight.analysis.strides import Access, Offset, Point, run_of
from snaplight.analysis.windows import BYTES
from snaplight.hexagon.instructions import VECTOR_BYTES, WORDS, Vector
from snaplight.schedule_rules.hexagon.hvx.copies import LEAST_RUN
from snaplight.schedule_rules.hexagon.hvx.expressions import Lanes
from snaplight.schedule_rules.hexagon.hvx.program import Program

PACKETS_A_VECTOR = 4  # a guess, for choosing whether to use threads


class Map:
    """`value` at each point of `axes`. It may also use the axes of `outside`, which stay where they are."""

    def __init__(self, to: Access, axes: Sequence[Axis], value: Expr, outside: Point | None = None) -> None:
        self.to, self.axes, self.value, self.outside = to, axes, value, dict(outside or {})
        self.accesses: dict[ir.TensorLoad, Access] = {}
        for at in loads(value):
            with contextlib.suppress(Declined):
                self.accesses[at] = Access.reading(at, [*axes, *self.outside])
        self.run = run_of(axes, [to, *self.accesses.values()])

    def check_vectors(self) -> None:
        if volume(self.run) < LEAST_RUN:
            raise Declined("its tensors are not contiguous together")
        _MapLanes(self, Program(), self.outside, 0, 1).vectors(self.value)

    def emit(self, program: Program) -> None:
        """In vectors if that can be done."""
        try:
            self.check_vectors()
        except Declined:
            with program.nest(self.axes, volume(self.axes) * PACKETS_A_VECTOR) as point:
                program.write(self.to.buffer, self.to.at(point), value_at(self.value, point | self.outside))
            return
        work = volume(self.axes) * PACKETS_A_VECTOR / VECTOR_BYTES
        with program.nest([axis for axis in self.axes if axis not in self.run], work) as point:
            for start, count in program.chunks(volume(self.run), VECTOR_BYTES, work):
                vectors = _MapLanes(self, program, point | self.outside, start, count).vectors(self.value)
                program.store_all(self.to.buffer, self.to.at(point) + start, vectors, count)


class _MapLanes(Lanes):
    def __init__(self, owner: Map, program: Program, point: Point, start: Offset, count: int) -> None:
        super().__init__(program, math.ceil(count / WORDS), interleaved=False)
        self._map, self._point, self._start, self._count = owner, point, start, count

    def leaf(self, expr: Expr) -> list[Expr] | None:
        if variables(expr).isdisjoint(vars_of(self._map.run)):
            return [value_at(expr, self._point)] * self.parts
        return self._words(expr, "int32")

    def float_leaf(self, expr: Expr) -> list[Vector] | None:
        return None if self.leaf(expr) else self._words(expr, "float32")

    def _words(self, expr: Expr, dtype: str) -> list[Vector] | None:
        if dtype_of(expr) != dtype or expr not in self._map.accesses:
            return None
        return [self._load(expr, first) for first in range(0, self._count, WORDS)]

    def byte_leaf(self, expr: Expr) -> Vector | None:
        is_read = dtype_of(expr) in BYTES and expr in self._map.accesses and not self.leaf(expr)
        return self._load(expr, 0) if is_read else None

    def _load(self, at: ir.TensorLoad, first: int) -> Vector:
        offset = self._map.accesses[at].at(self._point) + self._start + first
        return self.program.load(at.source, offset, self._count - first)


def value_at(value: Expr, point: Point) -> Expr:
    return substitute(value, {axis.var: position for axis, position in point.items()})
