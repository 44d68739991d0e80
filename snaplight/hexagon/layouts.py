"""The blocked layouts of TVM's Hexagon runtime (src/runtime/hexagon/ops in TVM 0.19).

Each layout is one function of `+`, `*`, `//` and `%`, so it takes ints, numpy arrays and TIR expressions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from snaplight.analysis.expressions import flatten
from snaplight.analysis.extents import ceil_div
from snaplight.errors import InputError

Index = Any  # an int, an integer array or a TIR expression

BLOCK_BYTES = 2048  # the size of an activation block, and the alignment of blocks and chunks
BLOCK_HEIGHT = 8  # rows of an activation block
BLOCK_CHANNELS = 32  # channels of an activation block, and inputs and outputs of a weight chunk
CHUNK_HEIGHT, CHUNK_WIDTH = 8, 4  # the most taps in a weight chunk
TAP_ELEMENTS = BLOCK_CHANNELS * BLOCK_CHANNELS


def every_index(shape: Sequence[int]) -> list[Index]:
    return list(np.indices(shape, sparse=True))


@dataclass(frozen=True)
class ActivationLayout:
    """NHWC in blocks of 8 rows, `width` columns and 32 channels."""

    width: int  # columns of a block
    interleave: int  # neighbouring columns that lie side by side within one channel

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self._in_block(BLOCK_HEIGHT, self.width // self.interleave, BLOCK_CHANNELS, self.interleave)

    @property
    def block_elements(self) -> int:
        return math.prod(self.block_shape)

    @property
    def block_extents(self) -> tuple[int, ...]:
        """What a block covers of N, H, W and C."""
        return 1, BLOCK_HEIGHT, self.width, BLOCK_CHANNELS

    def index_map(self, n: Index, h: Index, w: Index, c: Index) -> tuple[Index, ...]:
        """Four indices into the table, then those within the block. Suits `transform_layout`."""
        table = n, h // BLOCK_HEIGHT, w // self.width, c // BLOCK_CHANNELS
        column = w % self.width // self.interleave
        return *table, *self._in_block(h % BLOCK_HEIGHT, column, c % BLOCK_CHANNELS, w % self.interleave)

    def table_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        last = self.index_map(*(size - 1 for size in _four_extents(shape, "NHWC")))
        return tuple(index + 1 for index in last[:4])

    def blocked_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape that `index_map` indexes."""
        return *self.table_shape(shape), *self.block_shape

    def physical_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        """Blocks, and elements a block."""
        return math.prod(self.table_shape(shape)), self.block_elements

    def locate(self, shape: Sequence[int], n: Index, h: Index, w: Index, c: Index) -> tuple[Index, Index]:
        """An element's block, and its offset there."""
        at = self.index_map(n, h, w, c)
        return flatten(at[:4], self.table_shape(shape)), flatten(at[4:], self.block_shape)

    def element_at(self, shape: Sequence[int], block: Index, offset: Index) -> tuple[Index, ...]:
        """The inverse of `locate`. Padding gives indices past the tensor's edge."""
        row, column, channel, *neighbour = _unravelled(offset, self.block_shape)
        within = 0, row, column * self.interleave + sum(neighbour), channel
        parts = zip(_unravelled(block, self.table_shape(shape)), self.block_extents, within, strict=True)
        return tuple(number * extent + inner for number, extent, inner in parts)

    def _in_block(self, row: Index, column: Index, channel: Index, neighbour: Index) -> tuple[Index, ...]:
        return (row, column, channel, neighbour) if self.interleave > 1 else (row, column, channel)


ACTIVATIONS_8BIT = ActivationLayout(width=8, interleave=1)
ACTIVATIONS_16BIT = ActivationLayout(width=4, interleave=2)


def activation_layout(dtype: DTypeLike) -> ActivationLayout:
    layouts = {1: ACTIVATIONS_8BIT, 2: ACTIVATIONS_16BIT}
    if np.dtype(dtype).itemsize not in layouts:
        raise InputError(f"activation blocks hold 8- or 16-bit elements, not {np.dtype(dtype)}")
    return layouts[np.dtype(dtype).itemsize]


