"""Computes at import what follows from constants and from the inputs' sizes."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.shape_inference import InferenceError, infer_node_outputs
from tvm import relax, tirx

from snaplight.analysis.expressions import flatten
from snaplight.graph.onnx_import.node import (
    Node,
    checked_axis,
    constant,
    dtype_of,
    is_constant,
    shape_of,
    type_of,
)
from snaplight.graph.onnx_import.sizes import (
    Size,
    Unsettled,
    denominator_of,
    equals,
    is_fixed,
    larger,
    smaller,
)
from snaplight.graph.tensors import array_of

MOST_SIZES = 64  # elements: a larger tensor is data
MOST_MADE = 2**26  # elements: a larger result of smaller constants is left for kernels to compute
MOST_QUANTIZED_STEPS = 2**17  # beyond every 16-bit result, whatever the zero point
FINEST_STEP = 256  # float32 is exact on sizes in steps of one over this

RANDOM = (
    *("Bernoulli", "Dropout", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
)
# ONNX's reference ignores an attribute, an input or the opset of these. None of them computes a shape.
MISJUDGED = (
    *("AveragePool", "BatchNormalization", "ConvTranspose", "GridSample", "LpPool", "MaxPool", "RoiAlign"),
    *("GRU", "LSTM", "RNN", "Hardmax", "LogSoftmax", "Softmax", "ReduceSumSquare"),
)
# ONNX's reference sums these in the type of their terms. So it does the `Reduce` operators and the norms.
SUMS = ("Conv", "CumSum", "Einsum", "GlobalAveragePool", "Mean", "Sum")

# These only move the elements of the inputs in the slice.
MOVES = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Reshape"), slice(1)),
    **dict.fromkeys(("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"), slice(1)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}


def _truncated(a: Any, b: Any) -> Any:
    return abs(a) // abs(b) * (1 if a >= 0 else -1) * (1 if b > 0 else -1)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Ceil": math.ceil,
    "Div": _truncated,
    "Equal": equals,
    "Floor": math.floor,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *values: functools.reduce(larger, values),
    "Min": lambda *values: functools.reduce(smaller, values),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def fold(node: Node) -> list[relax.Expr] | None:
    """The node's outputs, if they are known at compile time. Raises `Unsettled` if the bounds do not say."""
    if node.op == "Shape":
        return [tensor_of(node, shape_of(node.input(0))[node.attrs.get("start") : node.attrs.get("end")])]
    if node.op == "Size":
        return [tensor_of(node, math.prod(shape_of(node.input(0))))]
    if node.op in RANDOM or node.op in MISJUDGED or handles_sequences(node):
        return None
    node = _with_clamped_starts(_in_newer_form(node))
    if "." not in node.op and all(value is None or is_constant(value) for value in node.inputs):
        given_size = sum(math.prod(shape_of(value)) for value in node.inputs if value is not None)
        if _output_size(node) > max(MOST_MADE, given_size) or _is_misjudged(node):
            return None
        arrays = _within_range(node).try_to_evaluate()
        return arrays and list(map(constant, arrays))
    given = [node.array(index) for index, value in enumerate(node.inputs) if value is not None]
    if any(array is None or array.size > MOST_SIZES for array in given):
        return None
    if node.op in MOVES:
        return _moved(node)
    result = _computed(node, given)
    return result and [tensor_of(node, *result)]


def _in_newer_form(node: Node) -> Node:
    """ONNX's reference applies the attribute's axes one by one, so that each shifts the next."""
    if node.op not in ("Squeeze", "Unsqueeze") or "axes" not in node.attrs:
        return node
    return replace(node, inputs=[node.input(0), constant(np.array(node.axes()))], attrs={}, opset=13)


def _with_clamped_starts(node: Node) -> Node:
    """Going backwards from before an axis, ONNX takes its first element and ONNX's reference takes none."""
    if node.op != "Slice" or not all(value is None or is_constant(value) for value in node.inputs[1:]):
        return node
    if min(node.values(4), default=1) > 0 or not is_fixed(shape := shape_of(node.input(0))):
        return node
    axes = node.values(3) or range(len(node.values(1)))
    firsts = [-shape[checked_axis(axis, len(shape))] for axis in axes]
    starts = np.maximum(node.values(1), firsts).astype(dtype_of(node.input(1)))
    return node.with_inputs(node.input(0), constant(starts), *node.inputs[2:])


def _is_misjudged(node: Node) -> bool:
    """Whether ONNX's reference differs from the kernels for these inputs alone."""
    if node.op == "ReduceMean" and 0 in shape_of(node.input(0)):
        return True
    if node.op in ("Resize", "Upsample"):  # It always rounds integers.
        return "int" in dtype_of(node.input(0)) and node.text("mode", "nearest") != "nearest"
    sums = node.op in SUMS or node.op.startswith("Reduce") or node.op.endswith("Normalization")
    return sums and dtype_of(node.input(0)) == "float16"


