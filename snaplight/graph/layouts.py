"""How a tensor's axes are arranged in memory: as the model has them, or packed four channels to a texel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from snaplight.analysis.expressions import Expr, all_of, index
from snaplight.analysis.extents import ceil_div
from snaplight.analysis.reductions import LANES
from snaplight.texture.scopes import LEAST_RANK


@dataclass(frozen=True)
class Layout:
    """The axes of `outer` come first, then four lanes for each axis of `blocked`.

    None in `outer` is an added axis of one element. Lanes past the end of an axis always hold zero.
    """

    shape: tuple[int, ...]
    outer: tuple[int | None, ...]
    blocked: tuple[int, ...] = ()
    folds: int = 1  # how many entries of the first axis lie side by side, as a second axis

    @classmethod
    def activation(cls, shape: tuple[int, ...], channels: int | None) -> Layout:
        """(batch..., slices, height, width, lanes), whether the model has its channels first or last."""
        if channels is None:
            return cls(shape, tuple(range(len(shape))))
        others: list[int | None] = [axis for axis in range(len(shape)) if axis != channels]
        *batch, height, width = [None] * (2 - len(others)) + others
        return cls(shape, (*batch, channels, height, width), (channels,))

    @classmethod
    def weight(
        cls, shape: tuple[int, ...], features: int, channels: int | None = None, batch: Sequence[int] = ()
    ) -> Layout:
        """(output slices, batch..., input slices, taps..., input lanes, output lanes), as it is read."""
        blocked = (features,) if channels is None else (channels, features)
        taps = [axis for axis, extent in enumerate(shape) if axis not in blocked and extent > 1]
        outer = (
            features,
            *(n for n in taps if n in batch),
            *blocked[:-1],
            *(n for n in taps if n not in batch),
        )
        return cls(shape, (None,) * (LEAST_RANK - len(outer) - len(blocked)) + outer, blocked)

    @property
    def channels(self) -> int | None:
        """The axis that fills the lanes of a texel."""
        return self.blocked[-1] if self.blocked else None

    @property
    def physical_shape(self) -> tuple[int, ...]:
        outer = [1 if axis is None else ceil_div(self.shape[axis], self._block(axis)) for axis in self.outer]
        if self.folds > 1:
            outer[:1] = ceil_div(outer[0], self.folds), self.folds
        return (*outer, *[LANES] * len(self.blocked))

    def within(self, side: int) -> Layout:
        """For weights that are only read: folded, if they have more rows than an image's side."""
        return replace(self, folds=ceil_div(self.physical_shape[0], side)) if side else self

    def to_physical(self, indices: Sequence[Expr]) -> list[Expr]:
        outer = [index(0) if axis is None else indices[axis] // self._block(axis) for axis in self.outer]
        if self.folds > 1:
            outer[:1] = outer[0] // self.folds, outer[0] % self.folds
        return outer + [indices[axis] % LANES for axis in self.blocked]

    def to_logical(self, indices: Sequence[Expr]) -> list[Expr]:
        logical = [index(0)] * len(self.shape)
        for axis, value in zip((*self.outer, *self.blocked), indices, strict=True):
            if axis is not None:
                logical[axis] = logical[axis] * LANES + value
        return logical

    def holds(self, logical: Sequence[Expr]) -> Expr | None:
        """The test that tells an element from a padding lane, if there are any."""
        return all_of(logical[axis] < self.shape[axis] for axis in self.blocked if self.shape[axis] % LANES)

    def pack(self, array: np.ndarray, dtype: str) -> np.ndarray:
        array, shape = array.astype(dtype, copy=False), array.shape
        padding = [(0, -extent % self._block(axis)) for axis, extent in enumerate(shape)]
        if self.folds > 1 and (first := self.outer[0]) is not None:
            padding[first] = 0, -shape[first] % (self._block(first) * self.folds)
        if any(after for _, after in padding):
            array = np.pad(array, padding)
        split = [
            n
            for axis, extent in enumerate(array.shape)
            for n in (extent // self._block(axis), self._block(axis))
        ]
        order = [2 * axis for axis in self.outer if axis is not None] + [
            2 * axis + 1 for axis in self.blocked
        ]
        units = [axis for axis in range(len(split)) if axis not in order]
        return array.reshape(split).transpose(units + order).reshape(self.physical_shape)

    def _block(self, axis: int) -> int:
        return LANES if axis in self.blocked else 1
