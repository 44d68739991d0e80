"""Converters for the operators that read an image at places that the data gives."""

from typing import Any

from tvm import relax, tirx
from tvm.relax import op

from snaplight.graph.onnx_import.node import Converter, Node, shape_expr, shape_of

OUTSIDE = -4  # pixels: a region of one pixel that starts here has only samples of zero


def _roi_align(node: Node) -> relax.Expr:
    """TVM does not check which image a region names, and shifts by half a pixel before it scales.

    Where it takes no samples of an empty region it writes nothing, so such a region moves off the image.
    """
    node.only_with(mode=b"avg")
    x, regions, images = node.inputs
    usual = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    shifts = node.text("coordinate_transformation_mode", usual) == "half_pixel"

    def element(at: tuple[Any, ...], regions: Any) -> Any:
        def corner(index: Any) -> Any:
            return regions(at[0], index) * node.attrs.get("spatial_scale", 1.0)

        if not shifts or node.attrs.get("sampling_ratio", 0) > 0:
            return corner(at[1])
        has_area = tirx.all(*(corner(n + 2) - 0.5 > corner(n) - 0.5 for n in (0, 1)))
        return tirx.if_then_else(has_area, corner(at[1]), (at[1] // 2 + OUTSIDE).astype(regions.dtype))

    regions = node.compute("regions", shape_of(regions), element, regions)
    images = node.compute("wrap", shape_of(images), lambda at, x, n: x(*at) % n, images, shape_of(x)[0])
    return node.with_inputs(x, regions, images).with_attrs(spatial_scale=1.0).convert_with_tvm()


def _max_roi_pool(node: Node) -> relax.Expr:
    """TVM does not check which image a region names, and rounds negative halves up."""

    def element(at: tuple[Any, ...], regions: Any, count: Any) -> Any:
        image = (regions(*at).astype("int32") % count).astype(regions.dtype)
        corner = regions(*at) * node.attrs.get("spatial_scale", 1.0)
        rounded = tirx.if_then_else(corner < 0, tirx.ceil(corner - 0.5), tirx.floor(corner + 0.5))
        return tirx.if_then_else(at[1] == 0, image, rounded)

    x, regions = node.inputs
    regions = node.compute("regions", shape_of(regions), element, regions, shape_of(x)[0])
    return node.with_inputs(x, regions).with_attrs(spatial_scale=1.0).convert_with_tvm()


def _grid_sample(node: Node) -> relax.Expr:
    """TVM divides by zero to reflect between the corners of one pixel. Two copies of it sample the same."""
    x, grid = node.inputs
    shape = shape_of(x)
    if (
        node.attrs.get("align_corners")
        and node.text("padding_mode", "zeros") == "reflection"
        and 1 in shape[2:]
    ):
        x = node.emit(op.broadcast_to(x, shape_expr([*shape[:2], *(2 if n == 1 else n for n in shape[2:])])))
    return node.with_inputs(x, grid).convert_with_tvm()


SAMPLING: dict[str, Converter] = {
    "GridSample": _grid_sample,
    "MaxRoiPool": _max_roi_pool,
    "RoiAlign": _roi_align,
}
