"""ONNX's Resize.

TVM's converter assumes that the spatial axes come last, ignores `axes`, `antialias` and
`keep_aspect_ratio_policy`, refuses the empty `scales` of opset 11, and samples at the ratio of the sizes
where ONNX samples at the given scale. Here Relax's own resize takes the usual cases, and gathers the rest.
"""

import functools
import math
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.node import Node, constant, dtype_of, shape_of
from snaplight.graph.onnx_import.sizes import is_fixed
from snaplight.graph.onnx_import.symbolic_resize import resize_symbolic_axis

RELAX_COORDINATES = (
    "half_pixel",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
    "tf_half_pixel_for_nn",
)
SPATIAL_AXES = {"NCHW": (2, 3), "NHWC": (1, 2)}


def resize(node: Node) -> relax.Expr:
    if node.opset < 11:
        return _old_resize(node)
    if _coordinates(node) == "tf_crop_and_resize":
        raise ValueError("tf_crop_and_resize is not supported")
    x = node.input(0)
    if "int" in dtype_of(x) and node.text("mode", "nearest") != "nearest":
        return _interpolated_integers(node)
    shape = shape_of(x)
    targets = node.values(3) or node.values(2)
    axes = [axis % len(shape) for axis in node.attrs.get("axes", range(len(shape)))]
    stays = (shape[axis] if node.values(3) else 1 for axis in axes)
    wanted = {axis: one for axis, one, same in zip(axes, targets, stays, strict=True) if one != same}
    if not is_fixed([*wanted.values(), *(shape[axis] for axis in wanted)]):
        for axis, target in wanted.items():
            x = resize_symbolic_axis(node, x, axis, target)
        return x
    sizes, scales = _sizes_and_scales(node, shape)
    changed = [axis for axis, scale in enumerate(scales) if scale != 1]
    for layout, pair in SPATIAL_AXES.items():
        if (
            len(shape) == 4
            and set() < set(changed) <= set(pair)
            and is_fixed(sizes[axis] for axis in pair)
            and all(_relax_agrees(node, shape[axis], sizes[axis], scales[axis]) for axis in pair)
        ):
            return _relax_resize(node, [sizes[axis] for axis in pair], layout)
    for axis in changed:
        if _coordinates(node) == "tf_half_pixel_for_nn":  # which ONNX's reference lacks
            x = resize_symbolic_axis(node, x, axis, wanted[axis])
        else:
            weights = _weights(node, shape[axis], sizes[axis], scales[axis])
            x = node.builder.normalize(_resample(x, axis, weights))
    return x