def _within_range(node: Node) -> Node:
    """ONNX's reference rounds to int32 before it saturates, which turns huge values such as a mask's over."""
    if node.op != "QuantizeLinear" or dtype_of(node.input(0)) != "float32":
        return node
    most = np.float32(MOST_QUANTIZED_STEPS) * np.abs(array_of(node.input(1))).max()
    return node.with_inputs(constant(np.clip(array_of(node.input(0)), -most, most)), *node.inputs[1:])


def _output_size(node: Node) -> int:
    """The elements of a node of constants, before they are computed. 0 if ONNX cannot tell."""
    proto = node.proto()
    given = {name: value for name, value in zip(proto.input, node.inputs, strict=True) if name}
    arrays = {name: array_of(value) for name, value in given.items()}
    data = {
        name: numpy_helper.from_array(array) for name, array in arrays.items() if array.size <= MOST_SIZES
    }
    try:
        schema = onnx.defs.get_schema(node.op, node.opset)
        types = infer_node_outputs(schema, proto, {name: type_of(one) for name, one in given.items()}, data)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, InferenceError):
        return 0
    return sum(math.prod(dim.dim_value for dim in one.tensor_type.shape.dim) for one in types.values())


def handles_sequences(node: Node) -> bool:
    return node.op != "ReverseSequence" and ("Sequence" in node.op or "Optional" in node.op)


def tensor_of(node: Node, sizes: Any, dtype: str = "int64") -> relax.Expr:
    """A constant, or else a small function of the variables, which is dropped if only shapes use it."""
    array = np.array(sizes, object)
    if is_fixed(array.flat):
        return constant(array.astype(dtype))
    scale = math.lcm(*map(denominator_of, array.flat))

    def element(at: tuple[Any, ...], values: list[Any]) -> Any:
        values = [tirx.const(one, "int64") if isinstance(one, int) else one for one in values]
        value, position = values[-1], flatten(at, array.shape)
        for index, other in enumerate(values[:-1]):
            value = tirx.Select(position == index, other, value)
        return (value if scale == 1 else value.astype("float32") * (1 / scale)).astype(dtype)

    scaled = [one * scale if isinstance(one, Size) else int(one * scale) for one in array.flat]
    key = ("sizes", dtype, array.shape, *array.flat)
    tensor = node.once(key, lambda: node.compute("sizes", array.shape, element, scaled))
    node.known.arrays[tensor] = array
    return tensor


def _moved(node: Node) -> list[relax.Expr] | None:
    """The operator moves the elements' numbers in a table instead."""
    table: list[Any] = []
    inputs, moved = list(node.inputs), range(len(node.inputs))[MOVES[node.op]]
    for index in moved:
        array = _exact(node.array(index))
        inputs[index] = constant(len(table) + np.arange(array.size).reshape(array.shape))
        table.extend(array.flat)
    if "reduction" in node.attrs or not all(value is None or is_constant(value) for value in inputs):
        return None
    if _output_size(node.with_inputs(*inputs)) > MOST_SIZES:
        return None
    numbers, dtype = node.with_inputs(*inputs).try_to_evaluate(), dtype_of(node.input(moved[0]))
    if numbers is None or any(one.size > MOST_SIZES for one in numbers):
        return None
    return [tensor_of(node, np.array(table, object)[one], dtype) for one in numbers]


def _computed(node: Node, arrays: list[Any]) -> tuple[Any, str] | None:
    dtype, function = dtype_of(node.input(0)), ELEMENTWISE.get(node.op)
    if node.op in ("ReduceProd", "ReduceSum") and "noop_with_empty_axes" not in node.attrs:
        axes = tuple(node.axes()) or None
        reduce = np.prod if node.op == "ReduceProd" else np.sum
        return reduce(arrays[0], axes, keepdims=bool(node.attrs.get("keepdims", 1))), dtype
    if node.op == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attrs["to"]).name
        casts: dict[str, Callable[..., Any]] = {"bool": bool, "int32": _whole, "int64": _whole}
        function = (casts | dict.fromkeys(("float32", "float64"), lambda size: size)).get(dtype)
    elif node.op == "Div" and "float" in dtype:
        function = _ratio
    elif node.op == "Mod" and (node.attrs.get("fmod") or "float" in dtype):
        return None
    if function is None:
        return None
    result = np.frompyfunc(function, len(arrays), 1)(*map(_exact, arrays))
    return _exact(result), "bool" if node.op in COMPARISONS else dtype


def _whole(value: Any) -> Any:
    if denominator_of(value) == 1:
        return value
    return math.floor(value) if value >= 0 else math.ceil(value)


def _ratio(a: Any, b: Any) -> Any:
    if isinstance(b, Size) or not b:
        raise Unsettled(f"{a} / {b} is not an exact size")
    return a * (1 / Fraction(b))


def _exact(values: Any) -> np.ndarray:
    """As Python's numbers. Sizes in floating point are followed only while nothing is rounded."""
    array = np.array(values, object)
    for at, value in np.ndenumerate(array):
        if isinstance(value, float) and math.isfinite(value):
            array[at] = value = Fraction(value)
        if isinstance(value, float) or FINEST_STEP % denominator_of(value):
            raise Unsettled("it comes from symbolic sizes through floating-point arithmetic that rounds")
    return array
