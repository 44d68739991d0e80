"""Converters for sequences, which are tuples whose length is known at import.

TVM's miscount negative positions, and split into equal parts where ONNX leaves a short last one.
"""

from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.movements import concat, pieces, stack
from snaplight.graph.onnx_import.node import Converter, Node, shape_of


def _items(node: Node) -> list[relax.Expr]:
    return list(node.input(0).fields)


def _position(node: Node, index: int, last: int) -> int:
    """Counted from the start. One that is left out is `last`."""
    count, [position] = len(_items(node)), node.values(index) or [last]
    if not -count <= position <= last:
        raise ValueError(f"a sequence of {count} has no position {position}")
    return position + count if position < 0 else position


def _at(node: Node) -> relax.Expr:
    items = _items(node)
    return items[_position(node, 1, len(items) - 1)]


def _insert(node: Node) -> relax.Expr:
    items = _items(node)
    items.insert(_position(node, 2, len(items)), node.input(1))
    return relax.Tuple(items)


def _erase(node: Node) -> relax.Expr:
    items = _items(node)
    del items[_position(node, 1, len(items) - 1)]
    return relax.Tuple(items)


def _split(node: Node) -> relax.Expr:
    x, axis = node.input(0), node.axis(0)
    lengths = node.values(1)
    if node.input(1) is None or not shape_of(node.input(1)):
        extent, [most] = int(shape_of(x)[axis]), lengths or [1]
        lengths = [min(most, extent - start) for start in range(0, extent, most)]
    parts = pieces(node, x, axis, lengths)
    if node.input(1) is None and not node.attrs.get("keepdims", 1):
        parts = [node.emit(op.squeeze(part, [axis])) for part in parts]
    return relax.Tuple(parts)


def _join(node: Node) -> relax.Expr:
    items = _items(node)
    if node.attrs.get("new_axis"):
        return stack(node, items, node.attrs["axis"])
    return concat(node, items, node.with_inputs(*items).axis(0))


SEQUENCES: dict[str, Converter] = {
    "ConcatFromSequence": _join,
    "SequenceAt": _at,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SplitToSequence": _split,
}
