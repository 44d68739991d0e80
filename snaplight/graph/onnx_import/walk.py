"""Walks an ONNX graph, folding shape arithmetic and converting the other nodes to Relax.

TVM's `from_onnx` serialises the whole model for the checker, prints when it fails, and loses track of shapes
that are computed in the graph. So only its converters for single operators are used. Every `Shape` is known
in terms of the inputs' sizes, and with it everything computed from shapes.
"""

import contextlib
import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import tvm
from onnx import numpy_helper
from tvm import relax

from snaplight.analysis.extents import BOUNDS
from snaplight.errors import ModelError, first_line
from snaplight.graph.conditions import LOWER_BOUNDS
from snaplight.graph.onnx_import.agreement import check_extents
from snaplight.graph.onnx_import.control_flow import CONTROL_FLOW
from snaplight.graph.onnx_import.converters import ALL_CONVERTERS
from snaplight.graph.onnx_import.definitions import STANDARD_DOMAINS, body_of, definition_of, opset_of
from snaplight.graph.onnx_import.dtypes import DTYPES, WIDENING, check_dtype, widened
from snaplight.graph.onnx_import.folding import fold, handles_sequences
from snaplight.graph.onnx_import.integers.converter import IntegerConverter
from snaplight.graph.onnx_import.integers.forms import MADE_UP, in_qdq_form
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
from snaplight.graph.onnx_import.sizes import Extent, Unsettled, Variable, at_bounds, in_scope, is_fixed
from snaplight.graph.onnx_import.weights import UNPACKED, dequantized_weight, weights_to_keep
from snaplight.graph.options import OVERSIZED, QUANTIZED
from snaplight.runtime.formulas import LARGEST_EXTENT

MOST_NODES = 500_000  # loops within loops could unroll for hours
OLDEST_OPSET = 7  # before it, broadcasting had other rules
PLAIN_CONSTANTS = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}

# An array is a constant of a type that no kernel has. A node is one whose converter left this output out.
Value: TypeAlias = relax.Expr | np.ndarray | onnx.NodeProto


