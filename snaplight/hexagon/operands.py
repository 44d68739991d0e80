"""Float16 and 8-bit tensors behind pointer tables, as operands for TOPI's convs or for any other compute."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import te

from snaplight.analysis.expressions import Expr
from snaplight.analysis.extents import ceil_div
from snaplight.analysis.windows import BYTES
from snaplight.errors import InputError
from snaplight.hexagon.blocks import from_blocks
from snaplight.hexagon.halves import half_of
from snaplight.hexagon.layouts import ACTIVATIONS_16BIT, BLOCK_CHANNELS, WeightLayout
from snaplight.hexagon.pointers import byte_at, word_at
from snaplight.hexagon.tensors import DiscontiguousTensor, RowMajor


class TableOperand:
    """`tensor` has the logical shape, NHWC or HWIO, and `params` go into the function's parameters.

    The kernel reads only the table. The storage is a parameter so that the launcher loads it.
    """

    def __init__(self, name: str, like: DiscontiguousTensor) -> None:
        if like.dtype.name not in ("float16", *BYTES) or isinstance(like.layout, RowMajor):
            raise InputError(f"operand {name!r} must be float16 or 8-bit activation blocks, or weight chunks")
        self._like = like
        self._table = te.placeholder(like.physical_shape[:1], "uint32", name)
        self._storage = te.placeholder(like.storage.data.shape, "uint8", f"{name}_storage")
        self.params = [self._table, self._storage]
        self.tables = {name: self._storage.name}  # for `Model.run`
        if isinstance(like.layout, WeightLayout):
            self.tensor = _weights(self._table, like.layout)
        elif like.dtype.name in BYTES:
            self.tensor = from_blocks(_byte_blocks(self._table, like), like.shape)
        else:
            self.tensor = _activations(self._table, like.shape)

    def inputs(self, tensor: DiscontiguousTensor) -> dict[str, np.ndarray]:
        """What to pass for `params`. The blocks may lie elsewhere than those that it was made with."""
        like = self._like
        if (tensor.shape, tensor.dtype, tensor.layout) != (like.shape, like.dtype, like.layout):
            raise InputError(f"operand {self._table.name!r} takes {like.dtype}{like.shape} in {like.layout}")
        return {self._table.name: tensor.offset_table, self._storage.name: tensor.storage.data}


def _activations(table: te.Tensor, shape: Sequence[int]) -> te.Tensor:
    def element(n: Expr, h: Expr, w: Expr, c: Expr) -> Expr:
        block, offset = ACTIVATIONS_16BIT.locate(shape, n, h, w // 2 * 2, c)
        return half_of(word_at(table[block], offset // 2), w % 2)

    whole = te.compute(_in_whole_blocks(shape), element, f"{table.name}_blocks")
    return te.compute(shape, lambda *at: whole[at], f"{table.name}_nhwc")


def _byte_blocks(table: te.Tensor, like: DiscontiguousTensor) -> te.Tensor:
    def element(block: Expr, offset: Expr) -> Expr:
        return byte_at(table[block], offset, like.dtype.name)

    return te.compute(like.physical_shape, element, f"{table.name}_blocks")


def _weights(table: te.Tensor, layout: WeightLayout) -> te.Tensor:
    def word(y: Expr, x: Expr, pair: Expr, o: Expr) -> Expr:
        chunk, offset = layout.locate(y, x, pair * 2, o)
        return word_at(table[chunk], offset // 2)

    height, width, inputs, outputs = _in_whole_blocks(layout.shape)
    words = te.compute((height, width, ceil_div(inputs, 2), outputs), word, f"{table.name}_chunks")
    return te.compute(
        layout.shape, lambda y, x, i, o: half_of(words(y, x, i // 2, o), i % 2), f"{table.name}_hwio"
    )


def _in_whole_blocks(shape: Sequence[int]) -> tuple[int, ...]:
    """With the last axis rounded up, so that each vector comes whole from one block."""
    return *shape[:-1], ceil_div(shape[-1], BLOCK_CHANNELS) * BLOCK_CHANNELS
