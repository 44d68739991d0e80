"""A pointwise function of one 8-bit tensor, such as a sigmoid or a swish, as a table of its 256 results."""

import numpy as np
from tvm import relax

from snaplight.graph import quantized
from snaplight.graph.onnx_import.integers.operators import emit
from snaplight.graph.onnx_import.integers.values import Integers, Origins, quantize_array, scalar_of
from snaplight.graph.onnx_import.node import constant, dtype_of, shape_of
from snaplight.graph.quantized import Quantization

POINTWISE = (
    *("Abs", "Add", "Celu", "Clip", "Div", "Elu", "Erf", "Exp"),
    *("Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("Log", "Max", "Min", "Mish", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Selu"),
    *("Sigmoid", "Softplus", "Softsign", "Sqrt", "Sub", "Tanh"),
)
MOST_DEPTH = 8  # of the expression, which is searched as a tree


def tabulate(value: relax.Expr, origins: Origins, output: Quantization) -> relax.Expr | None:
    """`value`, quantised."""
    sources: list[Integers] = []

    def results(one: relax.Expr, depth: int) -> np.ndarray | None:
        if (scalar := scalar_of(one)) is not None:
            return scalar
        if source := origins.activation(one):
            sources.append(source)
            limits = np.iinfo(dtype_of(source.tensor))
            steps = np.arange(limits.min, limits.max + 1, dtype="float32") - source.zero
            return (steps * source.scale).astype(dtype_of(one))
        if not depth or not (node := origins.node(one)) or node.op not in POINTWISE:
            return None
        operands = []
        for operand in node.inputs:
            array = None if operand is None else results(operand, depth - 1)
            if operand is not None and array is None:
                return None
            operands.append(None if array is None else constant(array))
        arrays = node.with_inputs(*operands).try_to_evaluate()
        return arrays[0] if arrays else None

    table, node = results(value, MOST_DEPTH), origins.node(value)
    if table is None or not node or not sources or shape_of(sources[0].tensor) != shape_of(value):
        return None
    if not all(one.tensor.same_as(sources[0].tensor) for one in sources):
        return None
    return emit(node, "lookup", quantized.lookup, sources[0].tensor, constant(quantize_array(table, output)))
