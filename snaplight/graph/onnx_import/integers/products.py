"""A Conv, Gemm or MatMul of dequantised operands, as sums of integers."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import relax
from tvm.relax import op

from snaplight.graph import quantized
from snaplight.graph.onnx_import.integers.operators import conv_sums, dequantize_linear, emit, matmul_sums
from snaplight.graph.onnx_import.integers.values import LARGEST_SUM, Origins
from snaplight.graph.onnx_import.node import Node, constant, dtype_of, is_constant, shape_of
from snaplight.graph.onnx_import.sizes import at_bounds
from snaplight.graph.quantized import Quantization
from snaplight.graph.tensors import array_of

PRODUCTS = ("Conv", "Gemm", "MatMul")
MOST_BIAS_ERROR = 0.25  # in steps of the output


@dataclass(frozen=True)
class Product:
    """The node's value is `scale * sums`, and then its bias."""

    node: Node
    sums: relax.Expr
    scale: np.ndarray  # a vector of one element, or along `axis`
    axis: int
    room: int  # what the largest sum leaves of an int32, for the bias

    def dequantized(self) -> relax.Expr:
        node, bias = self.node, self.node.input(2)
        dtype = dtype_of(node.input(0))
        value = dequantize_linear(
            node.with_inputs(self.sums, constant(self.scale)).with_attrs(axis=self.axis)
        )
        value = value if dtype == "float32" else op.astype(value, dtype)
        if bias is None:
            return value
        if node.op == "Conv":
            return op.add(value, op.reshape(bias, [-1] + [1] * (len(shape_of(self.sums)) - 2)))
        return op.add(value, op.multiply(bias, relax.const(node.attrs.get("beta", 1), dtype)))

    def rescaled(self, output: Quantization) -> relax.Expr | None:
        """None if the bias cannot be added to the sums."""
        ratios, bias = self.scale.astype("float64") / output.scale, self.node.input(2)
        if bias is not None and (bias := self._integer_bias(bias, ratios)) is None:
            return None
        ratio = ratios.item() if ratios.size == 1 else constant(quantized.fixed_point(ratios))
        return emit(self.node, "rescale", quantized.rescale, self.sums, ratio, output, bias, self.axis)

    def _integer_bias(self, bias: relax.Expr, ratios: np.ndarray) -> relax.Expr | None:
        if not is_constant(bias) or np.prod(shape_of(bias)[:-1]) != 1:
            return None
        exact = array_of(bias).astype("float64").ravel() * self.node.attrs.get("beta", 1) / self.scale
        rounded = np.rint(exact)
        fits = (abs(rounded) <= self.room) & (abs(exact - rounded) * ratios <= MOST_BIAS_ERROR)
        return constant(rounded.astype("int32")) if fits.all() else None


def find_product(node: Node, origins: Origins) -> Product | None:
    """The data must have one scale, and the weights one, or one for each output channel."""
    if node.op not in PRODUCTS or node.attrs.get("alpha", 1) <= 0:
        return None
    data, weight = origins.activation(node.input(0)), origins.integers(node.input(1))
    if not data or not weight or min(len(shape_of(one)) for one in node.inputs[:2]) < 2:
        return None
    features = 0 if node.op == "Conv" or node.attrs.get("transB") else len(shape_of(weight.tensor)) - 1
    if weight.axis not in (None, features):
        return None
    shape = shape_of(weight.tensor)
    terms = math.prod(shape[1:]) if node.op == "Conv" else shape[-1 if node.attrs.get("transB") else -2]
    if (room := LARGEST_SUM - at_bounds(terms) * data.reach * weight.reach) < 0:
        return None  # The sums could overflow.
    add_up = conv_sums if node.op == "Conv" else matmul_sums
    sums = add_up(node, data.tensor, weight.tensor, constant(data.zero), constant(weight.zero))
    scale = data.scale * weight.scale * np.float32(node.attrs.get("alpha", 1))
    return Product(node, sums, scale, 1 if node.op == "Conv" else len(shape_of(sums)) - 1, room)
