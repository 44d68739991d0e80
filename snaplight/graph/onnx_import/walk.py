"""Walks an ONNX graph, folding shape arithmetic and converting the other nodes to Relax.

TVM's `from_onnx` serialises the whole model for the checker, prints when it fails, and loses track of shapes
that are computed in the graph. So only its converters for single operators are used. The inputs' shapes are
static, which makes every `Shape` a constant, and with it everything computed from shapes.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import onnx.inliner
import tvm
from onnx import numpy_helper
from tvm import relax

from snaplight.errors import ModelError
from snaplight.graph.onnx_import.integers.converter import IntegerConverter
from snaplight.graph.onnx_import.integers.forms import CONTRIB, in_qdq_form
from snaplight.graph.onnx_import.integers.operators import INTEGER_CONVERTERS
from snaplight.graph.onnx_import.node import TVM_CONVERTERS, Node, constant, is_constant, shape_of
from snaplight.graph.onnx_import.operators import CONVERTERS
from snaplight.graph.options import QUANTIZED
from snaplight.graph.region import static_shape

STANDARD_DOMAINS = ("", "ai.onnx")
# The operators of onnxruntime's own domain that TVM converts.
CONTRIB_OPERATORS = ("BiasGelu", "FastGelu", "Gelu", "SkipLayerNormalization", "EmbedLayerNormalization")
OLDEST_OPSET = 7  # before it, broadcasting had other rules
OWN_CONVERTERS = CONVERTERS | INTEGER_CONVERTERS


def convert_graph(model: onnx.ModelProto, inputs: Mapping[str, tuple[tuple[int, ...], str]]) -> tvm.IRModule:
    """The module for a model whose inputs have the given shapes and dtypes."""
    opset = max(
        (entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS),
        default=OLDEST_OPSET,
    )
    if opset < OLDEST_OPSET:
        raise ModelError(f"opset {opset} is too old: convert the model to opset 11 or later")
    if model.functions:
        with _blame("cannot inline the model's functions"):
            model = onnx.inliner.inline_local_functions(model)
    params = {
        name: relax.Var(_identifier(name, index), relax.TensorType(shape, dtype))
        for index, (name, (shape, dtype)) in enumerate(inputs.items())
    }
    builder = relax.BlockBuilder()
    walk, failure = _Walk(builder, opset, dict(params)), None
    with builder.function("main", list(params.values()), {"num_input": len(params)}):
        with builder.dataflow():
            try:
                outputs = walk.graph(model.graph)
            except ModelError as error:  # A builder that is dropped in mid-function prints a warning.
                outputs, failure = [], error
            result = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
        builder.emit_func_output(result)
    if failure:
        raise failure
    if walk.integers.has_integer_activations:
        return relax.transform.DeadCodeElimination()(builder.get()).with_attr(QUANTIZED, True)
    return builder.get()


def first_line(error: Exception) -> str:
    # Relax spells out an operator's whole definition where it means its name.
    text = re.sub(r'ir\.Op\(.*?name="([\w.]+)".*?support_level=\d+\)', r"\1", str(error))
    return text.strip().partition("\n")[0][:300] or type(error).__name__


class _Walk:
    def __init__(self, builder: relax.BlockBuilder, opset: int, values: dict[str, relax.Expr]) -> None:
        self.builder = builder
        self.opset = opset
        self.values = values
        self.unconverted: dict[str, onnx.NodeProto] = {}  # optional outputs that a converter left out
        self.integers = IntegerConverter(self._outputs)

    def graph(self, graph: onnx.GraphProto) -> list[relax.Expr]:
        for tensor in graph.initializer:
            with _blame(f"cannot read the weight {tensor.name!r}"):
                self.values[tensor.name] = constant(numpy_helper.to_array(tensor))
        for proto in _live_nodes(graph):
            with _blame(_refusal(proto)):
                for part in in_qdq_form(proto, lambda name: len(shape_of(self._value(name)))):
                    self._add(part)
        with _blame("cannot import the graph's outputs"):
            return [self._value(output.name) for output in graph.output]

    def _value(self, name: str) -> relax.Expr:
        if name in self.unconverted:
            raise ModelError(f"{_refusal(self.unconverted[name])}: its output {name!r} is not supported")
        if name not in self.values:
            raise ValueError(f"nothing computes {name!r}")
        return self.values[name]

    def _add(self, proto: onnx.NodeProto) -> None:
        contrib = proto.domain == CONTRIB and proto.op_type in CONTRIB_OPERATORS
        if proto.domain not in STANDARD_DOMAINS and not contrib:
            raise NotImplementedError("the operator is not supported")
        inputs = [self._value(name) if name else None for name in proto.input]
        attrs = {attr.name: onnx.helper.get_attribute_value(attr) for attr in proto.attribute}
        attrs = {name: tuple(v) if isinstance(v, list) else v for name, v in attrs.items() if v != []}
        node = Node(proto.op_type, inputs, attrs, len(proto.output), self.opset, self.builder)
        outputs = self.integers.outputs(node)
        self.values.update(zip(proto.output, outputs, strict=False))
        self.unconverted.update(dict.fromkeys(proto.output[len(outputs) :], proto))

    def _outputs(self, node: Node) -> list[relax.Expr]:
        if node.op == "Identity":
            return node.inputs
        if node.op == "If":
            return self.graph(node.attrs["then_branch" if node.values(0)[0] else "else_branch"])
        if (arrays := _fold(node)) is not None:
            return [constant(array) for array in arrays]
        if node.op not in OWN_CONVERTERS and node.op not in TVM_CONVERTERS:
            raise NotImplementedError("the operator is not supported")
        result = self._emit(OWN_CONVERTERS.get(node.op, Node.convert_with_tvm)(node))
        if _handles_sequences(node) or not isinstance(result.ty, relax.TupleType):
            return [result]
        return [self._emit(result[index]) for index in range(min(node.outputs, len(result.ty.fields)))]

    def _emit(self, value: relax.Expr) -> relax.Expr:
        value = self.builder.normalize(value)
        if isinstance(value.ty, relax.TensorType) and static_shape(value.ty) is None:
            raise ValueError("the shape of its output depends on the data")
        if isinstance(value, relax.Var | relax.Tuple) or is_constant(value):
            return value
        return self.builder.emit(value)


def _fold(node: Node) -> list[np.ndarray] | None:
    """The node's outputs, if they are known at compile time."""
    if node.op == "Constant" and "value" in node.attrs:
        return [numpy_helper.to_array(node.attrs["value"])]
    if node.op == "Shape":
        return [np.array(shape_of(node.input(0))[node.attrs.get("start") : node.attrs.get("end")], np.int64)]
    if node.op == "Size":
        return [np.array(math.prod(shape_of(node.input(0))), np.int64)]
    random = node.op.startswith("Random") or node.op in ("Bernoulli", "Multinomial")
    if (
        random
        or _handles_sequences(node)
        or not all(value is None or is_constant(value) for value in node.inputs)
    ):
        return None
    return node.try_to_evaluate()


def _live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that an output depends on: an unsupported operator elsewhere does no harm."""
    if any(node.op_type == "If" for node in graph.node):  # Its branches read values without listing them.
        return list(graph.node)
    needed, live = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            live.append(node)
    return live[::-1]


def _handles_sequences(node: Node) -> bool:
    return "Sequence" in node.op or "Optional" in node.op


def _identifier(name: str, index: int) -> str:
    return name if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) else f"_input{index}"


def _refusal(node: onnx.NodeProto) -> str:
    op = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    return f"cannot import {op} (node {node.name or ', '.join(node.output)!r})"


@contextlib.contextmanager
def _blame(culprit: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # TVM's converters raise every kind, assertions included.
        raise ModelError(f"{culprit}: {first_line(error)}") from error
