"""The rule for 8-bit depthwise convs and pools, in which channels do not mix."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import s_tir, tirx
from tvm.target import Target

from snaplight.analysis.expressions import Expr, cast, dtype_of, is_constant, variables
from snaplight.analysis.reductions import match_reduction
from snaplight.analysis.stages import Axis, Declined, vars_of, volume
from snaplight.analysis.strides import Access, Point, dense
from snaplight.analysis.windows import IntegerWindow, match_integer_window
from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.instructions import VECTOR_BYTES, WORD_BYTES, WORDS, Vector
from snaplight.schedule_rules.hexagon.base import HexagonRule
from snaplight.schedule_rules.hexagon.hvx.copies import Copy, Dimension, fill_bytes
from snaplight.schedule_rules.hexagon.hvx.epilogues import Epilogue, Parts, TileLanes, output_accesses
from snaplight.schedule_rules.hexagon.hvx.maps import value_at
from snaplight.schedule_rules.hexagon.hvx.planes import Planes, padding_byte, slides_of
from snaplight.schedule_rules.hexagon.hvx.program import Program
from snaplight.schedule_rules.hexagon.hvx.shuffles import transposed, zipped

MOST_TAPS = 256  # all of them are written out
PARTS = range(WORD_BYTES)


@dataclass(frozen=True)
class WindowPlan:
    channels: int  # side by side in a vector; the rest of it is further pixels
    microseconds: None = None

    def __str__(self) -> str:
        return f"{VECTOR_BYTES // self.channels} pixels x {self.channels} channels a vector"


class Window(HexagonRule[IntegerWindow, WindowPlan]):
    """A sum takes four taps at a time, transposed so that each word has one channel's for `vrmpy`."""

    name = "window"

    def match(self, func: tirx.PrimFunc) -> IntegerWindow:
        window = match_integer_window(match_reduction(func))
        output_accesses(window.reduction)
        if volume(window.data.taps) > MOST_TAPS:
            raise Declined("its window is too large to write out")
        return window

    def plan(self, matched: IntegerWindow, target: Target) -> Sequence[WindowPlan]:
        channel = matched.channels[-1]
        if matched.data.access.stride(channel) != 1:
            return [WindowPlan(WORD_BYTES)]
        return [WindowPlan(min(max(1 << (channel.extent - 1).bit_length(), WORD_BYTES), VECTOR_BYTES))]

    def schedule(self, matched: IntegerWindow, plan: WindowPlan) -> s_tir.Schedule:
        program = Program()
        blocks = _Blocks(program, matched, plan.channels)
        inputs, weights = blocks.pack_inputs(), blocks.pack_weights()
        results = blocks.table(
            "results", blocks.planes.vectors * VECTOR_BYTES, dtype_of(blocks.epilogue.to.buffer)
        )
        work = volume([*blocks.axes, *matched.data.taps]) * blocks.planes.vectors * 2
        with program.nest(blocks.axes, work) as point:
            _Block(blocks, point, weights).emit(inputs.moved(point), results.moved(point), work)
        blocks.unpack(results)
        blocks.epilogue.finish()
        return program.schedule(matched.reduction.func)


