"""Tensors whose blocks lie anywhere in a storage, and are reached through a table of pointers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import DTypeLike

from snaplight.analysis.expressions import flatten
from snaplight.analysis.extents import ceil_div
from snaplight.errors import InputError
from snaplight.hexagon.layouts import (
    BLOCK_BYTES,
    ActivationLayout,
    Index,
    WeightLayout,
    activation_layout,
    every_index,
)
from snaplight.runtime.hexagon.image import NULL


class OffsetError(InputError):
    """A block cannot lie at the offset that it was given."""


class OverlapError(OffsetError):
    """Two blocks share bytes."""


class AlignmentError(OffsetError):
    """A block does not start at a multiple of the storage's alignment."""


class OutOfRangeError(OffsetError):
    """A block starts before the storage, or ends after it."""


@dataclass(frozen=True)
class RowMajor:
    """The elements in their usual order, cut into blocks."""

    block_elements: int

    def physical_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        if self.block_elements < 1:
            raise InputError(f"a block cannot have {self.block_elements} elements")
        return ceil_div(math.prod(shape), self.block_elements), self.block_elements

    def locate(self, shape: Sequence[int], *indices: Index) -> tuple[Index, Index]:
        return divmod(flatten(indices, shape), self.block_elements)


Layout = RowMajor | ActivationLayout | WeightLayout


class Storage:
    """Bytes that blocks are placed in. On a device the first byte has the same alignment as the blocks."""

    def __init__(self, size: int, alignment: int = BLOCK_BYTES) -> None:
        if size < 0 or alignment < 1 or BLOCK_BYTES % alignment:
            raise InputError(f"a storage needs a size, and an alignment that divides {BLOCK_BYTES} bytes")
        self.data = np.zeros(size, "uint8")
        self.alignment = alignment

    def allocate(
        self, offsets: Sequence[int | None], shape: Sequence[int], dtype: DTypeLike, layout: Layout
    ) -> DiscontiguousTensor:
        """A tensor with a block at each byte offset. It holds whatever the storage held there."""
        return DiscontiguousTensor(self, tuple(offsets), tuple(shape), np.dtype(dtype), layout)


@dataclass(frozen=True, eq=False)
class DiscontiguousTensor:
    """A block whose offset is None has a null pointer: it reads as zero, and drops what is written to it."""

    storage: Storage
    offsets: tuple[int | None, ...]
    shape: tuple[int, ...]  # logical
    dtype: np.dtype
    layout: Layout

    def __post_init__(self) -> None:
        self._check_layout()
        self._check_offsets()

    @property
    def block_sizes(self) -> list[int]:
        """The elements of each block. Only weight chunks differ."""
        if isinstance(self.layout, WeightLayout):
            return self.layout.chunk_sizes
        blocks, elements = self.layout.physical_shape(self.shape)
        return [elements] * blocks

    @property
    def physical_shape(self) -> tuple[int, int]:
        """Blocks, and the elements of the largest."""
        sizes = self.block_sizes
        return len(sizes), max(sizes)

    @property
    def offset_table(self) -> np.ndarray:
        """What the launcher turns into the table of pointers."""
        return np.array([NULL if offset is None else offset for offset in self.offsets], "uint32")

    def numpy(self) -> np.ndarray:
        """A flat copy, of the logical shape."""
        physical = np.zeros(self.physical_shape, self.dtype)
        for number, block in self._blocks():
            physical[number, : block.size] = block
        return physical[self._places()]

    def copy_from(self, source: np.ndarray | DiscontiguousTensor) -> DiscontiguousTensor:
        """Take the values of a tensor in any layout, which may share this storage. Padding becomes zero."""
        self._check_like(source)
        physical = np.zeros(self.physical_shape, self.dtype)
        physical[self._places()] = source.numpy() if isinstance(source, DiscontiguousTensor) else source
        for number, block in self._blocks():
            block[:] = physical[number, : block.size]
        return self

    def copy_to(self, destination: np.ndarray | DiscontiguousTensor) -> None:
        if isinstance(destination, DiscontiguousTensor):
            destination.copy_from(self)
        else:
            self._check_like(destination)
            destination[...] = self.numpy()

    def _places(self) -> tuple[Index, Index]:
        indices = every_index(self.shape)
        if isinstance(self.layout, WeightLayout):
            return self.layout.locate(*indices)
        return self.layout.locate(self.shape, *indices)

    def _spans(self) -> list[tuple[int, int, int]]:
        """The first byte, the end and the number of each block that is there."""
        blocks = enumerate(zip(self.offsets, self.block_sizes, strict=True))
        return [(at, at + size * self.dtype.itemsize, n) for n, (at, size) in blocks if at is not None]

    def _blocks(self) -> list[tuple[int, np.ndarray]]:
        return [(n, self.storage.data[start:end].view(self.dtype)) for start, end, n in self._spans()]

    def _check_like(self, other: np.ndarray | DiscontiguousTensor) -> None:
        if (other.shape, other.dtype) != (self.shape, self.dtype):
            raise InputError(f"cannot copy between {self.dtype}{self.shape} and {other.dtype}{other.shape}")

    def _check_layout(self) -> None:
        if min(self.shape, default=0) < 1:
            raise InputError(f"a discontiguous tensor needs positive extents, not {self.shape}")
        if isinstance(self.layout, WeightLayout):
            suits = self.layout.shape == self.shape and self.dtype.itemsize == 2
        else:
            suits = isinstance(self.layout, RowMajor) or self.layout == activation_layout(self.dtype)
        if not suits:
            raise InputError(f"{self.layout} does not hold {self.dtype}{self.shape}")

    def _check_offsets(self) -> None:
        if len(self.offsets) != len(self.block_sizes):
            raise OffsetError(f"{len(self.block_sizes)} blocks were given {len(self.offsets)} offsets")
        if not all(offset is None or isinstance(offset, Integral) for offset in self.offsets):
            raise OffsetError("an offset is a whole number of bytes, or None")
        # Python's integers, because a sum of numpy's can wrap round into range.
        object.__setattr__(self, "offsets", tuple(at if at is None else int(at) for at in self.offsets))
        least = self.dtype.itemsize if isinstance(self.layout, RowMajor) else BLOCK_BYTES
        alignment, size = max(least, self.storage.alignment), self.storage.data.size
        spans = sorted(self._spans())
        for start, end, number in spans:
            if start < 0 or end > size:
                raise OutOfRangeError(f"block {number} takes bytes {start} to {end} of a storage of {size}")
            if start % alignment:
                raise AlignmentError(f"block {number} is at {start}, not at a multiple of {alignment} bytes")
        for (_, end, first), (start, _, second) in itertools.pairwise(spans):
            if start < end:
                raise OverlapError(f"blocks {first} and {second} overlap at byte {start}")
