"""Keeps a quantised graph in integers.

Every node is also converted as it stands. A QuantizeLinear then looks back for integers to compute its result
from, which leaves the float nodes unused. Where it finds none they stay, so any graph gives the right result.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from snaplight.graph import quantized
from snaplight.graph.onnx_import.integers.operators import emit, quantized_dtype, window_of
from snaplight.graph.onnx_import.integers.products import Product, find_product
from snaplight.graph.onnx_import.integers.tables import tabulate
from snaplight.graph.onnx_import.integers.values import (
    LARGEST_SUM,
    Origins,
    is_selection,
    parameters_of,
    quantize_array,
    scalar_of,
)
from snaplight.graph.onnx_import.node import Node, dtype_of, is_constant, shape_of
from snaplight.graph.onnx_import.sizes import at_bounds
from snaplight.graph.quantized import Quantization

QUANTIZING = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear")
FIRST_EVALUATED_OPSET = 21  # ONNX's reference lacks the older (de)quantisations, which mean the same


class IntegerConverter:
    def __init__(self, convert: Callable[[Node], list[relax.Expr]]) -> None:
        self._convert, self._origins = convert, Origins(convert)
        self._products: dict[relax.Expr, Product] = {}
        self.has_integer_activations = False

    def outputs(self, node: Node) -> list[relax.Expr]:
        """What `convert` would give, from integers where that is possible."""
        if node.op in ("QuantizeLinear", "DequantizeLinear"):
            node = replace(node, opset=max(node.opset, FIRST_EVALUATED_OPSET))
        value = None
        if node.op in QUANTIZING and not is_constant(node.input(0)):
            self.has_integer_activations = True
            value = self._quantize_linear(node) if node.op == "QuantizeLinear" else None
        elif product := find_product(node, self._origins):
            self.has_integer_activations = True
            value = node.builder.emit(product.dequantized())
            self._products[value] = product
        outputs = self._convert(node) if value is None else [value]
        self._origins.record(node, outputs)
        return outputs

    def _quantize_linear(self, node: Node) -> relax.Expr | None:
        dtype = quantized_dtype(node)
        if not (found := parameters_of(node, dtype)) or found[0].size > 1:
            return None
        return self._quantized(node.input(0), Quantization(found[0].item(), found[1].item(), dtype))

    def _quantized(self, value: relax.Expr, output: Quantization) -> relax.Expr | None:
        if not (node := self._origins.node(value)):
            return None
        if source := self._origins.activation(value):
            if source.quantization == output:
                return source.tensor
            return emit(node, "requantize", quantized.requantize, source.tensor, source.quantization, output)
        if value in self._products:
            return self._products[value].rescaled(output)
        if is_selection(node) and (node.op != "Pad" or not output.clamp):
            tensor = self._quantized(node.input(0), output)
            return None if tensor is None else self._origins.select(value, tensor, output.zero)
        result = None
        if node.op in ("Relu", "Clip"):
            result = self._clamped(node, output)
        elif node.op in ("Add", "Sub", "Mul"):
            result = self._binary(node, output)
        elif node.op in ("AveragePool", "GlobalAveragePool", "ReduceMean"):
            result = self._average(node, output)
        elif node.op in ("Concat", "Where"):
            result = self._joined(node, output)
        return tabulate(value, self._origins, output) if result is None else result

    def _clamped(self, node: Node, output: Quantization) -> relax.Expr | None:
        """Rounding keeps order, so the bounds can be applied after it."""
        bounds = [0 if node.op == "Relu" else node.attrs.get("min", -np.inf), node.attrs.get("max", np.inf)]
        for index, given in enumerate(node.inputs[1:]):
            bounds[index] = bounds[index] if given is None else scalar_of(given)
        if any(one is None for one in bounds) or not bounds[0] <= bounds[1]:
            return None
        low, high = quantize_array(np.array(bounds), output).tolist()
        clamp = None if high - low == np.iinfo("uint8").max else (low, high)
        return self._quantized(node.input(0), replace(output, clamp=clamp))

    def _binary(self, node: Node, output: Quantization) -> relax.Expr | None:
        a, b = map(self._origins.activation, node.inputs)
        if not a or not b:
            return None
        second = replace(b.quantization, scale=-b.quantization.scale) if node.op == "Sub" else b.quantization
        define = quantized.multiply if node.op == "Mul" else quantized.add
        return emit(node, define.__name__, define, a.tensor, b.tensor, a.quantization, second, output)

    def _average(self, node: Node, output: Quantization) -> relax.Expr | None:
        if not (x := self._origins.activation(node.input(0))):
            return None
        window = node.attrs.get("kernel_shape") or shape_of(x.tensor)[2:]
        if at_bounds(math.prod(window)) * x.reach > LARGEST_SUM:
            return None
        if node.op == "AveragePool":
            operands = window_of(node), x.quantization, output, bool(node.attrs.get("count_include_pad"))
            return emit(node, "average_pool", quantized.average_pool, x.tensor, *operands)
        rank = len(shape_of(x.tensor))
        positions = list(range(2, rank))
        axes = node.axes() if node.op == "ReduceMean" else positions
        if not positions or sorted(axis % rank for axis in axes) != positions:
            return None
        mean = emit(node, "average_pool", quantized.global_average_pool, x.tensor, x.quantization, output)
        return mean if node.attrs.get("keepdims", 1) else node.builder.emit(op.squeeze(mean, positions))

    def _joined(self, node: Node, output: Quantization) -> relax.Expr | None:
        parts = [one if dtype_of(one) == "bool" else self._quantized(one, output) for one in node.inputs]
        return None if any(one is None for one in parts) else self._convert(node.with_inputs(*parts))[0]
