"""Lays out the two factors of an integer product as `vrmpy` reads them, and its results as it makes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from snaplight.analysis.expressions import Expr, dtype_of, index, is_constant
from snaplight.analysis.stages import Axis, volume
from snaplight.analysis.strides import Access, Offset, Point, dense, run_of
from snaplight.analysis.windows import BYTES, IntegerProduct, Operand
from snaplight.hexagon.instructions import VECTOR_BYTES, WORD_BYTES, WORDS
from snaplight.schedule_rules.hexagon.hvx.copies import Copy, Dimension, fill_bytes
from snaplight.schedule_rules.hexagon.hvx.epilogues import Epilogue, output_accesses
from snaplight.schedule_rules.hexagon.hvx.planes import Planes, padding_byte, slides_of
from snaplight.schedule_rules.hexagon.hvx.program import Program


class Operands:
    """One factor is read as unsigned vectors, 32 `lanes` of four channels, and the other a word at a time.

    Both are copied only if they do not lie that way already. `shared` is the point of the shared axes.
    """

    def __init__(self, program: Program, product: IntegerProduct, in_vectors: int, shared: Point) -> None:
        self._program, self.product, self.shared = program, product, dict(shared)
        self.vector, self.scalar = product.operands[in_vectors], product.operands[1 - in_vectors]
        order = output_accesses(product.reduction)[0].stride
        self.lanes, self.rows = (
            sorted(product.own(one), key=order, reverse=True) for one in (self.vector, self.scalar)
        )
        *self._outer, self._channel = product.channels or [Axis.new("channel", 1)]
        self.word = Axis.new("word", math.ceil(self._channel.extent / WORD_BYTES))
        self.channels, self.taps = [*self._outer, self.word], product.operands[0].taps
        self.planes = Planes(slides_of(self.vector, self.lanes), WORD_BYTES)
        # The vectors' zero point, once they are unsigned.
        self.zero = index(self.vector.zero + 128 * self.vector.is_signed)
        self.copies: list[Copy] = []
        self._fills: list[tuple[Access, Expr | int]] = []
        self._vectors, self.scalars = self._pack_vectors(), self._pack_scalars()
        self.epilogue = Epilogue(
            program, product.reduction, [*self.lanes, *product.shared], [*self.rows, *product.shared]
        )
        self.to, self.quad, self.unpacking = self._place_results()

    @property
    def steps(self) -> list[Axis]:
        return [*self.taps, *self.channels]

    @property
    def spare_channels(self) -> int:
        """Terms of a sum that only fill its words. One factor is zero there."""
        return volume(self.steps) * WORD_BYTES - volume(self.product.reduction.fold.axes)

    @property
    def needs_row_sums(self) -> bool:
        return not is_constant(self.zero, 0)

    def pack(self) -> None:
        for packed, byte in self._fills:
            fill_bytes(self._program, packed.buffer, byte)
        for copy in self.copies:
            copy.emit(self._program)

    def load(self, step: Point, lane: Offset, count: int) -> Expr:
        offset = self._vectors.at(step) + self.planes.tap_offset(step) + lane * WORD_BYTES
        return self._program.load(self._vectors.buffer, offset, count * WORD_BYTES)

    @property
    def reads_vectors_in_place(self) -> bool:
        return self._vectors.buffer.same_as(self.vector.access.buffer)

    def _pack_vectors(self) -> Access:
        operand, flip = self.vector, self.vector.is_signed
        source = operand.access.moved(self.shared)
        is_in_words = self._channel.extent == WORD_BYTES and source.stride(self._channel) == 1
        if (
            is_in_words
            and not flip
            and not operand.windows
            and source.follows(self.planes.strides, WORD_BYTES)
        ):
            return source
        others = [*(tap for tap in self.taps if tap not in operand.taps), *self._outer]
        buffer = self._program.scratch("vectors", volume([*others, self.word]) * self.planes.bytes, "uint8")
        packed = Access(buffer, 0, dense([*others, self.word], self.planes.bytes))
        whole = replace(Copy.between(packed, source, others), flip=flip, fill=padding_byte(operand, flip))
        self._add_copies(operand, packed, list(self.planes.copies(whole)))
        return packed

    def _pack_scalars(self) -> Access:
        operand, channel = self.scalar, self._channel
        source = operand.access.moved(self.shared)
        steps = [
            operand.access.offset,
            channel.extent,
            *(n for one, n in source.strides.items() if one is not channel),
        ]
        is_in_words = source.stride(channel) == 1 and not any(n % WORD_BYTES for n in steps)
        summed = self.product.reduction.fold.axes
        is_summable = not self.needs_row_sums or volume(run_of(summed, [source])) >= min(
            volume(summed), WORDS
        )
        source = replace(source, strides={**source.strides, self.word: source.stride(channel) * WORD_BYTES})
        if is_in_words and is_summable and not operand.is_padded:
            return source

        spans = {slide: Axis.new("position", slide.span) for slide in slides_of(operand, self.rows)}
        others = [axis for axis in self.steps if axis not in operand.taps and axis is not self.word]
        layout = [*spans.values(), *sorted([*others, self.word], key=source.stride, reverse=True)]
        strides = dense(layout, WORD_BYTES)
        packed = Access(
            self._program.scratch("scalars", volume(layout) * WORD_BYTES, dtype_of(source.buffer)), 0, strides
        )
        whole = Copy.between(packed, source, others)
        for slide, span in spans.items():
            strides |= {slide.pixel: strides[span] * slide.stride, slide.tap: strides[span] * slide.dilation}
            whole = replace(
                whole,
                to_offset=whole.to_offset + slide.inputs.start * strides[span],
                source_offset=whole.source_offset + slide.inputs.start * slide.step,
                dimensions=(*whole.dimensions, Dimension(len(slide.inputs), strides[span], slide.step)),
            )
        gaps = volume(layout) * WORD_BYTES * (operand.is_padded and not self.spare_channels)
        self._add_copies(
            operand, packed, [replace(whole, fill=padding_byte(operand, False), gaps_within=gaps)]
        )
        return packed

    def _add_copies(self, operand: Operand, packed: Access, copies: Sequence[Copy]) -> None:
        channels = Dimension(self._channel.extent, 1, operand.access.stride(self._channel))
        for copy in copies:
            self.copies += copy.in_blocks(channels, WORD_BYTES, packed.stride(self.word))
        if operand.is_padded or self.spare_channels:
            self._fills.append((packed, copies[0].fill))

    def _place_results(self) -> tuple[Access, Axis | None, list[Copy]]:
        """Where tiles go, the axis of four rows whose bytes alternate there if any, and the copy onwards."""
        to = self.epilogue.to.moved(self.shared)
        is_bytes = dtype_of(to.buffer) in BYTES
        quad = next(
            (one for one in self.rows if is_bytes and (one.extent, to.stride(one)) == (WORD_BYTES, 1)), None
        )
        unit = WORD_BYTES if quad else 1
        has_gaps = self.planes.pixels > volume(self.lanes)  # whose lanes would land on other results
        if to.follows(self.planes.strides, unit) and not has_gaps:
            return to, quad, []
        rows = [axis for axis in self.rows if axis is not quad]
        length = (math.ceil(self.planes.vectors * unit / WORD_BYTES) + 1) * VECTOR_BYTES  # with room to spill
        strides = dense(rows, length) | {axis: n * unit for axis, n in self.planes.strides.items()}
        buffer = self._program.scratch("results", volume(rows) * length, dtype_of(to.buffer))
        results = Access(buffer, 0, strides | ({quad: 1} if quad else {}))
        return results, quad, [Copy.between(to, results, [*self.rows, *self.lanes])]
