"""Reads the shapes that an ONNX graph declares."""

from collections.abc import Iterable

import onnx


def shapes_of(values: Iterable[onnx.ValueInfoProto]) -> dict[str, tuple[int, ...]]:
    """By name. A symbolic dimension is 0."""
    return {one.name: tuple(dim.dim_value for dim in one.type.tensor_type.shape.dim) for one in values}