def _interpolated_integers(node: Node) -> relax.Expr:
    """ONNX does not say how they round. onnxruntime cuts off the fractions of plain linear samples."""
    dtype, wide = dtype_of(node.input(0)), node.emit(op.astype(node.input(0), "float32"))
    y = resize(node.with_inputs(wide, *node.inputs[1:]))
    if node.text("mode", "nearest") == "cubic" or node.attrs.get("antialias"):
        y = op.clip(op.round(y), float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    return op.astype(y, dtype)


def _old_resize(node: Node) -> relax.Expr:
    """Upsample and the first Resize have one way to sample, which rounds up where an axis shrinks."""
    x, scales = node.input(0), np.array(node.attrs.get("scales") or node.values(1), np.float32)
    attrs = {"mode": node.attrs.get("mode", b"nearest"), "coordinate_transformation_mode": b"asymmetric"}
    for factors, way in ((np.minimum(scales, 1), b"ceil"), (np.maximum(scales, 1), b"floor")):
        newer = replace(node, op="Resize", inputs=[x, None, constant(factors)], attrs=attrs, opset=11)
        x = node.emit(resize(newer.with_attrs(nearest_mode=way)))
    return x


def _coordinates(node: Node) -> str:
    return node.text("coordinate_transformation_mode", "half_pixel")


def _sizes_and_scales(node: Node, shape: tuple[int, ...]) -> tuple[list[int], list[float]]:
    axes = node.attrs.get("axes", range(len(shape)))
    sizes, scales = list(shape), [1.0] * len(shape)
    if not node.values(3):
        for axis, scale in zip(axes, node.values(2), strict=True):
            if scale != 1:
                sizes[axis], scales[axis] = int(np.float32(scale) * np.float32(shape[axis])), scale
        return sizes, scales
    pairs = zip(axes, node.values(3), strict=True)
    ratios = [1.0 if size == shape[axis] else size / shape[axis] for axis, size in pairs]
    policy = node.text("keep_aspect_ratio_policy", "stretch")
    for axis, ratio in zip(axes, ratios, strict=True):
        scales[axis] = {"stretch": ratio, "not_larger": min(ratios), "not_smaller": max(ratios)}[policy]
        if scales[axis] != 1:
            sizes[axis] = int(scales[axis] * int(shape[axis]) + 0.5)
    return sizes, scales


def _relax_agrees(node: Node, extent: int, size: int, scale: float) -> bool:
    """Whether Relax's resize samples an axis where ONNX does."""
    if _coordinates(node) not in RELAX_COORDINATES or (node.attrs.get("antialias") and scale < 1):
        return False
    nearest = node.text("mode", "nearest") == "nearest"
    if nearest and node.text("nearest_mode", "round").startswith("round") and size % extent:
        return False  # A sample may fall half-way between two pixels, where its rounding errors would choose.
    if _coordinates(node) == "align_corners":
        return size > 1
    if _coordinates(node) == "tf_half_pixel_for_nn" and scale == 1:
        return False  # It would shift an axis that stays.
    return math.isclose(scale * extent, size, rel_tol=1e-6)


def _relax_resize(node: Node, size: list[int], layout: str) -> relax.Expr:
    mode = node.text("mode", "nearest")
    return op.image.resize2d(
        node.input(0),
        size,
        layout=layout,
        method="nearest_neighbor" if mode == "nearest" else mode,
        coordinate_transformation_mode=_coordinates(node),
        rounding_method=node.text("nearest_mode", "round_prefer_floor"),
        cubic_alpha=node.attrs.get("cubic_coeff_a", -0.75),
        cubic_exclude=node.attrs.get("exclude_outside", 0),
    )


def _weights(node: Node, extent: int, size: int, scale: float) -> np.ndarray:
    """The [size, extent] matrix that resizes one axis: what the operator makes of an identity matrix."""
    ignores_scale = _coordinates(node) == "align_corners" and not node.attrs.get("antialias")
    if ignores_scale or math.isclose(scale * extent, size, rel_tol=1e-6):
        target = [None, constant(np.array([size]))]
    elif node.values(3):  # The policy rounds this length to the size, and samples at the scale.
        target = [None, constant(np.array([scale * extent]))]
    else:
        target = [constant(np.array([scale], np.float32))]
    inputs = [constant(np.eye(extent, dtype=np.float32)), None, *target]
    [weights] = replace(node, inputs=inputs, opset=19).with_attrs(axes=[0]).evaluate()
    if len(weights) != size:
        raise ValueError(f"a scale of {scale:.4g} does not turn {extent} into {size}")
    return weights


def _resample(x: relax.Expr, axis: int, weights: np.ndarray) -> relax.Expr:
    """Multiplies an axis by a sparse matrix, with one gather for each non-zero weight of a row."""
    count = np.count_nonzero(weights, axis=1).max(initial=1)
    taps = np.argsort(weights == 0, axis=1, kind="stable")[:, :count]
    along_axis = (-1,) + (1,) * (len(shape_of(x)) - axis - 1)
    terms = []
    for indices, factors in zip(taps.T, np.take_along_axis(weights, taps, 1).T, strict=True):
        term = op.take(x, constant(indices.astype(np.int32)), axis, mode="clip")
        if (factors != 1).any():
            term = op.multiply(term, constant(factors.astype(dtype_of(x)).reshape(along_axis)))
        terms.append(term)
    return functools.reduce(op.add, terms)
