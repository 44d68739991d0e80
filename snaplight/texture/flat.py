"""Lays the layers of an image array side by side in one plain 2-D image.

Launch plans use these, because OpenCL lets 2-D images of any size share one buffer, and arrays only of one
size share an image. TVM's own runtime allocates nothing but arrays, so `tvm.compile` keeps them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from tvm import ir, tirx

from snaplight.analysis.expressions import Buffer, Expr, index, is_call, rewrite, shape_of
from snaplight.texture.scopes import Extents, image_axes, image_extents

FLAT = "snaplight.flat"  # the attribute of a function whose textures are all flat
WIDE_ROW = 32  # texels; the padding of such a row is a small share of it


class Sheet(NamedTuple):
    """Layers go across, then down. A row in a buffer is padded, so narrow images would waste memory."""

    layer: Extents  # with the number of layers
    down: int
    across: int

    @classmethod
    def of(cls, texture: Buffer, side: int) -> Sheet:
        layer = image_extents(shape_of(texture), texture.scope())
        down = -(-layer.depth // max(1, side // layer.width))
        # A single column spares kernels a division, and gives layers of one row neighbours above and below.
        if (down > 1 or layer.height == 1) and layer.width >= WIDE_ROW and layer.height * layer.depth <= side:
            down = layer.depth
        return cls(layer, down, -(-layer.depth // down))

    @property
    def width(self) -> int:
        return self.layer.width * self.across

    @property
    def height(self) -> int:
        return self.layer.height * self.down

    def arrange(self, array: np.ndarray) -> np.ndarray:
        """A tensor's elements in the order of the sheet's rows."""
        if self.across == 1:
            return array
        layers = array.reshape(self.layer.depth, self.layer.height, -1)
        layers = np.pad(layers, [(0, self.across * self.down - len(layers)), (0, 0), (0, 0)])
        return layers.reshape(self.down, self.across, self.layer.height, -1).swapaxes(1, 2).copy()


def inner_edges(texture: Buffer, side: int) -> set[int]:
    """The tensor axes past whose ends lies another layer, where an array has its border."""
    sheet, axes = Sheet.of(texture, side), image_axes(len(texture.shape), texture.scope())
    return {one[0] for one, count in ((axes.x, sheet.across), (axes.y, sheet.down)) if one and count > 1}


def flatten_layers(body: tirx.Stmt, side: int) -> tirx.Stmt:
    def visit(call: ir.Call) -> Expr:
        if not (is_call(call, "texture2d_load") or is_call(call, "texture2d_store")):
            return call
        image, x, y, layer, *rest = call.args
        sheet = Sheet.of(image.args[0], side)
        if sheet.down > 1:
            y, layer = (
                y + tirx.truncdiv(layer, sheet.across) * sheet.layer.height,
                tirx.truncmod(layer, sheet.across),
            )
        return ir.Call(call.op, [image, x + layer * sheet.layer.width, y, index(0), *rest], ret_ty=call.ty)

    return rewrite(body, ir.Call, visit)


def with_flat_images(source: str) -> str:
    """TVM's code generator knows only arrays, so change the type, and drop the layer from coordinates."""
    source = source.replace("image2d_array_t", "image2d_t").replace("r, coord)\n", "r, (coord).xy)\n")
    for write in ("write_imagef", "write_imageh"):
        if write in source:
            macro = f"#define {write.upper()}(image, coord, texel) {write}(image, (coord).xy, texel)\n"
            source = macro + source.replace(write, write.upper())
    return source
