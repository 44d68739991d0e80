"""Operators that are a graph of simpler ones: a model's own functions, and many of ONNX's."""

from collections.abc import Iterable

import onnx
from onnx import helper

from snaplight.graph.onnx_import.node import Node, type_of

STANDARD_DOMAINS = ("", "ai.onnx")


def definition_of(proto: onnx.NodeProto, node: Node) -> tuple[onnx.GraphProto, int] | None:
    """The graph that computes this node from the inputs that it has, and that graph's opset."""
    if "." in node.op or not onnx.defs.has(node.op, node.opset):
        return None
    schema = onnx.defs.get_schema(node.op, node.opset)
    versions = [one for one in schema.all_function_opset_versions if one <= node.opset]  # type: ignore[attr-defined]
    if not versions:
        return None
    if (version := max(versions)) in schema.function_opset_versions:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [type_of(value).SerializeToString() for value in node.inputs]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        text = build(version, proto.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        node.require_fixed()
        return None
    defaults = [one.default_value for one in schema.attributes.values() if one.default_value.name]
    return body_of(function, proto, defaults, version)


def body_of(
    function: onnx.FunctionProto, call: onnx.NodeProto, defaults: Iterable[onnx.AttributeProto], opset: int
) -> tuple[onnx.GraphProto, int]:
    """As `definition_of`. ONNX's inliner drops a function's defaults, and skips one of another opset."""
    given = [name for name, passed in zip(function.input, call.input, strict=False) if passed]
    wanted = function.output[: len(call.output)]
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (given, wanted))
    graph = helper.make_graph(function.node, call.op_type, inputs, outputs)
    attrs = {attr.name: attr for attr in (*defaults, *call.attribute)}
    _bind(graph, attrs, set(function.input) - set(given))
    return graph, opset_of(function, opset)


def opset_of(owner: onnx.ModelProto | onnx.FunctionProto, default: int) -> int:
    return max((one.version for one in owner.opset_import if one.domain in STANDARD_DOMAINS), default=default)


def _bind(graph: onnx.GraphProto, attrs: dict[str, onnx.AttributeProto], absent: set[str]) -> None:
    """Gives the definition's nodes the operator's attributes, and takes the absent inputs from them."""
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attr in list(node.attribute):
            if attr.ref_attr_name in attrs:
                name = attr.name
                attr.CopyFrom(attrs[attr.ref_attr_name])
                attr.name = name
            elif attr.ref_attr_name:
                node.attribute.remove(attr)
            elif attr.HasField("g"):
                _bind(attr.g, attrs, absent)
