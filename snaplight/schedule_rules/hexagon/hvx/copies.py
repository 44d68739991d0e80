"""Copies between layouts with whole vectors: plain runs, rows zipped into one, and rows dealt out of one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from tvm import tirx

from snaplight.analysis.expressions import Buffer, Expr, cast, dtype_of, index, shape_of
from snaplight.analysis.stages import Axis
from snaplight.analysis.strides import Access, Offset
from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.instructions import VECTOR_BYTES, Vector
from snaplight.schedule_rules.hexagon.hvx.program import Program, item_bytes
from snaplight.schedule_rules.hexagon.hvx.shuffles import dealt, zipped
from snaplight.schedule_rules.hexagon.tiles import tile_start

LEAST_RUN = 8  # bytes; fewer move faster through scalar registers
SKIPS = (1, 2, 4)  # how far apart, in units, the units of a row may lie in the source


class Dimension(NamedTuple):
    extent: int
    to: int  # strides, in elements
    source: int


ONE = Dimension(1, 0, 0)


@dataclass(frozen=True)
class Shape:
    """How a copy is done. A unit is a run of elements that is contiguous on both sides."""

    kind: Literal["run", "deal", "zip", "transpose", "scalar"]
    unit: int
    outer: tuple[Dimension, ...]
    along: Dimension = ONE  # units that share a vector in a row
    rows: Dimension = ONE  # that are dealt or zipped together
    width: int = 1  # rows that are zipped, including missing ones


@dataclass(frozen=True, eq=False)
class Copy:
    to: Buffer
    to_offset: Offset
    source: Buffer
    source_offset: Offset
    dimensions: tuple[Dimension, ...]
    flip: bool = False  # signed bytes become unsigned
    fill: Expr | None = None  # the byte that may be written to the unused rows of a zip into words
    gaps_within: int = 0  # it may also be written between rows that are at most this far apart

    @classmethod
    def between(cls, to: Access, source: Access, axes: Iterable[Axis]) -> Copy:
        dimensions = tuple(Dimension(axis.extent, to.stride(axis), source.stride(axis)) for axis in axes)
        return cls(to.buffer, to.offset, source.buffer, source.offset, dimensions)

    def in_blocks(self, axis: Dimension, size: int, block_stride: int) -> list[Copy]:
        """With one more axis, which the destination has in blocks: the whole ones, then the ragged one."""
        blocks, left = divmod(axis.extent, size)
        whole = Dimension(blocks, block_stride, axis.source * size), axis._replace(extent=size)
        ragged = replace(
            self,
            to_offset=self.to_offset + blocks * block_stride,
            source_offset=self.source_offset + blocks * size * axis.source,
            dimensions=(*self.dimensions, axis._replace(extent=left)),
        )
        return [replace(self, dimensions=self.dimensions + whole), ragged]

    def reversed(self) -> Copy:
        dimensions = tuple(Dimension(one.extent, one.source, one.to) for one in self.dimensions)
        return Copy(self.source, self.source_offset, self.to, self.to_offset, dimensions)

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // item_bytes(dtype_of(self.to))

    @cached_property
    def shape(self) -> Shape:
        dimensions = _merged(self.dimensions)
        unit = dimensions.pop().extent if dimensions and dimensions[-1][1:] == (1, 1) else 1
        least = LEAST_RUN * self.lanes // VECTOR_BYTES

        def others(*used: Dimension) -> tuple[Dimension, ...]:
            return tuple(one for one in dimensions if not any(one is taken for taken in used))

        if _is_power_of_two(unit) and unit < self.lanes:
            inner = next((one for one in dimensions if one.to == unit), ONE)
            if unit == 1 and _has_small_matrices(dimensions, self.lanes):
                matrices, along, rows = dimensions[-3:]
                return Shape("transpose", matrices.extent * matrices.to, tuple(dimensions[:-3]), along, rows)
            if inner.source / unit in SKIPS and inner.extent * unit >= least:
                fitting = (
                    one for one in dimensions if one.source == unit and one.extent * unit <= inner.source
                )
                return Shape("deal", unit, others(inner, rows := next(fitting, ONE)), inner, rows)
            for along in others(inner):
                if along.source / unit in SKIPS and along.extent * unit >= least:
                    width = along.to // unit
                    is_full = width == inner.extent or (self.fill is not None and along.to == hvx.WORD_BYTES)
                    if is_full and _is_power_of_two(along.to) and unit < along.to <= self.lanes:
                        return Shape("zip", unit, others(inner, along), along, inner, width)
                    if inner.extent * unit >= self.lanes >= unit and self.lanes <= unit * hvx.WORDS:
                        return Shape("zip", unit, others(inner, along), along, inner, self.lanes // unit)
        return Shape("run" if unit >= least else "scalar", unit, others())

    @property
    def packets(self) -> float:
        """A rough count, to rank plans."""
        if not all(one.extent for one in self.dimensions):
            return 0
        shape = self.shape
        count = math.prod(one.extent for one in shape.outer)
        if shape.kind == "scalar":
            return 2 * count * (1 if _is_power_of_two(shape.unit) else shape.unit)
        if shape.kind == "transpose":
            return count * 8 * shape.unit / self.lanes
        vectors = math.ceil(shape.unit * shape.along.extent / self.lanes) * shape.rows.extent
        return count * (2 + vectors * (2 + math.log2(shape.width) / 2))

    def emit(self, program: Program) -> None:
        if not self.packets:
            return
        if self.shape.kind == "scalar":
            program.finish_vector_stores(self.to)
        *outer, rows = self.shape.outer or [ONE]
        axes = {Axis.new("copy", one.extent): one for one in outer}
        with program.nest(list(axes), self.packets) as point:
            to = sum((point[axis] * one.to for axis, one in axes.items()), self.to_offset)
            source = sum((point[axis] * one.source for axis, one in axes.items()), self.source_offset)
            spilling = self._spilling_rows(rows)
            for first, count, spills in ((0, spilling, True), (spilling, rows.extent - spilling, False)):
                if count:
                    with program.loop(count, 0 if spilling else self.packets) as row:
                        row = row + first
                        _Row(
                            self, program, to + row * rows.to, source + row * rows.source, spills, rows
                        ).emit()

    def _spilling_rows(self, rows: Dimension) -> int:
        """How many rows need no mask, since later rows overwrite the excess of their last vector."""
        shape = self.shape
        span = shape.along.extent * shape.along.to or shape.unit
        is_separate = shape.kind == "zip" and shape.along.to != shape.width * shape.unit
        has_gaps = rows.to <= self.gaps_within and (shape.kind != "deal" or shape.rows is ONE)
        if shape.kind in ("scalar", "transpose") or is_separate or not span % self.lanes:
            return 0
        if rows.to != span and not (has_gaps and rows.to > span):
            return 0
        return max(rows.extent - math.ceil(-span % self.lanes / rows.to), 0)


@dataclass(frozen=True)
class _Row:
    """The part of a copy at one point of its outer dimensions."""

    copy: Copy
    program: Program
    to: Offset
    source: Offset
    spills: bool
    next_row: Dimension

    def emit(self) -> None:
        copy, shape = self.copy, self.copy.shape
        if shape.kind == "scalar":
            self._scalars()
        elif shape.kind == "transpose":
            self._transpose()
        elif shape.kind == "run":
            for start, count in self.program.chunks(shape.unit, copy.lanes, copy.packets * (not shape.outer)):
                if count < copy.lanes <= shape.unit:  # going over some elements again needs no mask
                    start, count = shape.unit - copy.lanes, copy.lanes
                self._store(start, [self._load(start, count)], count)
        else:
            for start, count in self.program.chunks(shape.along.extent, copy.lanes // shape.unit):
                (self._deal if shape.kind == "deal" else self._zip)(start, count)

    def _scalars(self) -> None:
        copy, unit = self.copy, self.copy.shape.unit
        size = unit if _is_power_of_two(unit) else 1
        for start in range(0, unit, size):
            value = self.program.read(copy.source, self.source + start, size)
            if copy.flip:
                value = value ^ tirx.const(-128, "int8").astype(dtype_of(value))
            value = cast(value, dtype_of(copy.to) + f"x{size}" * (size > 1))
            self.program.write(copy.to, self.to + start, value, size)

    def _transpose(self) -> None:
        """Several matrices at a time, by one permutation. Only the last vectors need a mask."""
        copy, program, shape = self.copy, self.program, self.copy.shape
        size = shape.along.extent * shape.rows.extent
        step = copy.lanes // size * size
        order = np.arange(step).reshape(-1, shape.rows.extent, shape.along.extent).swapaxes(1, 2).ravel()
        indices = [index(int(n)) for n in (*order, *range(step, copy.lanes))]

        def move(start: Offset, count: int) -> None:
            vector = hvx.viewed(self._load(start, count), dtype_of(copy.to))
            # LLVM would drop the lanes that a mask hides, and then permute the rest one by one.
            moved = hvx.call("vassign", hvx.viewed(tirx.Shuffle([vector], indices), "int32"))
            program.store(copy.to, self.to + start, moved, count)

        whole = max((shape.unit - copy.lanes) // step + 1, 0)
        if whole:
            with program.loop(whole) as number:
                move(number * step, copy.lanes)
        for start in range(whole * step, shape.unit, step):
            move(start, min(step, shape.unit - start))

    def _deal(self, start: Offset, count: int) -> None:
        shape = self.copy.shape
        rows = self._rows(start * shape.along.source, count, shape.rows.extent)
        for number, row in enumerate(rows):
            self._store(start * shape.unit + number * shape.rows.to, [row], count * shape.unit)

    def _zip(self, start: Offset, count: int) -> None:
        copy, shape = self.copy, self.copy.shape
        along, present = shape.along, min(shape.rows.extent, shape.width)
        with self.program.loop(math.ceil(shape.rows.extent / shape.width)) as number:
            first = tile_start(number, present, shape.rows.extent)
            offsets = (start * along.source + (first + row) * shape.rows.source for row in range(present))
            rows = [self._rows(offset, count, 1)[0] for offset in offsets]
            rows += [hvx.splat_bytes(copy.fill) for _ in range(shape.width - present)]
            vectors = zipped(self.program, rows, shape.unit * VECTOR_BYTES // copy.lanes)
            if along.to == shape.width * shape.unit:
                self._store(start * along.to, vectors, count * along.to)
            else:
                for n in range(count):
                    self._store((start + n) * along.to + first * shape.unit, [vectors[n]], copy.lanes)

    def _rows(self, offset: Offset, count: int, wanted: int) -> list[Vector]:
        """The first of the rows whose `count` units alternate in the source."""
        shape, lanes = self.copy.shape, self.copy.lanes
        total = (count - 1) * shape.along.source + wanted * shape.unit
        vectors = [self._load(offset + start, total - start) for start in range(0, total, lanes)]
        vectors += vectors[-1:] * (shape.along.source // shape.unit - len(vectors))
        return dealt(self.program, vectors, shape.unit * VECTOR_BYTES // lanes)[:wanted]

    def _load(self, offset: Offset, count: int) -> Vector:
        vector = self.program.load(self.copy.source, self.source + offset, count)
        return hvx.flipped(vector) if self.copy.flip else vector

    def _store(self, offset: Offset, vectors: Sequence[Vector], count: int) -> None:
        copy, shape = self.copy, self.copy.shape
        is_dense = self.next_row.to == (shape.along.extent * shape.along.to or shape.unit)
        for start, vector in zip(range(0, count, copy.lanes), vectors, strict=False):
            left = count - start
            if self.spills and not is_dense:
                vector = hvx.keep_first(left, vector, hvx.splat_bytes(copy.fill))
            self.program.store(copy.to, self.to + offset + start, vector, copy.lanes if self.spills else left)


def fill_bytes(program: Program, buffer: Buffer, value: Expr | int) -> None:
    size, vector = math.prod(shape_of(buffer)), program.let(hvx.splat_bytes(value))
    for start, count in program.chunks(size, VECTOR_BYTES):
        program.store(buffer, start, vector, count)


def _merged(dimensions: Iterable[Dimension]) -> list[Dimension]:
    """In the destination's order, with neighbours joined where both sides allow."""
    merged: list[Dimension] = []
    for one in sorted((one for one in dimensions if one.extent > 1), key=lambda one: -one.to):
        if merged and merged[-1][1:] == (one.to * one.extent, one.source * one.extent):
            one = one._replace(extent=one.extent * merged.pop().extent)
        merged.append(one)
    return merged


def _has_small_matrices(dimensions: Sequence[Dimension], lanes: int) -> bool:
    """Whether it transposes matrices that lie end to end and fit a vector, as in a filter."""
    if len(dimensions) < 3:
        return False
    matrices, along, rows = dimensions[-3:]
    size = along.extent * rows.extent
    strides = [one[1:] for one in (matrices, along, rows)]
    return size <= lanes and strides == [(size, size), (rows.extent, 1), (1, along.extent)]


def _is_power_of_two(number: int) -> bool:
    return number > 0 and not number & (number - 1)
