"""Converters for convs, pools, products and softmax, where TVM's give wrong numbers or hide the operator.

Some of TVM's converters emit finished TIR, which no layout or fusion pass can see into.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from snaplight.analysis.expressions import flatten
from snaplight.graph.onnx_import.folding import tensor_of
from snaplight.graph.onnx_import.movements import MOVEMENTS, broadcast, reshape
from snaplight.graph.onnx_import.node import Node, dtype_of, shape_of
from snaplight.graph.onnx_import.pointwise import log1p
from snaplight.graph.onnx_import.resize import resize
from snaplight.graph.onnx_import.sizes import is_fixed, larger, require_positive


def _spans(node: Node) -> list[int]:
    """The extent of a conv's or pool's window on each spatial axis, dilation included."""
    kernel = node.attrs.get("kernel_shape") or shape_of(node.input(1))[2:]
    dilations = node.attrs.get("dilations", [1] * len(kernel))
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def _with_total_pads(node: Node, totals: list[int]) -> Node:
    upper = node.text("auto_pad", "NOTSET") == "SAME_UPPER"
    before = [total // 2 if upper else total - total // 2 for total in totals]
    after = [total - pad for total, pad in zip(totals, before, strict=True)]
    return node.with_attrs(auto_pad=b"NOTSET", pads=before + after)


def with_explicit_pads(node: Node) -> Node:
    """TVM miscounts `auto_pad` for pools, and makes it a separate TIR function for convs."""
    if node.text("auto_pad", "NOTSET").startswith("SAME"):
        sizes = shape_of(node.input(0))[2:]
        axes = zip(sizes, node.attrs.get("strides", [1] * len(sizes)), _spans(node), strict=True)
        totals = [max(span - (size % stride or stride), 0) for size, stride, span in axes]
        node = _with_total_pads(node, totals).with_attrs(ceil_mode=0)
    return node


def _windowed(node: Node) -> relax.Expr:
    if node.op != "AveragePool" and node.outputs == 1:
        node = _with_padded_input(node)
    node = with_explicit_pads(node)
    if node.attrs.get("ceil_mode") and not is_fixed(shape_of(node.input(0))[2:]):
        node = _with_ceiling_as_pads(node)
    result = node.convert_with_tvm()
    for extent in shape_of(result)[2:]:
        require_positive(extent)
    if node.op == "MaxPool" and node.outputs == 2:
        return relax.Tuple([result := node.emit(result), _places_of(node, result)])
    return result


def _places_of(node: Node, maxima: relax.Expr) -> relax.Expr:
    """Where in the flattened input each window of a pool first has its maximum."""
    node.only_with(storage_order=0)
    kernel = node.attrs["kernel_shape"]
    strides, dilations = (node.attrs.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * len(kernel))

    def element(at: tuple[Any, ...], x: Any, maxima: Any) -> Any:
        taps = [te.reduce_axis((0, size)) for size in kernel]
        spot = [
            *at[:2],
            *(at[n + 2] * strides[n] + tap * dilations[n] - pads[n] for n, tap in enumerate(taps)),
        ]
        inside = tirx.all(*(tirx.all(i >= 0, i < n) for i, n in zip(spot[2:], x.shape[2:], strict=True)))
        none = tirx.max_value("int32")
        place = tirx.if_then_else(x(*spot) == maxima(*at), flatten(spot, x.shape).astype("int32"), none)
        return te.min(tirx.if_then_else(inside, place, none), taps)

    return op.astype(node.compute("places", shape_of(maxima), element, node.input(0), maxima), "int64")


def _with_padded_input(node: Node) -> Node:
    """With a stride, `auto_pad` depends on a symbolic size, and Relax's windows take only fixed padding."""
    x, mode = node.input(0), node.text("auto_pad", "NOTSET")
    sizes, strides = shape_of(x)[2:], node.attrs.get("strides", [1])
    if not mode.startswith("SAME") or is_fixed(sizes) or max(strides) == 1 or "float" not in dtype_of(x):
        return node
    axes = zip(sizes, strides, _spans(node), strict=True)
    totals = [
        larger((size - 1) // stride * stride + span - size, 0) if span > 1 else 0
        for size, stride, span in axes
    ]
    pads = _with_total_pads(node, totals).attrs["pads"]
    widths = tensor_of(node, [0, 0, *pads[: len(sizes)], 0, 0, *pads[len(sizes) :]])
    filler = relax.const(0 if node.op == "Conv" else -math.inf, dtype_of(x))
    padded = node.emit(MOVEMENTS["Pad"](replace(node, inputs=[x, widths, filler], attrs={})))
    return node.with_inputs(padded, *node.inputs[1:]).with_attrs(
        auto_pad=b"NOTSET", pads=[0] * len(pads), ceil_mode=0
    )


def _with_ceiling_as_pads(node: Node) -> Node:
    """Relax writes a symbolic size of such a pool with a condition."""
    spans = _spans(node)
    pads = node.attrs.get("pads", [0, 0] * len(spans))
    befores, afters = list(pads[: len(spans)]), pads[len(spans) :]
    axes = zip(afters, node.attrs.get("strides", [1] * len(spans)), spans, strict=True)
    ends = [min(pad + stride - 1, span - 1) for pad, stride, span in axes]  # No window starts in the padding.
    if node.attrs.get("count_include_pad") and any(pads):
        widths = [0] * 4 + [pad for pair in zip(befores, afters, strict=True) for pad in pair]
        node = node.with_inputs(node.emit(op.nn.pad(node.input(0), widths)))
        befores, ends = [0] * len(spans), [end - pad for end, pad in zip(ends, afters, strict=True)]
    return node.with_attrs(pads=befores + ends, ceil_mode=0, count_include_pad=0, auto_pad=b"NOTSET")


def matmul(node: Node, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    """Relax takes it on trust that symbolic extents agree."""
    left, right = shape_of(a := node.emit(a)), shape_of(b := node.emit(b))
    if not left or not right or left[-1] != right[-2:][0]:
        raise ValueError(f"the shapes {list(left)} and {list(right)} cannot be multiplied")
    broadcast(left[:-2], right[:-2])
    return node.emit(op.matmul(a, b))


def _gemm(node: Node) -> relax.Expr:
    a, b, c = map(node.input, range(3))
    rank = len(shape_of(a))
    if node.attrs.get("transA") and rank > 1:
        a = op.permute_dims(a, [*range(rank - 2), rank - 1, rank - 2])

    def scaled(x: relax.Expr, name: str) -> relax.Expr:
        factor = node.attrs.get(name, 1)
        return x if factor == 1 else op.multiply(x, relax.const(factor, dtype_of(node.input(0))))

    y = matmul(node, scaled(a, "alpha"), op.permute_dims(b, [1, 0]) if node.attrs.get("transB") else b)
    return y if c is None or node.attrs.get("beta") == 0 else op.add(y, scaled(c, "beta"))


def _roi_align(node: Node) -> relax.Expr:
    """TVM does not check which image a region names."""
    node.only_with(mode=b"avg")
    x, regions, images = node.inputs
    images = node.compute("wrap", shape_of(images), lambda at, x, n: x(*at) % n, images, shape_of(x)[0])
    return node.with_inputs(x, regions, images).convert_with_tvm()


def _max_roi_pool(node: Node) -> relax.Expr:
    """As for `_roi_align`."""

    def element(at: tuple[Any, ...], regions: Any, count: Any) -> Any:
        image = (regions(*at).astype("int32") % count).astype(regions.dtype)
        return tirx.if_then_else(at[1] == 0, image, regions(*at))

    x, regions = node.inputs
    return node.with_inputs(
        x, node.compute("wrap", shape_of(regions), element, regions, shape_of(x)[0])
    ).convert_with_tvm()


def _softmax(node: Node) -> relax.Expr:
    """Before opset 13 it flattens the axes from `axis` on. TVM reshapes even where that is one axis."""
    x, axis = node.input(0), node.axis(-1 if node.opset >= 13 else 1)
    shape, flattens = shape_of(x), node.opset < 13 and axis < len(shape_of(x)) - 1
    x = reshape(node, x, [*shape[:axis], -1]) if flattens else x
    y = op.nn.softmax(x, axis) if node.op == "Softmax" else _log_softmax(node, x, axis)
    return reshape(node, y, shape) if flattens else y


def _log_softmax(node: Node, x: relax.Expr, axis: int) -> relax.Expr:
    """The largest term, which is 1, is kept out of the sum, where it would hide the others."""
    wide = "float64" if dtype_of(x) == "float64" else "float32"
    zero, one = relax.const(0, wide), relax.const(1, wide)
    shifted = node.emit(op.subtract(op.astype(x, wide), op.astype(op.max(x, axis, keepdims=True), wide)))
    largest = node.emit(op.equal(shifted, zero))
    ties = op.subtract(op.sum(op.where(largest, one, zero), axis, keepdims=True), one)
    others = op.add(op.sum(op.where(largest, zero, op.exp(shifted)), axis, keepdims=True), ties)
    return op.astype(op.subtract(shifted, log1p(node, others)), dtype_of(x))


def _conv_transpose(node: Node) -> relax.Expr:
    """TVM ignores `output_shape`."""
    if "output_shape" in node.attrs:
        sizes = np.array(shape_of(node.input(0))[2:])
        extra = np.array(node.attrs.get("output_padding", 0))
        full = (sizes - 1) * node.attrs.get("strides", 1) + _spans(node) + extra
        totals = full - node.attrs["output_shape"][-len(sizes) :]
        node = _with_total_pads(node, np.maximum(totals, 0).tolist())
        node = node.with_attrs(output_padding=(extra + np.maximum(-totals, 0)).tolist())
    return node.convert_with_tvm()


def _only_with(**usual: int | bytes) -> Callable[[Node], relax.Expr]:
    """TVM's converter, for an operator that it gets wrong when these attributes have other values."""

    def convert(node: Node) -> relax.Expr:
        node.only_with(**usual)
        return node.convert_with_tvm()

    return convert


def _optional(node: Node) -> relax.Expr:
    if node.input(0) is None:
        raise ValueError("empty optional values are not supported")
    return node.input(0)


def _data_dependent(node: Node) -> relax.Expr:
    """TVM's converters give the output a new variable, or a static type that is too large."""
    raise ValueError("the shape of its output depends on the data")


CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    "AveragePool": _windowed,
    "BatchNormalization": _only_with(training_mode=0),
    "Conv": _windowed,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MaxRoiPool": _max_roi_pool,
    "LogSoftmax": _softmax,
    "MatMul": lambda node: matmul(node, *node.inputs),
    "MaxPool": _windowed,
    **dict.fromkeys(("Compress", "NonMaxSuppression", "NonZero", "Unique"), _data_dependent),
    "Optional": _optional,
    "OptionalHasElement": lambda node: relax.const(node.input(0) is not None, "bool"),
    "Resize": resize,
    "RoiAlign": _roi_align,
    "Softmax": _softmax,
    "Upsample": resize,
}
