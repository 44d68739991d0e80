"""Restates each QLinear operator as its float operator between DequantizeLinear and QuantizeLinear.

That is how they are defined, and it leaves one form to recognise and one to fall back on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx import helper

from snaplight.graph.onnx_import.node import CONTRIB

MADE_UP = "\0"  # marks the names of the added nodes, since no model has it in its own


class _Expansion:
    """The nodes that replace one. An operand is three inputs in a row: integers, scale and zero point."""

    def __init__(self, proto: onnx.NodeProto, rank_of: Callable[[str], int]) -> None:
        self.proto, self.rank_of = proto, rank_of
        self.attrs = {attr.name: helper.get_attribute_value(attr) for attr in proto.attribute}
        self.nodes: list[onnx.NodeProto] = []

    def input(self, index: int) -> str:
        return self.proto.input[index] if index < len(self.proto.input) else ""

    def add(self, op: str, *inputs: str, **attrs: Any) -> str:
        output = f"{self.proto.output[0]}{MADE_UP}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output], **attrs))
        return output

    def operand(self, start: int, axis: int = 1) -> str:
        return self.add("DequantizeLinear", *map(self.input, range(start, start + 3)), axis=axis)

    def bias(self, index: int, data: int, weight: int, axis: int) -> list[str]:
        """Its scale is that of the products of two operands."""
        if not self.input(index):
            return []
        scale = self.add("Mul", self.input(data + 1), self.input(weight + 1))
        return [self.add("DequantizeLinear", self.input(index), scale, axis=axis)]

    def result(self, value: str, scale: int, like: int = 0) -> str:
        """Without a zero point, the result has the type of the input at `like`."""
        zero = self.input(scale + 1) or self.add(
            "CastLike", self.add("Constant", value_int=0), self.input(like)
        )
        return self.add("QuantizeLinear", value, self.input(scale), zero)


def _conv(x: _Expansion) -> str:
    operands = [x.operand(0), x.operand(3, axis=0), *x.bias(8, 0, 3, axis=0)]
    return x.result(x.add("Conv", *operands, **x.attrs), 6)


def _matmul(x: _Expansion) -> str:
    return x.result(x.add("MatMul", x.operand(0, axis=-2), x.operand(3, axis=-1)), 6)


def _gemm(x: _Expansion) -> str:
    """`alpha` scales the bias too, and without an output scale the result is float."""
    operands = [x.operand(0), x.operand(3, axis=0 if x.attrs.get("transB") else 1), *x.bias(6, 0, 3, axis=-1)]
    value = x.add("Gemm", *operands, **x.attrs, beta=x.attrs.get("alpha", 1.0))
    return x.result(value, 7) if x.input(7) else value


def _binary(x: _Expansion) -> str:
    return x.result(x.add(x.proto.op_type.removeprefix("QLinear"), x.operand(0), x.operand(3)), 6)


def _unary(x: _Expansion) -> str:
    value, rank = x.operand(0), x.rank_of(x.input(0))
    if channels_last := x.attrs.pop("channels_last", 0):
        value = x.add("Transpose", value, perm=[0, rank - 1, *range(1, rank - 1)])
    value = x.add(x.proto.op_type.removeprefix("QLinear"), value, **x.attrs)
    if channels_last:
        value = x.add("Transpose", value, perm=[0, *range(2, rank), 1])
    return x.result(value, 3)


def _softmax(x: _Expansion) -> str:
    """Its `opset` is that of the Softmax that it replaced, and so the model's."""
    return x.result(x.add("Softmax", x.operand(0), axis=x.attrs.get("axis", -1)), 3)


def _concat(x: _Expansion) -> str:
    parts = map(x.operand, range(2, len(x.proto.input), 3))
    return x.result(x.add("Concat", *parts, **x.attrs), 0, like=2)


def _where(x: _Expansion) -> str:
    return x.result(x.add("Where", x.input(0), x.operand(1), x.operand(4)), 7, like=1)


def _as_standard(x: _Expansion) -> str:
    return x.add(x.proto.op_type, *x.proto.input, **x.attrs)


_FORMS: dict[tuple[str, str], Callable[[_Expansion], str]] = {
    ("", "QLinearConv"): _conv,
    ("", "QLinearMatMul"): _matmul,
    (CONTRIB, "DequantizeLinear"): _as_standard,
    (CONTRIB, "QuantizeLinear"): _as_standard,
    (CONTRIB, "QGemm"): _gemm,
    (CONTRIB, "QLinearAdd"): _binary,
    (CONTRIB, "QLinearAveragePool"): _unary,
    (CONTRIB, "QLinearConcat"): _concat,
    (CONTRIB, "QLinearGlobalAveragePool"): _unary,
    (CONTRIB, "QLinearLeakyRelu"): _unary,
    (CONTRIB, "QLinearMul"): _binary,
    (CONTRIB, "QLinearSigmoid"): _unary,
    (CONTRIB, "QLinearSoftmax"): _softmax,
    (CONTRIB, "QLinearWhere"): _where,
}


def in_qdq_form(proto: onnx.NodeProto, rank_of: Callable[[str], int]) -> Sequence[onnx.NodeProto]:
    """The nodes that compute the same as this one, which is the node itself unless it is a QLinear one."""
    form = _FORMS.get((proto.domain.removeprefix("ai.onnx"), proto.op_type))
    if form is None:
        return [proto]
    expansion = _Expansion(proto, rank_of)
    form(expansion)
    expansion.nodes[-1].output[0] = proto.output[0]
    return expansion.nodes
