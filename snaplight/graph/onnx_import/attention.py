"""Attention as plain operators, in the one form that the compiler fuses."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op

from snaplight.graph.onnx_import.movements import broadcast, reshape
from snaplight.graph.onnx_import.node import Node, dtype_of, shape_of
from snaplight.graph.onnx_import.products import matmul
from snaplight.graph.onnx_import.sizes import always


@dataclass(frozen=True)
class Band:
    """Query `i` stands at `i + offset`, and sees the keys from `left` before that to `right` after it."""

    offset: Any = 0  # a size, or a tensor with one for each of the batch
    left: int | None = None
    right: int | None = None
    lengths: relax.Expr | None = None  # for each of the batch, how many keys are not padding

    @property
    def hides_keys(self) -> bool:
        return any(one is not None for one in (self.left, self.right, self.lengths))

    def may_hide_all(self, queries: Any, keys: Any) -> bool:
        if self.lengths is not None or isinstance(self.offset, relax.Expr):
            return True
        return self.left is not None and not always(queries + self.offset - self.left, keys)

    def shows(self, at: Sequence[Any], offset: Any, lengths: Any) -> Any:
        batch, _, query, key = at
        place = query + (offset(batch).astype("int64") if isinstance(offset, te.Tensor) else offset)
        tests = [] if self.right is None else [key <= place + self.right]
        tests += [] if self.left is None else [key >= place - self.left]
        tests += [] if lengths is None else [key < lengths(batch).astype("int64")]
        return tirx.all(*tests) if tests else tirx.const(True, "bool")


@dataclass(frozen=True)
class Attended:
    output: relax.Expr
    stages: list[relax.Expr]  # the scores when scaled, capped and masked, then the weights


def split_heads(node: Node, x: relax.Expr, heads: int | None) -> relax.Expr:
    """To batch, heads, positions and features, which a tensor of rank 4 has already."""
    shape = shape_of(x := node.emit(x))
    if len(shape) == 4:
        return x
    if len(shape) != 3 or not heads:
        raise ValueError(f"a tensor of shape {list(shape)} cannot be split into {heads or 'unknown'} heads")
    return node.emit(op.permute_dims(reshape(node, x, [*shape[:2], heads, -1]), [0, 2, 1, 3]))


def join_heads(node: Node, x: relax.Expr) -> relax.Expr:
    batch, heads, length, width = shape_of(x)
    return reshape(node, op.permute_dims(x, [0, 2, 1, 3]), [batch, length, heads * width])


def attend(
    node: Node, operands: Sequence[relax.Expr], masks: Sequence[Any], band: Band, zero_if_hidden: bool = False
) -> Attended:
    """Of queries, keys and values with heads. A mask is boolean, or is added, or is None."""
    query, key, value = operands
    (batch, heads, queries, width), (_, groups, keys, _) = shape_of(query), shape_of(key)
    if heads % groups or shape_of(value)[:3] != shape_of(key)[:3]:
        raise ValueError(f"the shapes {', '.join(str(list(shape_of(one))) for one in operands)} do not agree")
    if heads != groups:
        key, value = (op.repeat(one, heads // groups, 1) for one in (key, value))
    dtype, shape = dtype_of(query), [batch, heads, queries, keys]
    masks = [node.emit(mask) for mask in masks if mask is not None]
    if broadcast(shape, *map(shape_of, masks)) != shape:
        raise ValueError(f"a mask is larger than the scores, whose shape is {shape}")
    for tensor in (band.offset, band.lengths):
        if isinstance(tensor, relax.Expr) and shape_of(tensor) != (batch,):
            raise ValueError(f"lengths of shape {list(shape_of(tensor))} do not fit a batch of {batch}")

    scale = relax.const(node.attrs.get("scale") or 1 / math.sqrt(int(width)), dtype)
    scores = scaled = node.emit(op.multiply(matmul(node, query, op.permute_dims(key, [0, 1, 3, 2])), scale))
    if (limit := node.attrs.get("softcap", 0)) > 0:
        cap = relax.const(limit, dtype)
        scores = node.emit(op.multiply(op.tanh(op.divide(scores, cap)), cap))
    capped, hidden = scores, relax.const(-math.inf, dtype)
    for mask in masks:
        scores = node.emit(
            op.where(mask, scores, hidden) if dtype_of(mask) == "bool" else op.add(scores, mask)
        )

    def within_band(at: tuple[Any, ...], scores: Any, *places: Any) -> Any:
        return tirx.if_then_else(band.shows(at, *places), scores(*at), tirx.const(-math.inf, dtype))

    if band.hides_keys:
        scores = node.compute("causal_mask", shape, within_band, scores, band.offset, band.lengths)
    weights = node.emit(op.nn.softmax(scores, -1))
    output = matmul(node, weights, value)
    if zero_if_hidden and (masks or band.may_hide_all(queries, keys)):
        seen = node.once(
            ("seen", *masks, *shape, *vars(band).values()), lambda: _sees_any(node, shape, masks, band)
        )
        output, weights = (node.emit(op.where(seen, one, relax.const(0, dtype))) for one in (output, weights))
    return Attended(output, [scaled, capped, scores, weights])


def _sees_any(node: Node, shape: list[Any], masks: list[relax.Expr], band: Band) -> relax.Expr:
    """For each query, whether some key is left. It reads no score, so the scores need not be stored."""

    def shown(mask: te.Tensor, at: Sequence[Any]) -> Any:
        pairs = zip(at[4 - mask.ndim :], mask.shape, strict=True)
        value = mask(*(0 if isinstance(n, tirx.IntImm) and n.value == 1 else i for i, n in pairs))
        return value if str(mask.dtype) == "bool" else value != tirx.const(-math.inf, mask.dtype)

    def element(at: tuple[Any, ...], masks: list[te.Tensor], keys: Any, *places: Any) -> Any:
        key = te.reduce_axis((0, keys))
        pair = (*at[:3], key.var)
        tests = [band.shows(pair, *places), *(shown(mask, pair) for mask in masks)]
        return te.max(tirx.if_then_else(functools.reduce(tirx.And, tests), 1.0, 0.0), key)

    varies = [shape[0], 1, shape[2], 1] if band.hides_keys else [1] * 4
    rows = [*broadcast(varies, *map(shape_of, masks))[:3], 1]
    found = node.compute("sees_any", rows, element, masks, shape[3], band.offset, band.lengths)
    return op.greater(found, relax.const(0, "float32"))
