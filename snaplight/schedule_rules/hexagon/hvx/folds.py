"""Sums, minima and maxima of a tensor along some of its axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tvm import tirx

from snaplight.analysis.expressions import dtype_of
from snaplight.analysis.stages import Axis, Declined, Fold, volume
from snaplight.analysis.strides import Access, Offset, run_of
from snaplight.analysis.windows import BYTES
from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.instructions import VECTOR_BYTES, WORDS, Vector
from snaplight.schedule_rules.hexagon.hvx.copies import LEAST_RUN
from snaplight.schedule_rules.hexagon.hvx.program import Program, item_bytes
from snaplight.schedule_rules.hexagon.hvx.shuffles import dealt, widened

ROWS = 8  # results that share the steps which fold a vector's lanes together


class Folding:
    """Results that are neighbours in the source keep their lanes. Neighbouring terms share a vector."""

    def __init__(self, to: Access, source: Access, axes: Sequence[Axis], fold: Fold) -> None:
        self.to, self.source, self.axes, self.fold = to, source, axes, fold
        self.dtype, self.given = dtype_of(to.buffer), dtype_of(source.buffer)
        self.lanes = VECTOR_BYTES // item_bytes(self.given)
        self.kept = run_of(axes, [source, to])
        width = volume(self.kept)
        self.run = run_of(fold.axes, [source], width) if WORDS % width == 0 else []

    def check_vectors(self) -> None:
        is_sum_of_bytes = self.fold.combine is tirx.Add and self.given in BYTES and self.dtype == "int32"
        if not is_sum_of_bytes and (self.dtype != self.given or self.dtype not in ("int32", *BYTES)):
            raise Declined(f"it folds {self.given} into {self.dtype}")
        if volume(self.kept + self.run) < LEAST_RUN:
            raise Declined("its terms are not contiguous")

    def emit(self, program: Program) -> None:
        width = volume(self.kept)
        work = 2 * volume([*self.axes, *self.fold.axes]) / min(self.lanes, volume(self.kept + self.run))
        axes = [axis for axis in self.axes if axis not in self.kept]
        row = next((axis for axis in axes if self.run and self.to.stride(axis) == width), Axis.new("row", 1))
        with program.nest([axis for axis in axes if axis is not row], work) as point:
            to, source = self.to.at(point), self.source.at(point)
            if self.run:
                for first, count in program.chunks(row.extent, min(ROWS, WORDS // width), work):
                    starts = [source + (first + n) * self.source.stride(row) for n in range(count)]
                    program.store(
                        self.to.buffer, to + first * width, self._across(program, starts), count * width
                    )
            else:
                for first, count in program.chunks(width, self.lanes, work):
                    program.store_all(
                        self.to.buffer, to + first, self._down(program, source + first, count), count
                    )

    def _down(self, program: Program, start: Offset, count: int) -> list[Vector]:
        parts = math.ceil(count * item_bytes(self.dtype) / VECTOR_BYTES)
        totals = [program.register(self._identity(self.dtype)) for _ in range(parts)]
        with program.nest(self.fold.axes) as point:
            vector = program.load(
                self.source.buffer, start + self.source.at(point) - self.source.offset, count
            )
            for total, terms in zip(totals, self._terms(program, vector), strict=False):
                total.set(self._combine(total.value, terms))
        return [total.value for total in totals]

    def _across(self, program: Program, starts: Sequence[Offset]) -> Vector:
        """The results of several rows, one after another."""
        totals = [program.register(self._identity(self.dtype)) for _ in starts]
        with program.nest([axis for axis in self.fold.axes if axis not in self.run]) as point:
            moved = sum(point[axis] * self.source.stride(axis) for axis in point)
            for first, count in program.chunks(volume(self.kept + self.run), self.lanes):
                for total, start in zip(totals, starts, strict=True):
                    vector = program.load(self.source.buffer, start + moved + first, count)
                    vector = hvx.keep_first(
                        count * item_bytes(self.given), vector, self._identity(self.given)
                    )
                    total.set(self._added(program, total.value, program.let(vector)))
        vectors, unit = [total.value for total in totals], volume(self.kept) * item_bytes(self.dtype)
        for _ in range(int(math.log2(VECTOR_BYTES // unit))):
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [program.let(self._combine(*dealt(program, pair, unit))) for pair in pairs]
        return vectors[0]

    def _added(self, program: Program, total: Vector, vector: Vector) -> Vector:
        if self.dtype == self.given or self.kept:
            return functools.reduce(self._combine, self._terms(program, vector), total)
        if self.given == "int8":
            return hvx.dot(total, hvx.splat(hvx.ONES), vector, is_signed=True)
        return hvx.dot(total, vector, hvx.ONES, is_signed=False)

    def _terms(self, program: Program, vector: Vector) -> list[Vector]:
        return [vector] if self.dtype == self.given else widened(program, vector, self.given == "int8")

    def _combine(self, a: Vector, b: Vector) -> Vector:
        return hvx.lanewise(self.fold.combine, self.dtype, a, b)

    def _identity(self, dtype: str) -> Vector:
        return (hvx.splat_bytes if dtype in BYTES else hvx.splat)(self.fold.identity.value)
