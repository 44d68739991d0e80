"""Covers an axis with tiles of one size."""

from __future__ import annotations

from tvm import tirx

from snaplight.analysis.strides import Offset


def tile_start(number: Offset, size: int, extent: int) -> Offset:
    """A last tile that overhangs is moved inwards, so that it needs no tests and stays in whole vectors."""
    return tirx.min(number * size, extent - size) if extent % size else number * size
