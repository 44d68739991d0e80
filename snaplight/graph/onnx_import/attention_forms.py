"""Converters for ONNX's Attention, and for onnxruntime's three operators of the kind."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, tirx
from tvm.relax import op

from snaplight.graph.onnx_import.attention import Band, attend, join_heads, split_heads
from snaplight.graph.onnx_import.movements import concat, filled, pieces, positions, reshape, stack, unstack
from snaplight.graph.onnx_import.node import CONTRIB, Converter, Node, dtype_of, shape_of
from snaplight.graph.onnx_import.products import matmul
from snaplight.graph.onnx_import.rotary import angles, rotate
from snaplight.graph.onnx_import.sizes import is_fixed, larger


def _after(node: Node, pasts: Sequence[Any], news: Sequence[relax.Expr]) -> tuple[Any, list[relax.Expr]]:
    """The length of the past, and the keys and values with it."""
    if (pasts[0] is None) != (pasts[1] is None):
        raise ValueError("past keys and past values must be given together")
    if pasts[0] is None:
        return 0, list(news)
    return shape_of(pasts[0])[2], [concat(node, list(pair), 2) for pair in zip(pasts, news, strict=True)]


def _standard(node: Node) -> relax.Expr:
    mask, lengths = node.input(3), node.input(6)
    counts = (node.attrs.get(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads"))
    query, *news = (split_heads(node, x, heads) for x, heads in zip(node.inputs, counts, strict=False))
    offset, presents = _after(node, [node.input(4), node.input(5)], news)
    if lengths is not None:
        queries = shape_of(query)[2]
        offset = node.compute("offsets", shape_of(lengths), lambda at, x, n: x(*at) - n, lengths, queries)
    left, right = (node.attrs.get(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if node.attrs.get("is_causal") else right
    band = Band(offset, None if left < 0 else left, None if right < 0 else right, lengths)
    if mask is not None:
        mask = _lengthened(node, mask, shape_of(presents[0])[2])
        mask = mask if dtype_of(mask) in ("bool", dtype_of(query)) else op.astype(mask, dtype_of(query))
    result = attend(node, [query, *presents], [mask], band, zero_if_hidden=True)
    output = join_heads(node, result.output) if len(shape_of(node.input(0))) == 3 else result.output
    return relax.Tuple([output, *presents, result.stages[node.attrs.get("qk_matmul_output_mode", 0)]])


def _lengthened(node: Node, mask: relax.Expr, keys: Any) -> relax.Expr:
    """The keys past the end of a mask are hidden. Before opset 24, a mask of one key is broadcast."""
    *rows, length = shape_of(mask) or (keys,)
    if length == keys or (length == 1 and node.opset < 24) or length > keys:
        return mask
    hidden = False if dtype_of(mask) == "bool" else -math.inf
    return concat(node, [mask, filled(node, hidden, [*rows, keys - length], dtype_of(mask))], len(rows))


def _padding(node: Node, mask: relax.Expr | None, batch: Any, keys: Any) -> relax.Expr | None:
    """What onnxruntime adds to the scores, given flags for the keys, or their ends and perhaps starts."""
    if mask is None:
        return None
    shape, dtype = shape_of(mask), dtype_of(node.input(0))
    if shape not in ((batch,), (2 * batch,)) and not (len(shape) in (2, 3) and shape[0] in (1, batch)):
        raise ValueError(f"a mask of shape {list(shape)} is not supported")

    def element(at: tuple[Any, ...], mask: Any, batch: Any) -> Any:
        row, _, query, key = at
        if len(shape) > 1:
            shown = mask(row, *[query] * (len(shape) - 2), key) > 0
        else:
            shown = tirx.all(key < mask(row), *([key >= mask(batch + row)] if has_starts else []))
        filler = max(node.attrs.get("mask_filter_value", -10000.0), tirx.min_value(dtype).value)
        return tirx.if_then_else(shown, tirx.const(0, dtype), tirx.const(filler, dtype))

    has_starts = shape != (batch,)
    extents = [batch, 1, 1, keys] if len(shape) == 1 else [shape[0], *[1] * (4 - len(shape)), *shape[1:]]
    key = ("padding", mask, *extents, dtype, node.attrs.get("mask_filter_value"))
    return node.once(key, lambda: node.compute("padding", extents, element, mask, batch))


def _with_padding(
    node: Node, projections: Sequence[relax.Expr], pasts: Sequence[Any], mask: Any, bias: Any
) -> list[relax.Expr]:
    """The output, and the present keys and values."""
    query, *news = (split_heads(node, x, node.attrs["num_heads"]) for x in projections)
    offset, presents = _after(node, pasts, news)
    batch, _, keys, _ = shape_of(presents[0])
    queries, causal = shape_of(query)[2], node.attrs.get("unidirectional")
    if causal and is_fixed([queries, added := keys - offset]) and queries not in (1, added):
        raise ValueError(f"'unidirectional' is not supported for {queries} queries and {added} new keys")
    band = Band(keys - queries, right=0 if causal else None)
    result = attend(node, [query, *presents], [bias, _padding(node, mask, batch, keys)], band)
    return [join_heads(node, result.output), *presents]


def _multi_head(node: Node) -> relax.Expr:
    *projections, bias, mask, added, past_key, past_value = map(node.input, range(8))
    node.only_inputs(8)
    if any(one is None for one in projections):
        raise ValueError("packed queries, keys and values are not supported")
    if bias is not None:  # Keys and values that have heads already have their bias too.
        width = shape_of(projections[0])[-1]
        biases = pieces(node, bias, -1, [width, width, shape_of(bias)[0] - 2 * width])
        pairs = zip(projections, biases, strict=True)
        projections = [op.add(x, own) if len(shape_of(x)) == 3 else x for x, own in pairs]
    return relax.Tuple(_with_padding(node, projections, [past_key, past_value], mask, added))


def _projecting(node: Node) -> relax.Expr:
    x, weights, bias, mask, past, added = map(node.input, range(6))
    node.only_with(do_rotary=0, past_present_share_buffer=0)
    merged = matmul(node, x, weights)
    widths = node.attrs.get("qkv_hidden_sizes") or [shape_of(weights)[1] // 3] * 3
    projections = pieces(node, merged if bias is None else op.add(merged, bias), -1, widths)
    pasts = [None, None] if past is None else unstack(node, past, 0)
    output, *presents = _with_padding(node, projections, pasts, mask, added)
    if node.outputs == 1:
        return output
    return relax.Tuple([output, stack(node, presents, 0)])


def _group_query(node: Node) -> relax.Expr:
    *projections, past_key, past_value, lasts, _, cos, sin, places, added = map(node.input, range(11))
    node.only_inputs(11)
    node.only_with(causal=1, kv_cache_bit_width=0, qk_output=0, sliding_window_cache=0)
    if node.attrs.get("smooth_softmax") == 1:
        raise ValueError("smooth_softmax is not supported")
    counts = [node.attrs[name] for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if projections[1] is None:
        width = shape_of(projections[0])[-1] // sum(counts)
        projections = pieces(node, projections[0], -1, [count * width for count in counts])
    query, key, value = (split_heads(node, x, count) for x, count in zip(projections, counts, strict=True))
    (batch, _, length, _), [total] = shape_of(query), node.values(6)
    offset: Any = 0 if past_key is None else shape_of(past_key)[2]
    lengths = None
    # The total is the length of the longest of the batch, so a batch of one needs no other.
    if not (appends := batch == 1 and total == offset + length):
        total = larger(total, offset)
        lengths = node.emit(
            op.add(op.astype(reshape(node, lasts, [batch]), "int64"), relax.const(1, "int64"))
        )
        offset = node.compute("offsets", [batch], lambda at, x, n: tirx.max(x(*at) - n, 0), lengths, length)
    if node.attrs.get("do_rotary"):
        if places is None and appends:
            places = positions(node, offset, length)
        elif places is None:
            places = node.emit(op.add(positions(node, 0, length), op.expand_dims(offset, 1)))
        tables, interleaved = angles(node, cos, sin, places), node.attrs.get("rotary_interleaved")
        query, key = (rotate(node, one, tables, 1, interleaved) for one in (query, key))
    if appends:
        presents = _after(node, [past_key, past_value], [key, value])[1]
    else:
        presents = [_placed(node, *pair, offset, total) for pair in ((past_key, key), (past_value, value))]
    window = node.attrs.get("local_window_size", -1)
    band = Band(offset, window - 1 if window > 0 else None, 0, lengths)
    result = attend(node, [query, *presents], [added], band, zero_if_hidden=window > 0 and not appends)
    return relax.Tuple([join_heads(node, result.output), *presents])


def _placed(node: Node, past: Any, new: relax.Expr, offsets: relax.Expr, total: Any) -> relax.Expr:
    """For each of the batch, its own length of the past, then the new positions, then zeros."""
    batch, heads, _, width = shape_of(new)
    if past is not None and shape_of(past)[:2] + shape_of(past)[3:] != (batch, heads, width):
        raise ValueError(f"a past of shape {list(shape_of(past))} does not fit {list(shape_of(new))}")

    def element(at: tuple[Any, ...], past: Any, new: Any, offsets: Any) -> Any:
        row, head, place, feature = at
        own = place - offsets(row)
        is_new = tirx.all(own >= 0, own < new.shape[2])
        value = tirx.if_then_else(is_new, new(row, head, own, feature), tirx.const(0, new.dtype))
        return (
            value
            if past is None
            else tirx.if_then_else(tirx.all(own < 0, place < past.shape[2]), past(*at), value)
        )

    return node.compute("present", [batch, heads, total, width], element, past, new, offsets)


ATTENTIONS: dict[str, Converter] = {
    "Attention": _standard,
    f"{CONTRIB}.Attention": _projecting,
    f"{CONTRIB}.GroupQueryAttention": _group_query,
    f"{CONTRIB}.MultiHeadAttention": _multi_head,
}