def convert_graph(
    model: onnx.ModelProto, inputs: Mapping[str, tuple[Sequence[Extent], str]], variables: Sequence[Variable]
) -> tvm.IRModule:
    """The module for a model whose inputs have the given shapes and dtypes."""
    if (opset := min(opset_of(one, OLDEST_OPSET) for one in (model, *model.functions))) < OLDEST_OPSET:
        raise ModelError(f"opset {opset} is too old: convert the model to opset 11 or later")
    params = {
        name: relax.Var(_identifier(name, index), relax.TensorType(shape_expr(shape), dtype))
        for index, (name, (shape, dtype)) in enumerate(inputs.items())
    }
    builder = relax.BlockBuilder()
    walk, failure = _Walk(builder, model, params), None
    with in_scope(variables), builder.function("main", list(params.values()), {"num_input": len(params)}):
        with builder.dataflow():
            try:
                outputs = walk.tensors(model.graph)
            except ModelError as error:  # A builder that is dropped in mid-function prints a warning.
                outputs, failure = [], error
            result = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
        builder.emit_func_output(result)
        oversized = next(walk.oversized(), None)
    if failure:
        raise failure
    mod = relax.transform.DeadCodeElimination()(builder.get())
    if oversized:
        mod = mod.with_attr(OVERSIZED, oversized)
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
        self, builder: relax.BlockBuilder, model: onnx.ModelProto, inputs: Mapping[str, relax.Expr]
    ) -> None:
        self.builder = builder
        self.opset = opset_of(model, OLDEST_OPSET)
        self.functions = {(one.domain, one.name, one.overload): one for one in model.functions}
        self.values: MutableMapping[str, Value] = dict(inputs)
        self.kept = weights_to_keep(model.graph)
        self.count = 0  # of the nodes so far
        self.known = Known()
        self.integers = IntegerConverter(self._outputs)

    def tensors(self, graph: onnx.GraphProto) -> list[relax.Expr]:
        outputs = self.graph(graph)
        for declared, value in zip(graph.output, outputs, strict=True):
            if not isinstance(value.ty, relax.TensorType):
                raise ModelError(f"output {declared.name!r} is not a tensor of numbers")
        return outputs

    def oversized(self) -> Iterator[str]:
        """The tensors that are too large to store. They do no harm if they are fused away."""
        for name, value in self.values.items():
            if isinstance(getattr(value, "ty", None), relax.TensorType) and MADE_UP not in name:
                shape = list(map(at_bounds, shape_of(value)))
                if math.prod(shape) > LARGEST_EXTENT:
                    yield f"tensor {name!r} of shape {shape}"

    def graph(self, graph: onnx.GraphProto) -> list[relax.Expr]:
        for tensor in graph.initializer:
            with _blame(f"cannot read the weight {tensor.name!r}"):
                self._add_constant(tensor.name, numpy_helper.to_array(tensor))
        for proto in _live_nodes(graph):
            with _blame(_refusal(proto)):
                for part in in_qdq_form(proto, lambda name: len(shape_of(self._value(name)))):
                    self._add(part)
        with _blame("cannot import the graph's outputs"):
            return [self._value(output.name) for output in graph.output]

    def _subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Value], opset: int = 0) -> list[relax.Expr]:
        """Its names hide those outside it, and end with it."""
        outer = self.values, self.kept, self.opset
        self.values = ChainMap(dict(zip((one.name for one in graph.input), inputs, strict=True)), self.values)
        self.kept, self.opset = set(), opset or self.opset
        try:
            return self.graph(graph)
        finally:
            self.values, self.kept, self.opset = outer

    def _by_definition(self, proto: onnx.NodeProto, node: Node) -> list[relax.Expr]:
        if not (found := definition_of(proto, node)):
            raise NotImplementedError("the operator is not supported")
        try:
            return self._subgraph(found[0], [one for one in node.inputs if one is not None], found[1])
        except ModelError as error:  # The model does not have the nodes that this names.
            raise error.__cause__ or error from None

    def _call(self, function: onnx.FunctionProto, proto: onnx.NodeProto) -> None:
        body, opset = body_of(function, proto, function.attribute_proto, self.opset)
        inputs = [self._lookup(name) for name in proto.input if name]
        self.values.update(zip(proto.output, self._subgraph(body, inputs, opset), strict=True))

    def _add_constant(self, name: str, array: np.ndarray) -> None:
        self.values[name] = constant(array) if array.dtype.name in DTYPES else array

    def _lookup(self, name: str) -> Value:
        if name not in self.values:
            raise ValueError(f"nothing computes {name!r}")
        return self.values[name]

    def _value(self, name: str, reader: str = "") -> relax.Expr:
        value = self._lookup(name)
        if isinstance(value, onnx.NodeProto):
            raise ModelError(f"{_refusal(value)}: its output {name!r} is not supported")
        if isinstance(value, np.ndarray):
            return constant(widened(value) if reader in WIDENING else value)
        return value

    def _add(self, proto: onnx.NodeProto) -> None:
        op, self.count = _name(proto), self.count + 1
        if self.count > MOST_NODES:
            raise ValueError(f"with its loops unrolled, the graph has more than {MOST_NODES:,} nodes")
        if function := self.functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._call(function, proto)
        attrs = {attr.name: onnx.helper.get_attribute_value(attr) for attr in proto.attribute}
        if op == "Constant" and (array := _constant_of(attrs)) is not None:
            return self._add_constant(proto.output[0], array)
        attrs = {name: tuple(v) if isinstance(v, list) else v for name, v in attrs.items() if v != []}
        inputs = [self._value(name, op) if name else None for name in proto.input]
        if op.endswith("GatherBlockQuantized") and isinstance(self.values[proto.input[0]], np.ndarray):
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
        self.values.update(dict.fromkeys(proto.output[len(outputs) :], proto))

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
        try:
            check_extents(node)
            result = self._emit(ALL_CONVERTERS[node.op](node), node)
        except (AttributeError, TypeError, ValueError):
            node.require_inputs()  # only now, since exporters leave out some that are never read
            raise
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
    needed, live = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(_names_read(node))
            live.append(node)
    return live[::-1]


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """A node's graphs read outer values without listing them."""
    yield from filter(None, node.input)
    for graph in (attr.g for attr in node.attribute if attr.HasField("g")):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from _names_read(inner)


def _constant_of(attrs: Mapping[str, Any]) -> np.ndarray | None:
    if "value" in attrs:
        return numpy_helper.to_array(attrs["value"])
    return next((np.array(attrs[key], dtype) for key, dtype in PLAIN_CONSTANTS.items() if key in attrs), None)


def _identifier(name: str, index: int) -> str:
    return name if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) else f"_input{index}"


def _name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _refusal(node: onnx.NodeProto) -> str:
    return f"cannot import {_name(node)} (node {node.name or ', '.join(filter(None, node.output))!r})"


@contextlib.contextmanager
def _blame(culprit: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # TVM's converters raise every kind, assertions included.
        raise ModelError(f"{culprit}: {first_line(error)}") from error
