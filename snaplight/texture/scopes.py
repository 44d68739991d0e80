"""The texture scopes, and the one definition of how each lays a tensor over an image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

GLOBAL = "global"
TEXTURE = "global.texture"
TEXTURE_WEIGHT = "global.texture-weight"
TEXTURE_NHWC = "global.texture-nhwc"
TEXTURE_SCOPES = (TEXTURE, TEXTURE_WEIGHT, TEXTURE_NHWC)

# Kernels read images as floats, which need not keep the bits of any other type.
TEXEL_DTYPES = ("float16", "float32")
LEAST_RANK = 3  # TVM's runtime cannot allocate an image for less


class ImageAxes(NamedTuple):
    """The tensor axes that are flattened into each image coordinate. The last tensor axis is the lanes."""

    x: range
    y: range
    layer: range

    @property
    def bordered(self) -> set[int]:
        """The axes past whose ends the sampler reads zero. A layer out of range is clamped instead."""
        return {axes[0] for axes in (self.x, self.y) if axes}


class Extents(NamedTuple):
    width: int
    height: int
    depth: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.depth}"


def is_texture(scope: str) -> bool:
    return scope in TEXTURE_SCOPES


def image_axes(rank: int, scope: str) -> ImageAxes:
    row = {TEXTURE: rank - 3, TEXTURE_WEIGHT: 0, TEXTURE_NHWC: 1}[scope]
    return ImageAxes(x=range(row + 1, rank - 1), y=range(row, row + 1), layer=range(row))


def image_extents(shape: Sequence[int], scope: str) -> Extents:
    return Extents(*(math.prod(shape[axis] for axis in axes) for axes in image_axes(len(shape), scope)))
