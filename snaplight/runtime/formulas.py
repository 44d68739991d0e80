"""Integer expressions of a model's sizes, as plain data."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

Span: TypeAlias = tuple[int, int]  # the least and the greatest value
LARGEST_EXTENT = 2**31 - 1  # kernels index with 32-bit integers

# Saved plans hold these names. A comparison gives 0 or 1, and a logarithm is rounded up.
OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "log": lambda value, base: next(power for power in itertools.count() if max(2, base) ** power >= value),
    "<=": lambda left, right: int(left <= right),
    "==": lambda left, right: int(left == right),
}


class Formula(NamedTuple):
    operator: str
    left: Extent
    right: Extent

    def __str__(self) -> str:
        if self.operator.isalpha():
            return f"{self.operator}({self.left}, {self.right})"
        left, right = (
            f"({one})" if isinstance(one, Formula) and not one.operator.isalpha() else one
            for one in (self.left, self.right)
        )
        return f"{left} {self.operator} {right}"


Extent: TypeAlias = int | str | Formula  # a string is the name of a size


def combine(name: str, left: Extent, right: Extent) -> Extent:
    if isinstance(left, int) and isinstance(right, int):
        return OPERATORS[name](left, right)
    if (name, right) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return left
    return right if (name, left) in (("+", 0), ("*", 1)) else Formula(name, left, right)


def evaluate(extent: Extent, sizes: Mapping[str, int]) -> int:
    if not isinstance(extent, Formula):
        return sizes[extent] if isinstance(extent, str) else extent
    left, right = evaluate(extent.left, sizes), evaluate(extent.right, sizes)
    if right == 0 and extent.operator in ("//", "%"):  # only an empty tensor's extents do this
        return 0
    return OPERATORS[extent.operator](left, right)


def is_fixed(extents: Sequence[Extent]) -> bool:
    return all(isinstance(one, int) for one in extents)


def span_of(extent: Extent, spans: Mapping[str, Span]) -> Span:
    """Holds every value that it can take, and perhaps more."""
    if not isinstance(extent, Formula):
        return spans[extent] if isinstance(extent, str) else (extent, extent)
    name, lefts = extent.operator, span_of(extent.left, spans)
    least, most = span_of(extent.right, spans)
    if name == "==":
        return 0, 1
    if name == "%":
        return min(0, least + 1), max(0, most - 1)
    # The others are monotonic in each operand, on either side of a divisor's zero.
    rights = {least, most, *(near for near in (-1, 0, 1) if least < near < most)}
    corners = [evaluate(Formula(name, left, right), {}) for left in lefts for right in rights]
    return min(corners), max(corners)


def format_shape(shape: Sequence[Extent]) -> str:
    return f"[{', '.join(map(str, shape))}]"
