"""Resize along an axis whose size is known only at run time. Positions are exact fractions of integers."""

from fractions import Fraction
from typing import Any

from tvm import relax, tirx

from snaplight.graph.onnx_import.folding import FINEST_STEP
from snaplight.graph.onnx_import.node import Node, shape_of
from snaplight.graph.onnx_import.sizes import always, require_positive


def resize_symbolic_axis(node: Node, x: relax.Expr, axis: int, target: Any) -> relax.Expr:
    """`target` is the new size if the node has sizes, and else the scale."""
    mode, shape = node.text("mode", "nearest"), list(shape_of(x))
    stretches = node.text("keep_aspect_ratio_policy", "stretch") == "stretch"
    if mode == "cubic" or node.attrs.get("antialias") or not stretches:
        raise ValueError(f"this kind of resizing needs a fixed size, not {shape[axis]} and {target}")
    extent = shape[axis]
    if node.values(3):
        shape[axis], factor = target, target // extent
        up, down = (factor, 1) if factor * extent == target else (target, extent)
    else:
        up, down = Fraction(target).as_integer_ratio()
        if FINEST_STEP % down:
            raise ValueError(f"a scale of {target:.6g} needs a fixed size, not {extent}")
        shape[axis] = extent * up // down
        require_positive(shape[axis])

    def element(at: tuple[Any, ...], x: Any, slope: Any, offset: Any, steps: Any) -> Any:
        def sample(index: Any) -> Any:
            return x(*at[:axis], tirx.max(tirx.min(index, x.shape[axis] - 1), 0), *at[axis + 1 :])

        steps = steps if isinstance(steps, int) else tirx.max(steps, 1)
        position = at[axis] * slope + offset
        if mode == "nearest":
            rounding = {"floor": 0, "ceil": 2 * steps - 1, "round_prefer_floor": steps - 1}
            return sample((2 * position + rounding.get(way, steps)) // (2 * steps))
        weight = ((position % steps).astype("float32") / tirx.Cast("float32", steps)).astype(x.dtype)
        return sample(position // steps) * (1 - weight) + sample(position // steps + 1) * weight

    way = node.text("nearest_mode", "round_prefer_floor")
    return node.compute("resize", shape, element, x, *_line(node, extent, shape[axis], up, down))


def _line(node: Node, extent: Any, size: Any, up: Any, down: Any) -> tuple[Any, Any, Any]:
    """Output `i` samples the input at `(i * slope + offset) / steps`. The scale is `up / down`."""
    coordinates = node.text("coordinate_transformation_mode", "half_pixel")
    if coordinates == "asymmetric":
        return down, 0, up
    if coordinates == "align_corners":
        return extent - 1, 0, size - 1 if size != 1 else 1
    if coordinates == "tf_half_pixel_for_nn":
        return 2 * down, down, 2 * up
    if coordinates == "half_pixel_symmetric":
        return 2 * down, up * (extent - 1) - down * (size - 1), 2 * up
    if coordinates == "pytorch_half_pixel" and not always(down, up) and size <= 1:
        return 0, 0, 1
    return 2 * down, down - up, 2 * up
