"""Converters for rotary position embeddings."""

from typing import Any

from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.movements import concat, cut, positions, reshape, stack
from snaplight.graph.onnx_import.node import CONTRIB, Converter, Node, shape_of


def angles(node: Node, cos: relax.Expr, sin: relax.Expr, places: relax.Expr) -> list[relax.Expr]:
    """The rows of the two tables. All layers ask for the same ones."""

    def rows(table: relax.Expr) -> relax.Expr:
        return node.once(("rows", table, places), lambda: op.take(table, places, 0, mode="wrap"))

    return [rows(cos), rows(sin)]


def rotate(node: Node, x: relax.Expr, tables: list[relax.Expr], heads_axis: int, interleaved: Any) -> Any:
    """`x` has batch, heads and positions, then features. The tables have no axis for the heads."""
    *rows, width = shape_of(x)
    cos, sin = (op.expand_dims(table, heads_axis) for table in tables)
    half = shape_of(tables[0])[-1]
    if 2 * half > width:
        raise ValueError(f"{half} angles are too many for heads of {width} features")
    spans = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half), (half, 2 * half)]
    a, b = (cut(node, x, 3, *span) for span in spans)
    parts = [
        op.subtract(op.multiply(a, cos), op.multiply(b, sin)),
        op.add(op.multiply(b, cos), op.multiply(a, sin)),
    ]
    if interleaved:
        parts = [reshape(node, stack(node, parts, 4), [*rows, -1])]
    return concat(node, parts + ([cut(node, x, 3, 2 * half, width)] if 2 * half < width else []), 3)


def _rotated(node: Node, tables: list[relax.Expr], heads: int) -> relax.Expr:
    x, interleaved = node.input(0), node.attrs.get("interleaved")
    shape = shape_of(x)
    half = (
        node.attrs.get("rotary_embedding_dim") or (shape[3] if len(shape) == 4 else shape[2] // heads)
    ) // 2
    if shape_of(tables[0])[-1] < half:
        raise ValueError(f"its tables have {shape_of(tables[0])[-1]} angles for {half} pairs of features")
    tables = [cut(node, table, 2, 0, half) for table in tables]
    if len(shape) == 4:
        return rotate(node, x, tables, 1, interleaved)
    return reshape(
        node, rotate(node, reshape(node, x, [*shape[:2], heads, -1]), tables, 2, interleaved), shape
    )


def _standard(node: Node) -> relax.Expr:
    x, cos, sin, places = map(node.input, range(4))
    if len(shape_of(x)) == 3 and not node.attrs.get("num_heads"):
        raise ValueError("an input of rank 3 needs num_heads")
    tables = [cos, sin] if places is None else angles(node, cos, sin, places)
    return _rotated(node, tables, node.attrs.get("num_heads", 1))


def _contrib(node: Node) -> relax.Expr:
    """One position is that of the first token."""
    x, places, cos, sin = node.inputs
    node.only_with(is_packed_batching=0, scale=1.0)
    if shape_of(places) in ((), (1,)):
        places = op.add(positions(node, 0, shape_of(x)[-2]), places)
    heads = node.attrs.get("num_heads") or shape_of(x)[-1] // (2 * shape_of(cos)[1])
    return _rotated(node, angles(node, cos, sin, node.emit(places)), heads)


ROTARY: dict[str, Converter] = {"RotaryEmbedding": _standard, f"{CONTRIB}.RotaryEmbedding": _contrib}
