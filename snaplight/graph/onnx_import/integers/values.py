"""Traces a float value of a quantised graph back to the integers that it stands for."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from snaplight.analysis.windows import BYTES
from snaplight.graph.onnx_import.node import Node, constant, dtype_of, is_constant, shape_of
from snaplight.graph.quantized import Quantization
from snaplight.graph.tensors import array_of

# Each output element of these is an element of the first input, chosen in the same way after quantising.
SELECTIONS = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "MaxPool", "Pad", "Reshape", "Resize", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
LARGEST_SUM = 2**31 - 1


@dataclass(frozen=True)
class Integers:
    """The float value is `scale * (tensor - zero)`."""

    tensor: relax.Expr
    scale: np.ndarray  # a vector of one element, or along `axis`
    zero: np.ndarray
    axis: int | None

    @property
    def quantization(self) -> Quantization:
        return Quantization(self.scale.item(), self.zero.item(), dtype_of(self.tensor))

    @property
    def reach(self) -> int:
        """The largest size that `tensor - zero` can have."""
        limits = np.iinfo(dtype_of(self.tensor))
        return max(limits.max - int(self.zero.min()), int(self.zero.max()) - limits.min)


def parameters_of(node: Node, dtype: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The scales and zero points of a (de)quantisation, if the integer operators can take them."""
    given = [one for one in node.inputs[1:] if one is not None]
    if dtype not in BYTES or node.attrs.get("block_size") or not all(map(is_constant, given)):
        return None
    scale, zero = np.array(node.values(1), "float32"), np.array(node.values(2) or [0], dtype)
    return (scale, zero) if (np.isfinite(scale) & (scale > 0)).all() else None


def quantize_array(array: np.ndarray, output: Quantization) -> np.ndarray:
    limits = np.iinfo(output.dtype)
    with np.errstate(over="ignore"):
        steps = np.rint(np.nan_to_num(array.astype("float32"), nan=-np.inf) / np.float32(output.scale))
    return np.clip(steps + output.zero, *(output.clamp or (limits.min, limits.max))).astype(output.dtype)


def scalar_of(value: relax.Expr) -> np.ndarray | None:
    return array_of(value).reshape(()) if is_constant(value) and array_of(value).size == 1 else None


def is_selection(node: Node) -> bool:
    if node.op == "Pad":
        value = node.input(2)
        return node.opset >= 11 and (value is None or (is_constant(value) and not any(node.values(2))))
    return node.op in SELECTIONS and (node.op != "Resize" or node.text("mode", "nearest") == "nearest")


class Origins:
    """The node that gave each value."""

    def __init__(self, convert: Callable[[Node], list[relax.Expr]]) -> None:
        self._convert = convert
        self._nodes: dict[relax.Expr, tuple[Node, int]] = {}
        self._integers: dict[relax.Expr, Integers | None] = {}

    def record(self, node: Node, outputs: list[relax.Expr]) -> None:
        for index, value in enumerate(outputs):
            if not any(value.same_as(one) for one in node.inputs):
                self._nodes.setdefault(value, (node, index))

    def node(self, value: relax.Expr) -> Node | None:
        return self._nodes[value][0] if value in self._nodes else None

    def integers(self, value: relax.Expr) -> Integers | None:
        """There are some if `value` was dequantised, and has only been moved since."""
        if value not in self._integers:
            self._integers[value] = self._trace(value)
        return self._integers[value]

    def activation(self, value: relax.Expr) -> Integers | None:
        """As `integers`, with one scale."""
        found = self.integers(value)
        return found if found and found.axis is None else None

    def select(self, value: relax.Expr, tensor: relax.Expr, zero: int) -> relax.Expr:
        """The selection that gave `value`, from these integers."""
        node, index = self._nodes[value]
        inputs = [tensor, *node.inputs[1:]]
        if node.op == "Pad":
            inputs[2:3] = [constant(np.array(zero, dtype_of(tensor)))]
        return self._convert(node.with_inputs(*inputs))[index]

    def _trace(self, value: relax.Expr) -> Integers | None:
        if not (node := self.node(value)):
            return None
        if node.op == "DequantizeLinear":
            tensor = node.input(0)
            if not (found := parameters_of(node, dtype_of(tensor))):
                return None
            axis = node.attrs.get("axis", 1) % len(shape_of(tensor)) if found[0].size > 1 else None
            return Integers(tensor, *found, axis)
        if not is_selection(node) or not (source := self.integers(node.input(0))):
            return None
        if source.axis is not None:
            if node.op != "Transpose":
                return None
            order = node.attrs.get("perm") or range(len(shape_of(value)))[::-1]
            source = replace(source, axis=order.index(source.axis))
        return replace(source, tensor=self.select(value, source.tensor, source.zero[0]))
