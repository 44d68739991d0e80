"""Walks an ONNX graph, folding shape arithmetic and converting the other nodes to Relax.

TVM's `from_onnx` serialises the whole model for the checker, prints when it fails, and loses track of shapes
that are computed in the graph. So only its converters for single operators are used. Every `Shape` is known
in terms of the inputs' sizes, and with it everything computed from shapes.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx.inliner
import tvm
from onnx import numpy_helper
from tvm import relax

from snaplight.errors import ModelError
from snaplight.graph.onnx_import.converters import ALL_CONVERTERS
from snaplight.graph.onnx_import.dtypes import DTYPES, WIDENING, check_dtype, widened
from snaplight.graph.onnx_import.folding import fold, handles_sequences
from snaplight.graph.onnx_import.integers.converter import IntegerConverter
from snaplight.graph.onnx_import.integers.forms import in_qdq_form
from snaplight.graph.onnx_import.movements import broadcast
from snaplight.graph.onnx_import.node import (
    Known,
    Node,
    constant,
    dtype_of,
    is_constant,
    shape_expr,
    shape_of,
)
from snaplight.graph.onnx_import.sizes import Extent, Unsettled, Variable, in_scope, is_fixed
from snaplight.graph.onnx_import.weights import UNPACKED, dequantized_weight, weights_to_keep
from snaplight.graph.options import QUANTIZED

STANDARD_DOMAINS = ("", "ai.onnx")
OLDEST_OPSET = 7  # before it, broadcasting had other rules


def convert_graph(
    model: onnx.ModelProto, inputs: Mapping[str, tuple[Sequence[Extent], str]], variables: Sequence[Variable]
) -> tvm.IRModule:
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
        name: relax.Var(_identifier(name, index), relax.TensorType(shape_expr(shape), dtype))
        for index, (name, (shape, dtype)) in enumerate(inputs.items())
    }
    builder = relax.BlockBuilder()
    walk, failure = _Walk(builder, opset, dict(params), weights_to_keep(model.graph)), None
    with in_scope(variables), builder.function("main", list(params.values()), {"num_input": len(params)}):
        with builder.dataflow():
            try:
                outputs = walk.graph(model.graph)
            except ModelError as error:  # A builder that is dropped in mid-function prints a warning.
                outputs, failure = [], error
            result = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
        builder.emit_func_output(result)
    if failure:
        raise failure
    mod = relax.transform.DeadCodeElimination()(builder.get())
    if variables:
        mod["main"] = mod["main"].with_attr(
            {
                "tir_var_lower_bound": {variable.name: variable.least for variable in variables},
                "tir_var_upper_bound": {variable.name: variable.most for variable in variables},
            }
        )
    return mod.with_attr(QUANTIZED, True) if walk.integers.has_integer_activations else mod


def first_line(error: Exception) -> str:
    # Relax spells out an operator's whole definition where it means its name.
    text = re.sub(r'ir\.Op\(.*?name="([\w.]+)".*?support_level=\d+\)', r"\1", str(error))
    return text.strip().partition("\n")[0][:300] or type(error).__name__


class _Walk:
    def __init__(
        self, builder: relax.BlockBuilder, opset: int, values: dict[str, relax.Expr], kept: set[str]
    ) -> None:
        self.builder = builder
        self.opset = opset
        self.values = values
        self.unconverted: dict[str, onnx.NodeProto] = {}  # optional outputs that a converter left out
        self.kept = kept  # weights that stay quantised
        self.narrow: dict[str, np.ndarray] = {}  # constants of types that no kernel has
        self.known = Known()
        self.integers = IntegerConverter(self._outputs)

    def graph(self, graph: onnx.GraphProto) -> list[relax.Expr]:
        for tensor in graph.initializer:
            with _blame(f"cannot read the weight {tensor.name!r}"):
                self._add_constant(tensor.name, tensor)
        for proto in _live_nodes(graph):
            with _blame(_refusal(proto)):
                for part in in_qdq_form(proto, lambda name: len(shape_of(self._value(name)))):
                    self._add(part)
        with _blame("cannot import the graph's outputs"):
            return [self._value(output.name) for output in graph.output]

    def _add_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        array = numpy_helper.to_array(tensor)
        if array.dtype.name in DTYPES:
            self.values[name] = constant(array)
        else:
            self.narrow[name] = array

    def _value(self, name: str, reader: str = "") -> relax.Expr:
        if name in self.unconverted:
            raise ModelError(f"{_refusal(self.unconverted[name])}: its output {name!r} is not supported")
        if name in self.narrow:
            return constant(widened(self.narrow[name]) if reader in WIDENING else self.narrow[name])
        if name not in self.values:
            raise ValueError(f"nothing computes {name!r}")
        return self.values[name]

    def _add(self, proto: onnx.NodeProto) -> None:
        op = _name(proto)
        attrs = {attr.name: onnx.helper.get_attribute_value(attr) for attr in proto.attribute}
        attrs = {name: tuple(v) if isinstance(v, list) else v for name, v in attrs.items() if v != []}
        if op == "Constant" and "value" in attrs:
            return self._add_constant(proto.output[0], attrs["value"])
        inputs = [self._value(name, op) if name else None for name in proto.input]
        if op.endswith("GatherBlockQuantized") and proto.input[0] in self.narrow:
            attrs[UNPACKED] = 1
        node = Node(op, inputs, attrs, len(proto.output), self.opset, self.builder, self.known)
        weight = dequantized_weight(node) if self.kept.intersection(proto.output) else None
        outputs = self.integers.outputs(node) if weight is None else [weight]
        self.values.update(zip(proto.output, outputs, strict=False))
        self.unconverted.update(dict.fromkeys(proto.output[len(outputs) :], proto))

    def _outputs(self, node: Node) -> list[relax.Expr]:
        if node.op == "Identity":
            return node.inputs
        if node.op == "If":
            return self.graph(node.attrs["then_branch" if node.values(0)[0] else "else_branch"])
        try:
            if (outputs := fold(node)) is not None:
                return outputs
            doubt = next((self.known.doubts[one] for one in node.inputs if one in self.known.doubts), None)
        except Unsettled as error:  # It can still be computed in each run, which will do for all but a shape.
            doubt = str(error)
        outputs = self._converted(node)
        if doubt and all(self._follows_from_sizes(one) for one in node.inputs):
            self.known.doubts.update(dict.fromkeys(outputs, doubt))
        return outputs

    def _follows_from_sizes(self, value: relax.Expr | None) -> bool:
        return value is None or is_constant(value) or value in self.known.arrays or value in self.known.doubts

    def _converted(self, node: Node) -> list[relax.Expr]:
        if node.op not in ALL_CONVERTERS:
            raise NotImplementedError("the operator is not supported")
        result = self._emit(ALL_CONVERTERS[node.op](node), node)
        if handles_sequences(node) or not isinstance(result.ty, relax.TupleType):
            return [result]
        return [self._emit(result[index], node) for index in range(min(node.outputs, len(result.ty.fields)))]

    def _emit(self, value: relax.Expr, node: Node) -> relax.Expr:
        value = self.builder.normalize(value)
        if isinstance(value.ty, relax.TensorType):
            if not isinstance(value.ty.shape, relax.ShapeExpr):
                shapes = [shape_of(one) for one in node.inputs if one is not None]
                if not all(map(is_fixed, shapes)):
                    broadcast(*shapes)  # Relax gives up on extents that it cannot match. This names them.
                raise ValueError("the shape of its output depends on the data")
            check_dtype(dtype_of(value))
            shape_of(value)  # refuses a variable that is not one of the inputs'
        return value if isinstance(value, relax.Tuple) else node.emit(value)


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


def _identifier(name: str, index: int) -> str:
    return name if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) else f"_input{index}"


def _name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _refusal(node: onnx.NodeProto) -> str:
    return f"cannot import {_name(node)} (node {node.name or ', '.join(node.output)!r})"


@contextlib.contextmanager
def _blame(culprit: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # TVM's converters raise every kind, assertions included.
        raise ModelError(f"{culprit}: {first_line(error)}") from error
