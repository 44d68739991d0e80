"""Converters for normalisations."""

import functools

import numpy as np
from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.movements import positions
from snaplight.graph.onnx_import.node import CONTRIB, Converter, Node, constant, dtype_of, shape_of
from snaplight.graph.onnx_import.pointwise import in_float32, with_wide_halves

CONTRIB_EPSILON = 1e-12


def _normalized(
    node: Node, x: relax.Expr, scale: relax.Expr, bias: relax.Expr | None, centres: bool, epsilon: float
) -> list[relax.Expr]:
    """The result, the mean and the inverse deviation. Relax's norms need a row and an exact scale."""
    x = node.emit(x)
    shape, dtype, epsilon = shape_of(x), dtype_of(x), node.attrs.get("epsilon", epsilon)
    axes = list(range(node.axis(-1, len(shape)), len(shape)))
    wide = op.astype(x, "float32") if dtype == "float16" else x
    mean = node.emit(op.mean(wide, axes, keepdims=True))
    centred = node.emit(op.subtract(wide, mean) if centres else wide)
    variance = op.mean(op.multiply(centred, centred), axes, keepdims=True)
    inverse = node.emit(op.rsqrt(op.add(variance, relax.const(epsilon, dtype_of(mean)))))
    given = [one for one in (scale, bias) if one is not None]
    if axes[0] == 0 or any((shape_of(one), dtype_of(one)) != (shape[axes[0] :], dtype) for one in given):
        y = op.multiply(op.astype(op.multiply(centred, inverse), dtype_of(scale)), scale)
    elif centres:
        shift = constant(np.zeros(shape_of(scale), dtype)) if bias is None else bias
        return [op.nn.layer_norm(x, scale, shift, axes, epsilon), mean, inverse]
    else:
        y = op.nn.rms_norm(x, scale, axes, epsilon)
    return [y if bias is None else op.add(y, bias), mean, inverse]


def _layer_norm(node: Node) -> relax.Expr:
    """TVM returns zeros for the statistics, and takes the axes from the shape of the scale."""
    return relax.Tuple(_normalized(node, node.input(0), node.input(1), node.input(2), True, 1e-5))


def _rms_norm(node: Node) -> relax.Expr:
    y, _, inverse = _normalized(node, node.input(0), node.input(1), None, False, 1e-5)
    return relax.Tuple([y, inverse])


def _skip_norm(node: Node, centres: bool) -> relax.Expr:
    x, shift, bias = node.input(0), node.input(3) if centres else None, node.input(4 if centres else 3)
    total = node.emit(op.add(x if bias is None else op.add(x, bias), node.input(1)))
    return relax.Tuple([*_normalized(node, total, node.input(2), shift, centres, CONTRIB_EPSILON), total])


def _embed_norm(node: Node) -> relax.Expr:
    words, segments, word_table, place_table, segment_table, scale, shift, mask, places = map(
        node.input, range(9)
    )
    batch, length = shape_of(words)
    if places is None and length > shape_of(place_table)[0]:
        raise ValueError(f"{length} positions are more than the table has")
    pairs = [(word_table, words), (place_table, positions(node, 0, length) if places is None else places)]
    pairs += [] if segments is None else [(segment_table, segments)]
    total = node.emit(functools.reduce(op.add, (op.take(*pair, 0, mode="wrap") for pair in pairs)))
    if mask is None:
        lengths = node.compute("zeros", [batch], lambda at: at[0].astype("int32") * 0)
    else:
        lengths = op.sum(mask, 1)
    return relax.Tuple([_normalized(node, total, scale, shift, True, CONTRIB_EPSILON)[0], lengths, total])


def _lp_norm(node: Node) -> relax.Expr:
    x, axis = node.input(0), node.attrs.get("axis", -1)
    if node.attrs.get("p", 2) == 1:
        norm = op.sum(op.abs(x), axis, keepdims=True)
    else:
        norm = op.sqrt(op.sum(op.multiply(x, x), axis, keepdims=True))
    return op.where(op.equal(norm, relax.const(0, dtype_of(x))), x, op.divide(x, norm))


def _mean_variance_norm(node: Node) -> relax.Expr:
    """TVM subtracts two squares for the variance, and has no epsilon."""
    x, axes = op.astype(node.input(0), "float32"), list(node.attrs.get("axes", (0, 2, 3))) or None
    centred = node.emit(op.subtract(x, op.mean(x, axes, keepdims=True)))
    deviation = op.sqrt(op.mean(op.multiply(centred, centred), axes, keepdims=True))
    y = op.divide(centred, op.add(deviation, relax.const(node.attrs.get("epsilon", 1e-9), "float32")))
    return op.astype(y, dtype_of(node.input(0)))


def _batch_norm(node: Node) -> relax.Expr:
    node.only_with(training_mode=0)
    if node.opset < 14 and node.outputs > 1:
        raise ValueError("training mode, which its outputs of statistics ask for, is not supported")
    return node.convert_with_tvm()[0]


def _lrn(node: Node) -> relax.Expr:
    """TVM centres the window, and would give a channel too many."""
    if node.attrs["size"] % 2 == 0:
        raise ValueError("an even 'size' is not supported")
    return in_float32(node)


NORMS: dict[str, Converter] = {
    # In float16, a small epsilon would be zero.
    "BatchNormalization": with_wide_halves(_batch_norm),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), with_wide_halves(Node.convert_with_tvm)),
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "LRN": _lrn,
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,
    f"{CONTRIB}.EmbedLayerNormalization": _embed_norm,
    f"{CONTRIB}.SkipLayerNormalization": functools.partial(_skip_norm, centres=True),
    f"{CONTRIB}.SkipSimplifiedLayerNormalization": functools.partial(_skip_norm, centres=False),
}
