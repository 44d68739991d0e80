"""8-bit activation blocks as the inputs and outputs of TE definitions, which the `blocks` rule matches."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import te, tirx

from snaplight.analysis.expressions import Expr, all_of, shape_of
from snaplight.analysis.windows import BYTES
from snaplight.errors import InputError
from snaplight.hexagon.layouts import ACTIVATIONS_8BIT


def from_blocks(blocks: te.Tensor, shape: Sequence[int]) -> te.Tensor:
    """The NHWC tensor of `shape` that `blocks` holds, as `blockize` leaves it."""
    _check_bytes(blocks)
    if shape_of(blocks) != (physical := ACTIVATIONS_8BIT.physical_shape(shape)):
        raise InputError(f"a tensor of shape {tuple(shape)} has {physical} blocks, not {shape_of(blocks)}")
    return te.compute(shape, lambda *at: blocks[ACTIVATIONS_8BIT.locate(shape, *at)], f"{blocks.name}_nhwc")


def to_blocks(tensor: te.Tensor, fill: int = 0) -> te.Tensor:
    """What `blockize` would make of an NHWC tensor."""
    _check_bytes(tensor)
    shape, dtype = shape_of(tensor), str(tensor.dtype)

    def element(block: Expr, offset: Expr) -> Expr:
        at = ACTIVATIONS_8BIT.element_at(shape, block, offset)
        inside = all_of(position < extent for position, extent in zip(at, shape, strict=True))
        return tirx.if_then_else(inside, tensor[at], tirx.const(fill, dtype))

    return te.compute(ACTIVATIONS_8BIT.physical_shape(shape), element, f"{tensor.name}_blocks")


def _check_bytes(tensor: te.Tensor) -> None:
    if str(tensor.dtype) not in BYTES:
        raise InputError(f"tensor {tensor.name!r} must be int8 or uint8, not {tensor.dtype}")
