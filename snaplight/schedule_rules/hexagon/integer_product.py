"""The rule for 8-bit matmuls, GEMVs and convs: `vrmpy` of a vector by a scalar, two to a packet."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import s_tir, tirx
from tvm.target import Target
from tvm_ffi import StructuralKey

from snaplight.analysis.expressions import Buffer, Expr, cast, index, is_constant, load, variables
from snaplight.analysis.reductions import match_reduction
from snaplight.analysis.stages import Axis, Declined, Fold, vars_of, volume
from snaplight.analysis.strides import Access, Offset, Point
from snaplight.analysis.windows import IntegerProduct, match_integer_product
from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.instructions import WORD_BYTES, WORDS, Vector
from snaplight.records import Data
from snaplight.schedule_rules.hexagon.base import HexagonRule
from snaplight.schedule_rules.hexagon.hvx.epilogues import Parts, TileLanes, output_accesses
from snaplight.schedule_rules.hexagon.hvx.folds import Folding
from snaplight.schedule_rules.hexagon.hvx.maps import Map, value_at
from snaplight.schedule_rules.hexagon.hvx.operands import Operands
from snaplight.schedule_rules.hexagon.hvx.panels import staged_panels
from snaplight.schedule_rules.hexagon.hvx.planes import padding_byte
from snaplight.schedule_rules.hexagon.hvx.program import Program
from snaplight.schedule_rules.hexagon.integer_plan import (
    PRODUCTS_A_PACKET,
    ProductPlan,
    layouts_of,
    plan_product,
    tiled_row,
    with_staging,
)
from snaplight.schedule_rules.hexagon.tiles import tile_start
from snaplight.targets import Hexagon, hexagon_of

LONGEST_UNROLLED = 8  # steps; an innermost loop that is no longer is written out
Place = tuple[Point, int]  # an accumulator's row, and the number of its vector in the tile


class Product(HexagonRule[IntegerProduct, ProductPlan]):
    """Zero points stay out of the inner loop: accumulators start from the terms that they bring."""

    name = "vrmpy"
    knobs = ("in_vectors", "vectors", "rows")

    def match(self, func: tirx.PrimFunc) -> IntegerProduct:
        product = match_integer_product(match_reduction(func))
        output_accesses(product.reduction)
        if not any(map(product.own, product.operands)):
            raise Declined("each factor is used only once")
        return product

    def plan(self, matched: IntegerProduct, target: Target) -> Sequence[ProductPlan]:
        layouts = layouts_of(matched)
        return with_staging(layouts, plan_product(layouts), hexagon_of(target))

    def problem(self, func: tirx.PrimFunc, matched: IntegerProduct) -> Data:
        """In the terms of the layer, so that records outlast a change in how tensors are laid out."""
        slides = [slide for slide in matched.operands[0].windows if slide.tap.extent > 1]
        return {
            "batch": volume(matched.shared),
            "outputs": [volume(matched.own(operand)) for operand in matched.operands],
            "summed_channels": volume(matched.channels),
            "windows": [[one.pixel.extent, one.tap.extent, one.stride, one.dilation] for one in slides],
        }

    def schedule(self, matched: IntegerProduct, plan: ProductPlan) -> s_tir.Schedule:
        program = Program()
        with program.nest(matched.shared) as shared:
            operands = Operands(program, matched, plan.in_vectors, shared)
            operands.pack()
            _Tiles(program, operands, plan).emit()
            for copy in operands.unpacking:
                copy.emit(program)
        operands.epilogue.finish()
        return program.schedule(matched.reduction.func)


class _Tiles:
    def __init__(self, program: Program, operands: Operands, plan: ProductPlan) -> None:
        self.program, self.operands, self.plan = program, operands, plan
        self._depth, self._lane = program.depth, tirx.Var("lane", "int32")
        self._is_wide = False
        self._tables: dict[StructuralKey, Buffer] = {}
        self._start = self._zero_point_terms(operands.epilogue.bias)

    def emit(self) -> None:
        program, planes, width = self.program, self.operands.planes, self.plan.vectors * WORDS
        if not self.plan.staging.in_vtcm:
            for rows, work in self._row_tiles(planes.vectors):
                for lane, count in program.chunks(planes.pixels, width, work):
                    self._tile(rows, lane, count)
            return
        with staged_panels(program, self.operands, self.plan.vectors) as (lane, panel):
            for rows, _ in self._row_tiles(self.plan.vectors):
                self._tile(rows, lane, width, panel)
        if left := planes.pixels % width:
            for rows, _ in self._row_tiles(math.ceil(left / WORDS)):
                self._tile(rows, planes.pixels - left, left)

    def _row_tiles(self, vectors: int) -> Iterator[tuple[list[Point], float]]:
        """A loop over the tiles of rows, and its packets for so many vectors."""
        program, operands, plan = self.program, self.operands, self.plan
        row, size = tiled_row(operands), plan.rows // (WORD_BYTES if operands.quad else 1)
        tile = Axis.new("tile", math.ceil(row.extent / size))
        outer = [axis for axis in operands.rows if axis is not row and axis is not operands.quad]
        work = volume(operands.rows + operands.steps) * vectors / PRODUCTS_A_PACKET
        self._is_wide = volume([*outer, tile]) < min(vectors // plan.vectors, Hexagon.threads)
        with program.nest([*outer, tile], 0 if self._is_wide else work) as point:
            first = tile_start(point[tile], size, row.extent)  # the last may store some results again
            rows: list[Point] = [{**point, row: first + n} for n in range(size)]
            if operands.quad:
                rows = [{**one, operands.quad: n} for one in rows for n in range(WORD_BYTES)]
            yield rows, work

    def _tile(self, rows: list[Point], lane: Offset, count: int, panel: Access | None = None) -> None:
        program, operands, vectors = self.program, self.operands, range(math.ceil(count / WORDS))
        # A last vector moves inwards as a last tile does, and then needs no test in the inner loop.
        overhang = (
            -count % WORDS if operands.reads_vectors_in_place and operands.planes.pixels >= WORDS else 0
        )
        starts = [lane + min(n * WORDS, count - WORDS if overhang else count) for n in vectors]
        totals = [
            [program.register(self._lanes([(row, n)], starts, {}).words(self._start)[0]) for n in vectors]
            for row in rows
        ]
        for step in self._steps():
            if panel:
                loaded = [program.load(panel.buffer, panel.at(step) + n * hvx.VECTOR_BYTES) for n in vectors]
            else:
                loaded = [operands.load(step, start, operands.planes.pixels) for start in starts]
            for row, own in zip(rows, totals, strict=True):
                word = program.word(operands.scalars.buffer, operands.scalars.at({**row, **step}))
                for total, vector in zip(own, loaded, strict=True):
                    total.set(hvx.dot(total.value, vector, word, operands.scalar.is_signed))
        if operands.quad:
            self._store_quads(rows, [[one.value for one in own] for own in totals], starts, count + overhang)
        else:
            for row, own in zip(rows, totals, strict=True):
                self._store_row(row, [one.value for one in own], starts, count + overhang, overhang)

    def _steps(self) -> Iterator[Point]:
        """The longest axis goes innermost, and is written out if it is short.

        LLVM unrolls a loop of odd length with a second exit, which rules out a hardware loop.
        """
        *outer, inner = sorted(self.operands.steps, key=lambda axis: axis.extent)
        looped = inner.extent - inner.extent % 2 if inner.extent > LONGEST_UNROLLED else 0
        with self.program.nest(outer) as step:
            if looped:
                with self.program.loop(looped) as number:
                    yield {**step, inner: number}
            yield from ({**step, inner: n} for n in range(looped, inner.extent))

    def _store_quads(
        self, rows: list[Point], totals: list[list[Vector]], starts: list[Offset], count: int
    ) -> None:
        to = self.operands.to
        for first in range(0, len(rows), WORD_BYTES):
            four = range(first, first + WORD_BYTES)
            for n, start in enumerate(starts):
                (vector,) = self._finished([(rows[k], n) for k in four], starts, [totals[k][n] for k in four])
                offset = to.at(rows[first]) + start * WORD_BYTES
                self.program.store(to.buffer, offset, vector, self._stored(count - n * WORDS) * WORD_BYTES)

    def _store_row(
        self, row: Point, totals: list[Vector], starts: list[Offset], count: int, overhang: int
    ) -> None:
        to, straight = self.operands.to, len(starts) - bool(overhang)
        groups = [range(first, min(first + WORD_BYTES, straight)) for first in range(0, straight, WORD_BYTES)]
        for group in groups + [range(straight, len(starts))] * bool(overhang):
            vectors = self._finished([(row, n) for n in group], starts, [totals[n] for n in group])
            stored = min(self._stored(count - group[0] * WORDS), len(group) * WORDS)
            if self.operands.unpacking and len(vectors) == 1 and not self._is_wide and not overhang:
                stored = hvx.VECTOR_BYTES  # needs no mask, and later lanes overwrite the excess
            self.program.store_all(to.buffer, to.at(row) + starts[group[0]], vectors, stored)

    def _stored(self, lanes: int) -> int:
        """A table of results has room for whole vectors."""
        return lanes + -lanes % WORDS * bool(self.operands.unpacking)

    def _finished(self, places: list[Place], starts: list[Offset], totals: list[Vector]) -> list[Vector]:
        epilogue = self.operands.epilogue
        return self._lanes(places, starts, {epilogue.total: totals}).vectors(epilogue.value)

    def _lanes(self, places: list[Place], starts: list[Offset], held: dict[Expr, Parts]) -> TileLanes:
        operands = self.operands

        def operand(expr: Expr) -> Parts | None:
            used = variables(expr)
            if used.isdisjoint([self._lane, *vars_of(operands.lanes)]):
                return [value_at(expr, {**row, **operands.shared}) for row, _ in places]
            if not used.isdisjoint(vars_of(operands.rows)):
                return None
            # Only the column sums are read by lane number.
            table = getattr(expr, "source", None) if self._lane in used else self._table(expr)
            return None if table is None else [self.program.load(table, starts[n]) for _, n in places]

        return TileLanes(self.program, len(places), operands.quad is not None, held, operand)

    def _table(self, expr: Expr) -> Buffer:
        """An operand that varies along the lanes, as words in their order."""
        if (key := StructuralKey(expr)) not in self._tables:
            planes = self.operands.planes
            self._tables[key] = table = self.program.scratch("operand", planes.pixels, "int32")
            with self.program.hoisted(self._depth):
                to = Access(table, 0, planes.strides)
                Map(to, self.operands.lanes, cast(expr, "int32"), self.operands.shared).emit(self.program)
        return self._tables[key]

    def _zero_point_terms(self, start: Expr) -> Expr:
        """`sum((s - a) * (v - b))` is `sum(s * v) - a * sum(v) - b * sum(s - a)`."""
        operands = self.operands
        scalar, vector, spare = operands.scalar, operands.vector, operands.spare_channels
        if not is_constant(scalar.zero, 0):
            sums = load(self._column_sums(), [self._lane]) - spare * padding_byte(vector, vector.is_signed)
            start = start - sums * scalar.zero
        if operands.needs_row_sums:
            others = (
                spare * padding_byte(scalar, False)
                + volume(operands.product.reduction.fold.axes) * scalar.zero
            )
            start = start - (self._row_sums() - others) * operands.zero
        return start

    def _column_sums(self) -> Buffer:
        program, operands, pixels = self.program, self.operands, self.operands.planes.pixels
        table = program.scratch("column_sums", pixels, "int32")
        work = volume(operands.steps) * operands.planes.vectors
        for lane, count in program.chunks(pixels, WORD_BYTES * WORDS, work):
            totals = {first: program.register(hvx.splat(0)) for first in range(0, count, WORDS)}
            for step in self._steps():
                for first, total in totals.items():
                    vector = operands.load(step, lane + first, count - first)
                    total.set(hvx.dot(total.value, vector, hvx.ONES, False))
            for first, total in totals.items():
                program.store(table, lane + first, total.value)
        return table

    def _row_sums(self) -> Expr:
        operands, part = self.operands, Axis.new("part", WORD_BYTES)
        table = self.program.table("row_sums", operands.rows, "int32")
        source = replace(operands.scalars, strides={**operands.scalars.strides, part: 1})
        fold = Fold((*operands.steps, part), tirx.Add, index(0))
        Folding(table, source, operands.rows, fold).emit(self.program)
        return load(table.buffer, [table.at({axis: axis.var for axis in operands.rows})])
