"""Converters that replace TVM's, where those are missing, give wrong numbers or hide the operator.

Some of TVM's converters emit finished TIR, which no layout or fusion pass can see into.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.movements import broadcast
from snaplight.graph.onnx_import.node import Node, constant, dtype_of, is_constant, shape_of
from snaplight.graph.onnx_import.resize import resize
from snaplight.graph.onnx_import.sizes import is_fixed, require_positive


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
    node = with_explicit_pads(node)
    if node.attrs.get("ceil_mode") and not is_fixed(shape_of(node.input(0))[2:]):
        node = _with_ceiling_as_pads(node)
    result = node.convert_with_tvm()
    for extent in shape_of(result)[2:]:
        require_positive(extent)
    return result


def _with_ceiling_as_pads(node: Node) -> Node:
    """Relax writes the size of such a pool with a condition. No window may start in the padding."""
    spans = _spans(node)
    pads = list(node.attrs.get("pads", [0, 0] * len(spans)))
    if node.attrs.get("count_include_pad") and any(pads):
        raise ValueError("ceil_mode with padding that counts needs a fixed height and width")
    ends = zip(pads[len(spans) :], node.attrs.get("strides", [1] * len(spans)), spans, strict=True)
    pads[len(spans) :] = [min(pad + stride - 1, span - 1) for pad, stride, span in ends]
    return node.with_attrs(pads=pads, ceil_mode=0, count_include_pad=0, auto_pad=b"NOTSET")


def matmul(node: Node, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    """Relax takes it on trust that symbolic extents agree."""
    left, right = shape_of(a := node.emit(a)), shape_of(b := node.emit(b))
    if not left or not right or left[-1] != right[-2:][0]:
        raise ValueError(f"the shapes {list(left)} and {list(right)} cannot be multiplied")
    broadcast(left[:-2], right[:-2])
    return node.emit(op.matmul(a, b))


def _softmax(node: Node) -> relax.Expr:
    """Before opset 13 it flattens the axes from `axis` on. TVM reshapes even where that is one axis."""
    if node.opset < 13 and node.attrs.get("axis", 1) in (-1, len(shape_of(node.input(0))) - 1):
        node = replace(node, opset=13, attrs={"axis": -1})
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


def _clip(node: Node) -> relax.Expr:
    """TVM emits TIR, even for ReLU6."""
    x, bounds = node.input(0), [node.input(1), node.input(2)]
    if node.opset < 11:
        bounds = [
            relax.const(node.attrs[key], dtype_of(x)) if key in node.attrs else None for key in ("min", "max")
        ]
    if "float" in dtype_of(x) and all(bound is not None and is_constant(bound) for bound in bounds):
        low, high = (bound.value.numpy().item() for bound in bounds)
        if -math.inf < low <= high < math.inf:
            return op.clip(x, low, high)
    for limit, bound in zip((op.maximum, op.minimum), bounds, strict=True):
        x = x if bound is None else limit(x, bound)
    return x


def _chain(combine: Callable[..., relax.Expr]) -> Callable[[Node], relax.Expr]:
    """TVM stacks the inputs and reduces them, which is a copy and a reduction for an elementwise job."""
    return lambda node: functools.reduce(combine, node.inputs)


def _mean(node: Node) -> relax.Expr:
    return op.divide(_chain(op.add)(node), relax.const(len(node.inputs), dtype_of(node.input(0))))


def _pow(node: Node) -> relax.Expr:
    """TVM refuses an exponent of another type. A square, as norms export it, needs no `pow` either."""
    base, exponent = node.inputs
    if is_constant(exponent) and not shape_of(exponent) and node.values(1) == [2]:
        return op.multiply(base, base)
    if "float" not in dtype_of(base):
        raise ValueError("powers of integers, other than squares, are not supported")
    if dtype_of(exponent) != dtype_of(base):
        exponent = op.astype(exponent, dtype_of(base))
    return op.power(base, exponent)


def _dropout(node: Node) -> relax.Expr:
    """TVM keeps it as an operator that nothing lowers."""
    if any(node.values(2)):
        raise ValueError("training mode is not supported")
    return node.input(0)


def _cast_like(node: Node) -> relax.Expr:
    """Only the second input's type matters, so a constant stays one."""
    x, dtype = node.input(0), dtype_of(node.input(1))
    return constant(x.value.numpy().astype(dtype)) if is_constant(x) else op.astype(x, dtype)


def _lp_norm(node: Node) -> relax.Expr:
    x, axis = node.input(0), node.attrs.get("axis", -1)
    if node.attrs.get("p", 2) == 1:
        norm = op.sum(op.abs(x), axis, keepdims=True)
    else:
        norm = op.sqrt(op.sum(op.multiply(x, x), axis, keepdims=True))
    return op.where(op.equal(norm, relax.const(0, dtype_of(x))), x, op.divide(x, norm))


def _celu(node: Node) -> relax.Expr:
    x = node.input(0)
    zero, one, alpha = (relax.const(value, dtype_of(x)) for value in (0, 1, node.attrs.get("alpha", 1)))
    below = op.multiply(alpha, op.subtract(op.exp(op.divide(x, alpha)), one))
    return op.add(op.nn.relu(x), op.minimum(below, zero))


def _only_with(**usual: int | bytes) -> Callable[[Node], relax.Expr]:
    """TVM's converter, for an operator that it gets wrong when these attributes have other values."""

    def convert(node: Node) -> relax.Expr:
        node.only_with(**usual)
        return node.convert_with_tvm()

    return convert


def _data_dependent(node: Node) -> relax.Expr:
    """TVM's converter gives the output a static type, although it has one row for each result."""
    raise ValueError("the shape of its output depends on the data")


CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    "AveragePool": _windowed,
    "BatchNormalization": _only_with(training_mode=0),
    "CastLike": _cast_like,
    "Celu": _celu,
    "Clip": _clip,
    "Conv": _windowed,
    "ConvTranspose": _conv_transpose,
    "Dropout": _dropout,
    "IsInf": _only_with(detect_negative=1, detect_positive=1),
    "LpNormalization": _lp_norm,
    "LogSoftmax": _softmax,
    "MatMul": lambda node: matmul(node, *node.inputs),
    "Max": _chain(op.maximum),
    "MaxPool": _windowed,
    "Mean": _mean,
    "Min": _chain(op.minimum),
    "NonMaxSuppression": _data_dependent,
    "Pow": _pow,
    "Resize": resize,
    "RoiAlign": _only_with(mode=b"avg"),
    "Softmax": _softmax,
    "SpaceToDepth": _only_with(mode=b"DCR"),
    "Sum": _chain(op.add),
    "Upsample": resize,
}
