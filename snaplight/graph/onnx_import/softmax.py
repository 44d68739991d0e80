"""Converters for softmax, its logarithm and hardmax."""

from typing import Any

from tvm import relax
from tvm.relax import op

from snaplight.graph.onnx_import.movements import reshape
from snaplight.graph.onnx_import.node import Converter, Node, dtype_of, shape_of
from snaplight.graph.onnx_import.pointwise import log1p
from snaplight.graph.onnx_import.reductions import first_place


def _softmax(node: Node) -> relax.Expr:
    """Before opset 13 it flattens the axes from `axis` on. TVM reshapes even where that is one axis."""
    x, axis = node.input(0), node.axis(-1 if node.opset >= 13 else 1)
    shape, flattens = shape_of(x), node.opset < 13 and axis < len(shape_of(x)) - 1
    x = reshape(node, x, [*shape[:axis], -1]) if flattens else x
    y = op.nn.softmax(x, axis) if node.op == "Softmax" else OTHER_FORMS[node.op](node, x, axis)
    return reshape(node, y, shape) if flattens else y


def _log_softmax(node: Node, x: relax.Expr, axis: int) -> relax.Expr:
    """The largest term, which is 1, is kept out of the sum, where it would hide the others."""
    wide = "float64" if dtype_of(x) == "float64" else "float32"
    zero, one = relax.const(0, wide), relax.const(1, wide)
    shifted = node.emit(op.subtract(op.astype(x, wide), op.astype(op.max(x, axis, keepdims=True), wide)))
    largest = node.emit(op.equal(shifted, zero))
    ties = op.subtract(op.sum(op.where(largest, one, zero), axis, keepdims=True), one)
    others = op.add(op.sum(op.where(largest, zero, op.exp(shifted)), axis, keepdims=True), ties)
    return op.astype(op.subtract(shifted, log1p(node, others)), dtype_of(x))


def _hardmax(node: Node, x: relax.Expr, axis: int) -> relax.Expr:
    def element(at: tuple[Any, ...], places: Any) -> Any:
        return (places(*at[:axis], *at[axis + 1 :]) == at[axis]).astype(dtype_of(x))

    return node.compute("hardmax", shape_of(x), element, first_place(op.argmax, x, axis, False))


OTHER_FORMS = {"Hardmax": _hardmax, "LogSoftmax": _log_softmax}
SOFTMAXES: dict[str, Converter] = dict.fromkeys(("Softmax", *OTHER_FORMS), _softmax)