@dataclass(frozen=True)
class WeightLayout:
    """16-bit HWIO weights in chunks of 32 inputs, 32 outputs and up to 8 x 4 taps.

    Taps are not padded, so chunks differ in size: the narrow ones come first and the short ones last.
    """

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _four_extents(self.shape, "HWIO"))

    @property
    def table_shape(self) -> tuple[int, ...]:
        steps = CHUNK_HEIGHT, CHUNK_WIDTH, BLOCK_CHANNELS, BLOCK_CHANNELS
        return tuple(map(ceil_div, self.shape, steps))

    @property
    def chunk_count(self) -> int:
        return math.prod(self.table_shape)

    @property
    def chunk_sizes(self) -> list[int]:
        """The elements of each chunk, in table order."""
        chunks = np.ndindex(self.table_shape)
        return [self._height(y) * self._width(x) * TAP_ELEMENTS for y, x, _, _ in chunks]

    def locate(self, y: Index, x: Index, i: Index, o: Index) -> tuple[Index, Index]:
        """A weight's chunk, and its offset there."""
        table = self._chunk_of(y, x, i, o)
        # Columns run from right to left.
        tap = y % CHUNK_HEIGHT * self._width(table[1]) + (self.shape[1] - 1 - x) % CHUNK_WIDTH
        within = tap, i % BLOCK_CHANNELS // 2, o % BLOCK_CHANNELS, i % 2
        offset = flatten(within, (CHUNK_HEIGHT * CHUNK_WIDTH, BLOCK_CHANNELS // 2, BLOCK_CHANNELS, 2))
        return flatten(table, self.table_shape), offset

    def index_map(self, y: Index, x: Index, i: Index, o: Index) -> tuple[Index]:
        """A weight's place when the chunks lie end to end, as `chunkify` leaves them."""
        row, column, *channels = self._chunk_of(y, x, i, o)
        height, width, blocks = self._height(row), self._width(column), self.table_shape[2:]
        left = (column + 1) * CHUNK_WIDTH - self._missing_columns - width
        taps = (row * CHUNK_HEIGHT * self.shape[1] + left * height) * math.prod(blocks)
        taps = taps + flatten(channels, blocks) * height * width
        return (taps * TAP_ELEMENTS + self.locate(y, x, i, o)[1],)

    @property
    def _missing_columns(self) -> int:
        return -self.shape[1] % CHUNK_WIDTH

    def _chunk_of(self, y: Index, x: Index, i: Index, o: Index) -> tuple[Index, ...]:
        column = (x + self._missing_columns) // CHUNK_WIDTH
        return y // CHUNK_HEIGHT, column, i // BLOCK_CHANNELS, o // BLOCK_CHANNELS

    def _height(self, row: Index) -> Index:
        is_last = (row + 1) // self.table_shape[0]
        return CHUNK_HEIGHT - is_last * (-self.shape[0] % CHUNK_HEIGHT)

    def _width(self, column: Index) -> Index:
        is_first = (self.table_shape[1] - column) // self.table_shape[1]
        return CHUNK_WIDTH - is_first * self._missing_columns


def blockize(array: np.ndarray, fill: float = 0) -> np.ndarray:
    """NHWC to (blocks, elements a block). Places past the tensor's edge hold `fill`."""
    layout = activation_layout(array.dtype)
    blocks = np.full(layout.physical_shape(array.shape), fill, array.dtype)
    blocks[layout.locate(array.shape, *every_index(array.shape))] = array
    return blocks


def deblockize(blocks: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The NHWC array of `shape` that `blocks` holds."""
    layout = activation_layout(blocks.dtype)
    physical = layout.physical_shape(shape)
    if blocks.size != math.prod(physical):
        raise InputError(f"a tensor of shape {tuple(shape)} has {physical} blocks, not {blocks.shape}")
    return blocks.reshape(physical)[layout.locate(shape, *every_index(shape))]


def chunk_count(shape: Sequence[int]) -> int:
    """How many chunks HWIO weights of `shape` take."""
    return WeightLayout(tuple(shape)).chunk_count


def chunkify(weights: np.ndarray) -> list[np.ndarray]:
    """16-bit HWIO weights to their chunks, in table order. Channels past the end are zero."""
    if weights.dtype.itemsize != 2:
        raise InputError(f"weight chunks hold 16-bit elements, not {weights.dtype}")
    layout = WeightLayout(weights.shape)
    ends = np.cumsum(layout.chunk_sizes)
    flat = np.zeros(ends[-1], weights.dtype)
    flat[layout.index_map(*every_index(weights.shape))] = weights
    return np.split(flat, ends[:-1])


def _unravelled(position: Index, shape: Sequence[int]) -> list[Index]:
    return [position // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]


def _four_extents(shape: Sequence[int], axes: str) -> tuple[int, ...]:
    if len(shape) != 4 or min(shape) < 1:
        raise InputError(f"expected four positive extents ({axes}), not {tuple(shape)}")
    return tuple(int(size) for size in shape)
