"""Converters for convs and pools, where TVM's give wrong numbers or emit TIR that no pass sees into."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from snaplight.analysis.expressions import flatten
from snaplight.graph.onnx_import.folding import tensor_of
from snaplight.graph.onnx_import.movements import MOVEMENTS
from snaplight.graph.onnx_import.node import Converter, Node, dtype_of, shape_of
from snaplight.graph.onnx_import.pointwise import with_wide_halves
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


def _lp_pool(node: Node) -> relax.Expr:
    """TVM scales a mean back to a sum, which is right only for whole windows."""
    node = with_explicit_pads(node)
    return _pooled_powers(_with_ceiling_as_pads(node) if node.attrs.get("ceil_mode") else node)


def _pooled_powers(node: Node) -> relax.Expr:
    """Later passes keep a sum of squares from overflowing float16, but know no higher powers."""
    if node.attrs.get("p", 2) > 2:
        return with_wide_halves(Node.convert_with_tvm)(node)
    return node.convert_with_tvm()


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


WINDOWS: dict[str, Converter] = {
    **dict.fromkeys(("AveragePool", "Conv", "MaxPool"), _windowed),
    "ConvTranspose": _conv_transpose,
    "GlobalLpPool": _pooled_powers,
    "LpPool": _lp_pool,
}
