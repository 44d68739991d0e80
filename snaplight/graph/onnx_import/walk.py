"""Walks an ONNX graph, folding shape arithmetic and converting the other nodes to Relax.

TVM's `from_onnx` serialises the whole model for the checker, prints when it fails, and loses track of shapes
that are computed in the graph. So only its converters for single operators are used. Every `Shape` is known
in terms of the inputs' sizes, and with it everything computed from shapes.
"""

import contextlib
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence

import numpy as np
import onnx
import onnx.inliner
import tvm
from onnx import numpy_helper
from tvm import relax

from snaplight.analysis.extents import BOUNDS
from snaplight.errors import ModelError, first_line
from snaplight.graph.conditions import LOWER_BOUNDS
from snaplight.graph.onnx_import.agreement import check_extents
from snaplight.graph.onnx_import.control_flow import CONTROL_FLOW
from snaplight.graph.onnx_import.converters import ALL_CONVERTERS
from snaplight.graph.onnx_import.definitions import definition_of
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
from snaplight.graph.onnx_import.shaping import SHAPING_INPUTS
from snaplight.graph.onnx_import.sizes import Extent, Unsettled, Variable, in_scope, is_fixed
from snaplight.graph.onnx_import.weights import UNPACKED, dequantized_weight, weights_to_keep
from snaplight.graph.options import QUANTIZED

STANDARD_DOMAINS = ("", "ai.onnx")
MOST_NODES = 500_000  # loops within loops could unroll for hours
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
                outputs = walk.tensors(model.graph)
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
                LOWER_BOUNDS: {variable.name: variable.least for variable in variables},
                BOUNDS: {variable.name: variable.most for variable in variables},
            }
        )
    return mod.with_attr(QUANTIZED, True) if walk.integers.has_integer_activations else mod


class _Walk:
    def __init__(
        self, builder: relax.BlockBuilder, opset: int, values: dict[str, relax.Expr], kept: set[str]
    ) -> None:
        self.builder = builder
        self.opset = opset
        self.values: MutableMapping[str, relax.Expr] = values
        self.unconverted: dict[str, onnx.NodeProto] = {}  # optional outputs that a converter left out
        self.kept = kept  # weights that stay quantised
        self.narrow: dict[str, np.ndarray] = {}  # constants of types that no kernel has
        self.count = 0  # of the nodes so far
        self.known = Known()
        self.integers = IntegerConverter(self._outputs)

    def tensors(self, graph: onnx.GraphProto) -> list[relax.Expr]:
        outputs = self.graph(graph)
        for declared, value in zip(graph.output, outputs, strict=True):
            if not isinstance(value.ty, relax.TensorType):
                raise ModelError(f"output {declared.name!r} is not a tensor of numbers")
        return outputs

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

    def _subgraph(
        self, graph: onnx.GraphProto, inputs: Sequence[relax.Expr], opset: int = 0
    ) -> list[relax.Expr]:
        """Its names hide those outside it, and end with it."""
        outer = self.values, self.narrow, self.unconverted, self.opset
        self.values = ChainMap(dict(zip((one.name for one in graph.input), inputs, strict=True)), self.values)
        self.narrow, self.unconverted = dict(self.narrow), dict(self.unconverted)
        self.opset = opset or self.opset
        try:
            return self.graph(graph)
        finally:
            self.values, self.narrow, self.unconverted, self.opset = outer

    def _by_definition(self, proto: onnx.NodeProto, node: Node) -> list[relax.Expr]:
        if not (found := definition_of(proto, node)):
            raise NotImplementedError("the operator is not supported")
        try:
            return self._subgraph(found[0], [one for one in node.inputs if one is not None], found[1])
        except ModelError as error:  # The model does not have the nodes that this names.
            raise error.__cause__ or error from None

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
        op, self.count = _name(proto), self.count + 1
        if self.count > MOST_NODES:
            raise ValueError(f"with its loops unrolled, the graph has more than {MOST_NODES:,} nodes")
        attrs = {attr.name: onnx.helper.get_attribute_value(attr) for attr in proto.attribute}
        attrs = {name: tuple(v) if isinstance(v, list) else v for name, v in attrs.items() if v != []}
        if op == "Constant" and "value" in attrs:
            return self._add_constant(proto.output[0], attrs["value"])
        inputs = [self._value(name, op) if name else None for name in proto.input]
        if op.endswith("GatherBlockQuantized") and proto.input[0] in self.narrow:
            attrs[UNPACKED] = 1
        node = Node(op, inputs, attrs, len(proto.output), self.opset, self.builder, self.known)
        for index in SHAPING_INPUTS.get(proto.op_type, ()):
            node.values(index)
        if op in CONTROL_FLOW:
            outputs = CONTROL_FLOW[op](node, self._subgraph)
        elif op not in ALL_CONVERTERS:
            outputs = fold(node) or self._by_definition(proto, node)
        elif (
            op == "DequantizeLinear"
            and proto.output[0] in self.kept
            and (weight := dequantized_weight(node)) is not None
        ):
            outputs = [weight]
        else:
            outputs = self.integers.outputs(node)
        self.values.update(zip(proto.output, outputs, strict=False))
        self.unconverted.update(dict.fromkeys(proto.output[len(outputs) :], proto))

    def _outputs(self, node: Node) -> list[relax.Expr]:
        if node.op == "Identity":
            return node.inputs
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
        check_extents(node)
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
    if any(node.op_type in CONTROL_FLOW for node in graph.node):  # They read values without listing them.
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
