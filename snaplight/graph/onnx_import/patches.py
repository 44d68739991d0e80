"""Converters for the operators that cut an image into patches, or put one together from them."""

import itertools
import math
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op

from snaplight.analysis.expressions import flatten
from snaplight.graph.onnx_import.movements import reshape
from snaplight.graph.onnx_import.node import Converter, Node, shape_of
from snaplight.graph.onnx_import.products import matmul


def _windows(node: Node, sizes: Any, kernel: Any) -> tuple[list[tuple[int, int, int]], list[Any]]:
    """For each axis, the stride, the dilation and the padding before it; and how many windows it has."""
    strides, dilations = (node.attrs.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0, 0] * len(kernel))
    counts = [
        (size + pads[n] + pads[n + len(kernel)] - (kernel[n] - 1) * dilations[n] - 1) // strides[n] + 1
        for n, size in enumerate(sizes)
    ]
    return list(zip(strides, dilations, pads, strict=False)), counts


def _col2im(node: Node) -> relax.Expr:
    sizes, kernel = node.values(1), [int(size) for size in node.values(2)]
    (batch, rows, columns), (axes, counts) = shape_of(node.input(0)), _windows(node, sizes, kernel)
    if columns != math.prod(counts) or rows % math.prod(kernel):
        raise ValueError(f"{rows} rows of {columns} are not the patches of an image of shape {sizes}")

    def element(at: tuple[Any, ...], x: Any, counts: list[Any]) -> Any:
        taps, cells, tests = [te.reduce_axis((0, size)) for size in kernel], [], []
        for place, tap, (stride, dilation, pad), count in zip(at[2:], taps, axes, counts, strict=True):
            start = place + pad - tap * dilation
            cells.append(start // stride)
            tests += [start >= 0, start % stride == 0, start // stride < count]
        value = x(at[0], at[1] * math.prod(kernel) + flatten(taps, kernel), flatten(cells, counts))
        return te.sum(tirx.if_then_else(tirx.all(*tests), value, tirx.const(0, x.dtype)), taps)

    return node.compute("col2im", [batch, rows // math.prod(kernel), *sizes], element, node.input(0), counts)


def _deform_conv(node: Node) -> relax.Expr:
    """The samples of every window, then a matrix product."""
    x, weights, offsets, bias, mask = map(node.input, range(5))
    (batch, channels, *sizes), (features, _, *kernel) = shape_of(x), shape_of(weights)
    if len(kernel) != 2:
        raise ValueError("only images of two dimensions are supported")
    (axes, counts), taps = _windows(node, sizes, kernel), math.prod(kernel)
    groups, offset_groups = node.attrs.get("group", 1), node.attrs.get("offset_group", 1)
    for given, each in ((offsets, 2), (mask, 1)):
        wanted = [batch, offset_groups * taps * each, *counts]
        if given is not None and (list(shape_of(given)) != wanted or channels % offset_groups):
            raise ValueError(f"offsets or a mask of shape {list(shape_of(given))} are not of shape {wanted}")

    def sample(at: tuple[Any, ...], x: Any, offsets: Any, mask: Any) -> Any:
        image, channel, *tap, row, column = at
        own, neighbours = channel // (channels // offset_groups) * taps + flatten(tap, kernel), []
        for n, (cell, (stride, dilation, pad)) in enumerate(zip((row, column), axes, strict=True)):
            shift = offsets(image, 2 * own + n, row, column)
            first = cell * stride + tap[n] * dilation - pad + tirx.floor(shift).astype("int32")
            fraction = shift - tirx.floor(shift)
            neighbours.append([(first, 1 - fraction), (first + 1, fraction)])
        total = zero = tirx.const(0, x.dtype)
        for (i, a), (j, b) in itertools.product(*neighbours):
            inside = tirx.all(i >= 0, i < x.shape[2], j >= 0, j < x.shape[3])
            total = total + a * b * tirx.if_then_else(inside, x(image, channel, i, j), zero)
        return total if mask is None else total * mask(image, own, row, column)

    samples = node.compute("samples", [batch, channels, *kernel, *counts], sample, x, offsets, mask)
    samples = reshape(node, samples, [batch, groups, -1, math.prod(counts)])
    y = matmul(node, reshape(node, weights, [groups, features // groups, -1]), samples)
    y = reshape(node, y, [batch, features, *counts])
    return y if bias is None else op.add(y, reshape(node, bias, [features, 1, 1]))


PATCHES: dict[str, Converter] = {"Col2Im": _col2im, "DeformConv": _deform_conv}
