"""Turns the names in the inputs' shapes into variables, and sums of names into sums of variables."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

import onnx

from snaplight.errors import InputError
from snaplight.graph.onnx_import.sizes import Extent, Size, Variable
from snaplight.graph.shapes import Bounds, Derived, Shape

# For each operator, the inputs that may hold the positions so far of a cache.
PAST_INPUTS = {
    "Attention": (4, 5),
    "Concat": (0,),
    "GroupQueryAttention": (3, 4),
    "MultiHeadAttention": (6, 7),
}


def with_sums_marked(shape: Shape, names: Collection[int | str]) -> Shape:
    """A sum of integers and these names, such as `past + sequence`, is `Derived`."""
    return tuple(
        Derived(dim)
        if isinstance(dim, str) and "+" in dim and all(one in names or one.isdecimal() for one in _parts(dim))
        else dim
        for dim in shape
    )


def variables_of(graph: onnx.GraphProto, shapes: Mapping[str, Shape], bounds: Bounds) -> list[Variable]:
    """A size is at least 1, unless it could be the length of a cache, which starts empty."""
    uses = Counter(dim for shape in shapes.values() for dim in shape)
    as_past: Counter[int | str] = Counter()
    axes = {
        node.input[index]: next((attr.i for attr in node.attribute if attr.name == "axis"), -2)
        for node in graph.node
        for index in PAST_INPUTS.get(node.op_type, ())
        if index < len(node.input)
    }
    for name, shape in shapes.items():
        if name in axes and -len(shape) <= axes[name] < len(shape):
            as_past[shape[axes[name]]] += 1
    return [
        Variable(name, 0 if as_past[name] == uses[name] or re.search("past|cache", name, re.I) else 1, bound)
        for name, bound in bounds.items()
    ]


def input_extents(
    declared: Mapping[str, Shape], shapes: Mapping[str, Shape], variables: list[Variable]
) -> dict[str, tuple[Extent, ...]]:
    """A name in a sum is a variable, or else a declared dimension that `shapes` has fixed or renamed."""
    values: dict[int | str, Extent] = {variable.name: Size.of(variable) for variable in variables}
    for name, shape in shapes.items():
        for dim, given in zip(declared[name], shape, strict=False):
            if isinstance(dim, str) and not isinstance(given, Derived):
                values.setdefault(dim, given if isinstance(given, int) else values[given])

    def extent(name: str, dim: int | str) -> Extent:
        if isinstance(dim, int):
            return dim
        if dim in values and not isinstance(dim, Derived):
            return values[dim]
        if not all(one in values or one.isdecimal() for one in _parts(dim)):
            raise InputError(f"the dimension {dim!r} of input {name!r} is not a sum of the other dimensions")
        return sum(values[one] if one in values else int(one) for one in _parts(dim))

    return {name: tuple(extent(name, dim) for dim in shape) for name, shape in shapes.items()}


def _parts(dim: str) -> list[str]:
    return [part.strip() for part in dim.split("+")]
