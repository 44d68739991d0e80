"""Relax trusts that a symbolic extent equals another, and its kernel would read past the smaller."""

from collections import defaultdict
from typing import Any

from snaplight.graph.onnx_import.node import Node, shape_of
from snaplight.graph.onnx_import.sizes import Unsettled, is_fixed

WITH_CHANNEL_WEIGHTS = ("BatchNormalization", "Conv", "ConvTranspose", "GroupNormalization")


def check_extents(node: Node) -> None:
    """For the operators that TVM converts."""
    if node.op in WITH_CHANNEL_WEIGHTS:
        _require_fixed(
            [
                *shape_of(node.input(0))[1:2],
                *(n for one in node.inputs[1:] if one is not None for n in shape_of(one)),
            ]
        )
    elif node.op == "PRelu":
        pairs = zip(*(reversed(shape_of(one)) for one in node.inputs), strict=False)
        _require_fixed([extent for pair in pairs if pair[1] != 1 for extent in pair])
    elif node.op == "GridSample":
        _require_equal([shape_of(one)[0] for one in node.inputs])
    elif node.op == "Einsum":
        extents: dict[object, list[Any]] = defaultdict(list)
        terms = node.text("equation", "").replace(" ", "").partition("->")[0].split(",")
        for term, value in zip(terms, node.inputs, strict=True):
            (head, _, tail), shape = term.partition("..."), shape_of(value)
            labels = [*head, *range(len(head + tail) - len(shape), 0), *tail]
            for label, extent in zip(labels, shape, strict=True):
                extents[label] += [extent] * (extent != 1)
        for group in extents.values():
            _require_equal(group)


def _require_fixed(extents: list[Any]) -> None:
    for extent in extents:
        int(extent)


def _require_equal(extents: list[Any]) -> None:
    if len(set(extents)) > 1 and not is_fixed(extents):
        raise Unsettled(f"the extents {' and '.join(map(str, dict.fromkeys(extents)))} must be equal")
