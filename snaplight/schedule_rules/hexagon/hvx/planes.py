"""A padded copy of a tensor in which each tap of a window reads consecutive outputs' inputs consecutively."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from snaplight.analysis.expressions import Expr
from snaplight.analysis.stages import Axis
from snaplight.analysis.strides import Offset, Point, dense
from snaplight.analysis.windows import Operand, Slide
from snaplight.hexagon.instructions import VECTOR_BYTES
from snaplight.schedule_rules.hexagon.hvx.copies import Copy, Dimension


class Planes:
    """Pixels are numbered in one run, with gaps where a row is padded. Each holds `unit` bytes, its channels.

    A strided window has one plane for each phase. A row's padding also serves as that of the next row.
    """

    def __init__(self, slides: Sequence[Slide], unit: int) -> None:
        self.slides, self.unit = slides, unit
        pitches = dense(Axis(slide.pixel.var, _pitch(slide)) for slide in slides)
        self.strides = dict(zip((slide.pixel for slide in slides), reversed(pitches.values()), strict=True))
        self.pixels = 1 + sum((axis.extent - 1) * stride for axis, stride in self.strides.items())
        self.vectors = math.ceil(self.pixels * unit / VECTOR_BYTES)
        reach = sum(_reach(slide) * self.strides[slide.pixel] for slide in slides)
        self._plane_bytes = (self.vectors + math.ceil(reach * unit / VECTOR_BYTES)) * VECTOR_BYTES
        self.bytes = self._plane_bytes * math.prod(map(_phases, slides))

    def tap_offset(self, point: Point) -> Offset:
        """In bytes."""
        plane, pixel = 0, 0
        for slide in self.slides:
            moved = point.get(slide.tap, 0) * slide.dilation
            plane = plane * _phases(slide) + moved % slide.stride
            pixel = pixel + moved // slide.stride * self.strides[slide.pixel]
        return plane * self._plane_bytes + pixel * self.unit

    def copies(self, whole: Copy) -> Iterator[Copy]:
        """`whole` for each plane, with the pixels as further dimensions."""
        is_padded = any(slide.is_padded for slide in self.slides)
        for number, phases in enumerate(itertools.product(*(range(_phases(one)) for one in self.slides))):
            to, source, dimensions = whole.to_offset + number * self._plane_bytes, whole.source_offset, []
            for slide, phase in zip(self.slides, phases, strict=True):
                held, stride = _held(slide, phase), self.strides[slide.pixel] * self.unit
                to = to + held.start * stride
                source = source + (held.start * slide.stride + phase) * slide.step
                dimensions.append(Dimension(len(held), stride, slide.stride * slide.step))
            yield replace(
                whole,
                to_offset=to,
                source_offset=source,
                dimensions=(*whole.dimensions, *dimensions),
                gaps_within=self._plane_bytes * is_padded,
            )


def slides_of(operand: Operand, axes: Sequence[Axis]) -> list[Slide]:
    """Along `axes`, after any windows that have only one position."""
    return [*(one for one in operand.windows if one.pixel not in axes), *map(operand.slide, axes)]


def padding_byte(operand: Operand, flip: bool) -> Expr | int:
    return operand.fill + 128 * flip if operand.is_padded else 0


def _reach(slide: Slide) -> int:
    return (slide.tap.extent - 1) * slide.dilation // slide.stride


def _phases(slide: Slide) -> int:
    return min(slide.stride, (slide.tap.extent - 1) * slide.dilation + 1)


def _held(slide: Slide, phase: int) -> range:
    """The places of a phase that are not padding."""
    return range(
        *(math.ceil((end - phase) / slide.stride) for end in (slide.inputs.start, slide.inputs.stop))
    )


def _pitch(slide: Slide) -> int:
    held = [_held(slide, phase) for phase in range(_phases(slide))]
    needed = slide.pixel.extent + _reach(slide)
    return max(slide.pixel.extent, *(one.stop for one in held), needed - min(one.start for one in held))