class _Blocks:
    """The tensors as blocks of `width` channels."""

    def __init__(self, program: Program, window: IntegerWindow, width: int) -> None:
        self.program, self.window, self.width = program, window, width
        *self.outer, self.channel = window.channels
        self.block = Axis.new("block", math.ceil(self.channel.extent / width))
        self.axes = [*self.outer, self.block]
        self.planes = Planes(slides_of(window.data, window.pixels), width)
        self.epilogue = Epilogue(program, window.reduction, window.channels)
        self.flip = window.is_sum and window.data.is_signed
        self.taps = [
            dict(zip(window.data.taps, at, strict=True))
            for at in np.ndindex(*(one.extent for one in window.data.taps))
        ]
        self.words = math.ceil(len(self.taps) / WORD_BYTES)

    def table(self, name: str, each: int, dtype: str) -> Access:
        return Access(self.program.scratch(name, volume(self.axes) * each, dtype), 0, dense(self.axes, each))

    def pack_inputs(self) -> Access:
        data, inputs = self.window.data, self.table("inputs", self.planes.bytes, "uint8")
        whole = replace(
            Copy.between(inputs, data.access, self.outer), flip=self.flip, fill=padding_byte(data, self.flip)
        )
        if data.is_padded:
            fill_bytes(self.program, inputs.buffer, whole.fill)
        for plane in self.planes.copies(whole):
            for copy in self._in_blocks(plane, data.access, inputs):
                copy.emit(self.program)
        return inputs

    def pack_weights(self) -> Access | None:
        """Words of four taps for a block of four channels. Wider blocks repeat to fill a vector a tap."""
        if not (weight := self.window.weight):
            return None
        taps, dtype = self.window.data.taps, dtype_of(weight.element)
        repeats: tuple[Dimension, ...]
        if self.width == WORD_BYTES:
            step = self.words * WORD_BYTES
            table, strides, repeats = self.table("weights", step * self.width, dtype), dense(taps), ()
        else:
            table, step = self.table("weights", len(self.taps) * VECTOR_BYTES, dtype), 1
            strides = dense(taps, VECTOR_BYTES)
            repeats = (Dimension(VECTOR_BYTES // self.width, self.width, 0),)
        whole = Copy.between(
            replace(table, strides={**table.strides, **strides}), weight.access, [*self.outer, *taps]
        )
        for copy in self._in_blocks(
            replace(whole, dimensions=whole.dimensions + repeats), weight.access, table, step
        ):
            copy.emit(self.program)
        return table

    def unpack(self, results: Access) -> None:
        pixels = {axis: stride * self.width for axis, stride in self.planes.strides.items()}
        results, to = replace(results, strides={**results.strides, **pixels}), self.epilogue.to
        for copy in self._in_blocks(
            Copy.between(results, to, [*self.outer, *self.window.pixels]), to, results
        ):
            copy.reversed().emit(self.program)

    def _in_blocks(self, copy: Copy, source: Access, to: Access, step: int = 1) -> list[Copy]:
        channels = Dimension(self.channel.extent, step, source.stride(self.channel))
        return copy.in_blocks(channels, self.width, to.stride(self.block))


class _Block:
    """One block's pixels. Part `n` of a result has bytes `n`, `n + 4` and so on of the inputs."""

    def __init__(self, blocks: _Blocks, point: Point, weights: Access | None) -> None:
        self.blocks, self.program, self.window, self.point = blocks, blocks.program, blocks.window, point
        self._depth = self.program.depth
        self._weights = self._read_weights(weights.moved(point)) if weights else None

    def emit(self, inputs: Access, results: Access, work: float) -> None:
        blocks, program, epilogue = self.blocks, self.program, self.blocks.epilogue
        starts = self._starts() if self.window.is_sum else []
        with program.loop(blocks.planes.vectors, work) as number:
            offsets = (
                inputs.offset + number * VECTOR_BYTES + blocks.planes.tap_offset(tap) for tap in blocks.taps
            )
            if self.window.is_sum:
                totals = self._sums(starts, list(offsets), inputs)
            else:
                totals = [self._extreme([program.load(inputs.buffer, one) for one in offsets])]
            vectors = self._lanes({epilogue.total: totals}).vectors(epilogue.value)
            offset = results.offset + number * VECTOR_BYTES
            program.store_all(results.buffer, offset, zipped(program, vectors, WORD_BYTES), VECTOR_BYTES)

    def _extreme(self, taps: list[Vector]) -> Vector:
        fold, dtype = self.window.reduction.fold, dtype_of(self.blocks.epilogue.total)
        limits = np.iinfo(dtype)
        if not is_constant(fold.identity, limits.min if fold.combine is tirx.Max else limits.max):
            taps = [*taps, hvx.splat_bytes(fold.identity)]
        return self.program.let(functools.reduce(functools.partial(hvx.lanewise, fold.combine, dtype), taps))

    def _sums(self, starts: Parts, offsets: list[Expr], inputs: Access) -> Parts:
        program, weight = self.program, self.window.weight
        totals, plain = starts, [hvx.splat(0)] * WORD_BYTES
        for word in range(self.blocks.words):
            taps = [program.load(inputs.buffer, one) for one in offsets[word * WORD_BYTES :][:WORD_BYTES]]
            columns = transposed(program, taps)
            factors = self._weights[word] if self._weights else [hvx.ONES] * WORD_BYTES
            is_signed = bool(weight and weight.is_signed)
            totals = [program.let(hvx.dot(totals[n], columns[n], factors[n], is_signed)) for n in PARTS]
            plain = [hvx.dot(plain[n], columns[n], hvx.ONES, False) for n in PARTS]
        if not weight or is_constant(weight.zero, 0):
            return totals
        total, data = tirx.Var("total", "int32"), tirx.Var("data", "int32")
        return self._lanes({total: totals, data: plain}).words(total - data * weight.zero)

    def _starts(self) -> Parts:
        """The bias, less the data's zero point times the sum of the centred weights."""
        blocks, weight, count = self.blocks, self.window.weight, len(self.blocks.taps)
        zero, start = self.window.data.zero + 128 * blocks.flip, blocks.epilogue.bias
        if not self._weights or not weight or is_constant(zero, 0):
            return list(map(self.program.let, self._lanes({}).words(start - zero * count)))
        sums, total = [hvx.splat(0)] * WORD_BYTES, tirx.Var("total", "int32")
        for word, factors in enumerate(self._weights):
            ones = hvx.splat(hvx.word([word * WORD_BYTES + n < count for n in PARTS]))
            sums = [self.program.let(hvx.dot(sums[n], ones, factors[n], weight.is_signed)) for n in PARTS]
        return self._lanes({total: sums}).words(start + zero * weight.zero * count - total * zero)

    def _read_weights(self, table: Access) -> list[Parts]:
        program, words = self.program, range(self.blocks.words)
        if self.blocks.width == WORD_BYTES:
            offsets = [[table.offset + (n * len(words) + word) * WORD_BYTES for n in PARTS] for word in words]
            return [[program.word(table.buffer, one) for one in four] for four in offsets]
        taps = [
            program.load(table.buffer, table.offset + n * VECTOR_BYTES) for n in range(len(self.blocks.taps))
        ]
        return [transposed(program, taps[word * WORD_BYTES :][:WORD_BYTES]) for word in words]

    def _lanes(self, held: dict[Expr, Parts]) -> TileLanes:
        return TileLanes(self.program, WORD_BYTES, True, held, self._operand)

    def _operand(self, expr: Expr) -> Parts | None:
        blocks, program = self.blocks, self.program
        if not variables(expr).isdisjoint(vars_of(self.window.pixels)):
            return None

        def at(byte: Expr | int) -> Expr:
            channel = self.point[blocks.block] * blocks.width + byte % blocks.width
            if blocks.channel.extent % blocks.width:
                channel = tirx.min(channel, blocks.channel.extent - 1)
            return cast(value_at(expr, {**self.point, blocks.channel: channel}), "int32")

        with program.hoisted(self._depth):
            if blocks.width == WORD_BYTES or blocks.channel.var not in variables(expr):
                return [program.let(at(n)) for n in PARTS]
            table = blocks.table("operand", VECTOR_BYTES, "int32").moved(self.point)
            with program.loop(WORDS) as lane:
                for n in PARTS:
                    program.write(table.buffer, table.offset + n * WORDS + lane, at(lane * WORD_BYTES + n))
            return [program.load(table.buffer, table.offset + n * WORDS) for n in PARTS]
