"""Converters for the operators that take shapes and positions as inputs, which may be symbolic."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from tvm import relax, tirx
from tvm.relax import op

from snaplight.graph.onnx_import.node import (
    Converter,
    Node,
    checked_axis,
    constant,
    dtype_of,
    is_constant,
    shape_expr,
    shape_of,
)
from snaplight.graph.onnx_import.sizes import Size, always, equals, is_fixed, larger, smaller

MOST_STEPS = 1024  # of a loop that is unrolled
PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def reshape(node: Node, x: relax.Expr, shape: Any) -> relax.Expr:
    """One extent may be -1."""
    x, shape = node.emit(x), list(shape)
    count, refusal = math.prod(shape_of(x)), f"a tensor of shape {list(shape_of(x))} cannot become {shape}"
    if shape.count(-1) == 1 and (rest := -math.prod(shape)) != 0:
        shape[shape.index(-1)] = count // rest
    if math.prod(shape) != count or any(isinstance(n, int) and n < 0 for n in shape):
        raise ValueError(refusal if is_fixed([count, *shape]) else f"{refusal} in every run")
    if count == 0:  # To Relax, an extent of 0 means "as before".
        return filled(node, 0, shape, dtype_of(x))
    return node.emit(op.reshape(x, shape_expr(shape)))


def filled(node: Node, value: Any, shape: Sequence[Any], dtype: str) -> relax.Expr:
    return node.emit(op.broadcast_to(constant(np.array(value, dtype)), shape_expr(shape)))


def _reshape(node: Node) -> relax.Expr:
    old, keeps = shape_of(node.input(0)), not node.attrs.get("allowzero")
    return reshape(
        node, node.input(0), [old[i] if keeps and n == 0 else n for i, n in enumerate(node.values(1))]
    )


def _flatten(node: Node) -> relax.Expr:
    shape, axis = shape_of(node.input(0)), node.attrs.get("axis", 1)
    axis = axis if axis == len(shape) else node.axis(1)
    return reshape(node, node.input(0), [math.prod(shape[:axis]), math.prod(shape[axis:])])


def _squeeze(node: Node) -> relax.Expr:
    shape = shape_of(node.input(0))
    axes = node.axes()
    if not axes and node.input(1) is None:
        axes = [axis for axis, extent in enumerate(shape) if equals(extent, 1)]
    for axis in axes:
        if shape[checked_axis(axis, len(shape))] != 1:
            raise ValueError(f"axis {axis} has the extent {shape[axis]}, not 1")
    return op.squeeze(node.input(0), list(axes)) if axes else node.input(0)


def _unsqueeze(node: Node) -> relax.Expr:
    x, axes = node.input(0), node.axes()
    rank = len(shape_of(x)) + len(axes)
    return functools.reduce(op.expand_dims, sorted(checked_axis(axis, rank) for axis in axes), x)


def broadcast(*shapes: Any) -> list[Any]:
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(others := set(extents) - {1}) > 1:
            raise ValueError(f"the shapes {' and '.join(str(list(one)) for one in shapes)} do not broadcast")
        result.append(others.pop() if others else 1)
    return result[::-1]


def _expand(node: Node) -> relax.Expr:
    x = node.input(0)
    shape = broadcast(shape_of(x), [1 if n == -1 else n for n in node.values(1)])
    return x if tuple(shape) == shape_of(x) else op.broadcast_to(x, shape_expr(shape))


def _constant_of_shape(node: Node) -> relax.Expr:
    value = numpy_helper.to_array(node.attrs["value"]) if "value" in node.attrs else np.zeros(1, "float32")
    return op.broadcast_to(constant(value.reshape(())), shape_expr([larger(n, 0) for n in node.values(0)]))


def _range(node: Node) -> relax.Expr:
    [start], [limit], [step], dtype = *map(node.values, range(3)), dtype_of(node.input(0))
    if any(isinstance(one, float) and not one.is_integer() for one in (start, limit, step)):
        raise ValueError("a range of symbolic length must start and step at whole numbers")
    start, limit, step = (one if isinstance(one, Size) else int(one) for one in (start, limit, step))
    count = larger((limit - start + step + (-1 if step > 0 else 1)) // step, 0)
    return node.compute("range", [count], lambda at, a, d: (at[0] * d + a).astype(dtype), start, step)


def positions(node: Node, first: Any, count: Any) -> relax.Expr:
    """As a batch of one."""
    key = ("positions", first, count)
    return node.once(key, lambda: node.compute("positions", [1, count], lambda at, a: at[1] + a, first))


def cut(node: Node, x: relax.Expr, axis: int, start: Any, end: Any, step: int = 1) -> relax.Expr:
    """Of positions that lie within the axis. Backwards, an `end` of -1 includes the first."""
    x = node.emit(x)
    shape = list(shape_of(x))
    if (start, end, step) == (0, shape[axis], 1):
        return x
    if is_fixed([start, end, shape[axis]]):
        # Relax refuses an end before the start, and overflows on a huge step.
        if not (kept := range(start, end, step)):
            start, end, step = 0, 0, 1
        elif abs(step) > shape[axis]:
            start, end, step = kept[0], kept[0] + 1, 1
        return node.emit(
            op.strided_slice(x, [axis], [start], [end if end >= 0 else -shape[axis] - 1], [step])
        )
    shape[axis] = larger(
        (end - start + step - 1) // step if step > 0 else (start - end - step - 1) // -step, 0
    )
    return node.compute(
        "slice", shape, lambda at, x, a: x(*at[:axis], at[axis] * step + a, *at[axis + 1 :]), x, start
    )


def _slice(node: Node) -> relax.Expr:
    x = node.input(0)
    shape = shape_of(x)
    starts, ends, axes = (
        node.attrs.get(name) or node.values(index) for index, name in enumerate(("starts", "ends", "axes"), 1)
    )
    axes = [checked_axis(axis, len(shape)) for axis in axes or range(len(starts))]
    for axis, start, end, step in zip(axes, starts, ends, node.values(4) or [1] * len(axes), strict=True):
        if not (step := int(step)):
            raise ValueError("a step is 0")
        extent, back = shape[axis], int(step < 0)
        start, end = (one + extent if one < 0 else one for one in (start, end))
        start, end = smaller(larger(start, 0), extent - back), smaller(larger(end, -back), extent - back)
        x = cut(node, x, axis, start, end, step)
    return x


def _split(node: Node) -> relax.Expr:
    x, axis = node.input(0), node.axis(0)
    extent, lengths = shape_of(x)[axis], node.attrs.get("split") or node.values(1)
    if not lengths:
        most = (extent + node.outputs - 1) // node.outputs
        lengths = [most] * (node.outputs - 1) + [extent - most * (node.outputs - 1)]
    ends = _ends(extent, lengths)
    if is_fixed(ends) and len(ends) > 1 and all(lengths):
        return op.split(x, ends[:-1], axis)
    return relax.Tuple(pieces(node, x, axis, lengths))


def pieces(node: Node, x: relax.Expr, axis: int, lengths: Sequence[Any]) -> list[relax.Expr]:
    shape = shape_of(x := node.emit(x))
    axis = checked_axis(axis, len(shape))
    pairs = zip(lengths, _ends(shape[axis], lengths), strict=True)
    return [cut(node, x, axis, end - length, end) for length, end in pairs]


def _ends(extent: Any, lengths: Sequence[Any]) -> list[Any]:
    if sum(lengths) != extent or any(length < 0 for length in lengths):
        raise ValueError(f"an axis of extent {extent} does not split into {list(lengths)}")
    return list(itertools.accumulate(lengths))


def concat(node: Node, parts: list[relax.Expr], axis: int) -> relax.Expr:
    parts = list(map(node.emit, parts))
    shapes = list(map(shape_of, parts))
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) > 1:
        raise ValueError(
            f"the shapes {' and '.join(str(list(one)) for one in shapes)} differ off axis {axis}"
        )
    parts = [part for part, shape in zip(parts, shapes, strict=True) if shape[axis] != 0] or parts[:1]
    return node.emit(op.concat(parts, axis) if len(parts) > 1 else parts[0])


def stack(node: Node, parts: list[relax.Expr], axis: int) -> relax.Expr:
    axis = checked_axis(axis, len(shape_of(node.emit(parts[0]))) + 1)
    return concat(node, [op.expand_dims(part, axis) for part in parts], axis)


def unstack(node: Node, x: relax.Expr, axis: int) -> list[relax.Expr]:
    shape = shape_of(x := node.emit(x))
    if (count := int(shape[axis := checked_axis(axis, len(shape))])) > MOST_STEPS:
        raise ValueError(f"more than {MOST_STEPS} steps are not supported")
    return [node.emit(op.squeeze(cut(node, x, axis, n, n + 1), [axis])) for n in range(count)]


def _space_to_depth(node: Node) -> relax.Expr:
    """TVM ignores `mode`."""
    (batch, channels, height, width), side = shape_of(node.input(0)), node.attrs["blocksize"]
    blocks = reshape(node, node.input(0), [batch, channels, height // side, side, width // side, side])
    order = [0, 1, 3, 5, 2, 4] if node.text("mode", "DCR") == "CRD" else [0, 3, 5, 1, 2, 4]
    return reshape(node, op.permute_dims(blocks, order), [batch, -1, height // side, width // side])


def _eye_like(node: Node) -> relax.Expr:
    kind = node.attrs.get("dtype")
    dtype = helper.tensor_dtype_to_np_dtype(kind).name if kind else dtype_of(node.input(0))

    def element(at: tuple[Any, ...]) -> Any:
        return tirx.Select(
            at[1] == at[0] + node.attrs.get("k", 0), tirx.const(1, dtype), tirx.const(0, dtype)
        )

    return node.compute("eye", shape_of(node.input(0)), element)


def _tile(node: Node) -> relax.Expr:
    shape, repeats = shape_of(node.input(0)), node.values(1)

    def element(at: tuple[Any, ...], x: Any) -> Any:
        return x(*(i if count == 1 else i % n for i, n, count in zip(at, x.shape, repeats, strict=True)))

    tiled = [extent * larger(count, 0) for extent, count in zip(shape, repeats, strict=True)]
    return node.compute("tile", tiled, element, node.input(0))


def _trilu(node: Node) -> relax.Expr:
    def element(at: tuple[Any, ...], x: Any, diagonal: Any) -> Any:
        edge = at[-2] + (diagonal(*[0] * diagonal.ndim) if computed else diagonal)
        kept = at[-1] >= edge if node.attrs.get("upper", 1) else at[-1] <= edge
        return tirx.if_then_else(kept, x(*at), tirx.const(0, x.dtype))

    computed = node.input(1) is not None and node.array(1) is None
    [diagonal] = [node.input(1)] if computed else node.values(1) or [0]
    return node.compute("trilu", shape_of(node.input(0)), element, node.input(0), diagonal)


def _pad(node: Node) -> relax.Expr:
    """TVM emits TIR."""
    x, mode = node.input(0), node.text("mode", "constant")
    shape = shape_of(x)
    pads = np.zeros((2, len(shape)), object)
    given = np.array(node.attrs.get("pads") or node.values(1), object)
    pads[:, node.values(3) or slice(None)] = given.reshape(2, -1)
    extents = [n + before + after for n, (before, after) in zip(shape, pads.T, strict=True)]
    if any(isinstance(n, int) and n < 0 for n in extents):
        raise ValueError(f"it removes more than a tensor of shape {list(shape)} has")
    # Relax's own pad holds its value as a float.
    plain = is_fixed(pads.flat) and (
        node.input(2) is None or (is_constant(node.input(2)) and all(float(n) == n for n in node.values(2)))
    )
    cuts = zip(shape, *pads, strict=True)
    if mode != "constant" or (plain and all(always(-min(a, 0) - min(b, 0), n) for n, a, b in cuts)):
        for axis, (before, after) in enumerate(pads.T):
            x = cut(node, x, axis, larger(-before, 0), shape[axis] - larger(-after, 0))
        [value] = (mode == "constant" and node.values(2)) or [node.attrs.get("value", 0)]
        widths = [max(int(pad), 0) for pad in pads.T.flat]
        return op.nn.pad(x, widths, PAD_MODES[mode], float(value)) if any(widths) else x

    def element(at: tuple[Any, ...], x: Any, befores: list[Any], value: Any) -> Any:
        moved = [i - before for i, before in zip(at, befores, strict=True)]
        inside = [tirx.all(moved[n] >= 0, moved[n] < x.shape[n]) for n in padded]
        return tirx.if_then_else(tirx.all(*inside), x(*moved), value(*[0] * value.ndim))

    if not (padded := [axis for axis, pair in enumerate(pads.T.tolist()) if pair != [0, 0]]):
        return x
    value = relax.const(node.attrs.get("value", 0), dtype_of(x)) if node.input(2) is None else node.input(2)
    return node.compute("pad", extents, element, x, pads[0].tolist(), value)


MOVEMENTS: dict[str, Converter] = {
    "Concat": lambda node: concat(node, node.inputs, node.axis(0)),
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
