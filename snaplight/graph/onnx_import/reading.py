"""Reads an ONNX model, fixes the shapes of its inputs, and imports it as a Relax module."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import tvm
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.external_data_helper import (
    ExternalDataInfo,
    _get_all_tensors,
    load_external_data_for_model,
    uses_external_data,
)

from snaplight.errors import ModelError, first_line
from snaplight.files import checked_path
from snaplight.graph.onnx_import.dimensions import input_extents, variables_of, with_sums_marked
from snaplight.graph.onnx_import.dtypes import DTYPES
from snaplight.graph.onnx_import.walk import convert_graph
from snaplight.graph.shapes import ANY_RANK, UNNAMED, Bounds, Shape, Shapes, bound_shapes, checked_bounds


def read_onnx(source: str | os.PathLike | onnx.ModelProto) -> onnx.ModelProto:
    """The model with all its data in memory. A proto is checked and returned as it is, without a copy."""
    if isinstance(source, onnx.ModelProto):
        model, name = source, "the proto"
    else:
        model = _read_file(name := checked_path(source))
    # Foreign bytes, and a file cut between two fields, can still parse.
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise ModelError(f"{name} is not a complete ONNX model")
    for tensor in filter(uses_external_data, _get_all_tensors(model)):
        raise ModelError(f"the external data of {tensor.name!r} is not loaded: pass the model's path instead")
    for text in _names_in(model.graph):
        if isinstance(text, bytes):  # as protobuf gives what it cannot decode
            raise ModelError(f"{name} is damaged: the name {text!r} is not UTF-8")
    return model


def external_files(path: str | Path) -> Iterator[Path]:
    """Those that hold a model's weights, as far as it can be read. A loaded proto no longer names them."""
    with contextlib.suppress(TypeError, ValueError):
        for tensor in filter(uses_external_data, _get_all_tensors(_without_external_data(path))):
            yield Path(path).parent / ExternalDataInfo(tensor).location


def onnx_inputs(model: onnx.ModelProto) -> dict[str, tuple[Shape, str]]:
    """The shape and dtype of each input that is not a weight. A symbolic dimension is a string."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: _describe(value) for value in model.graph.input if value.name not in weights}
    names = {dim for shape, _ in inputs.values() for dim in shape}
    return {name: (with_sums_marked(shape, names), dtype) for name, (shape, dtype) in inputs.items()}


def import_onnx(model: onnx.ModelProto, shapes: Shapes, bounds: Bounds | None = None) -> tvm.IRModule:
    """A module whose `main` has constant weights, and the graph's inputs and outputs in order.

    A dimension that `bounds` names stays a variable, and `shapes` must fix every other symbolic one. Several
    outputs are returned as a tuple.
    """
    inputs, bounds = onnx_inputs(read_onnx(model)), checked_bounds(bounds)
    declared = {name: shape for name, (shape, _) in inputs.items()}
    named = bound_shapes(declared, shapes, bounds)
    variables = variables_of(model.graph, named, bounds)
    extents = input_extents(declared, named, variables)
    return convert_graph(model, {name: (extents[name], inputs[name][1]) for name in inputs}, variables)


def _names_in(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    for value in (*graph.input, *graph.output):
        yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    yield from (tensor.name for tensor in graph.initializer)
    for node in graph.node:
        yield from (node.domain, node.op_type, *node.input, *node.output)


def _without_external_data(path: str | Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"{path} is not a complete ONNX model") from error


def _read_file(path: str) -> onnx.ModelProto:
    model = _without_external_data(path)
    try:
        load_external_data_for_model(model, os.path.dirname(path))  # noqa: PTH120
    except (OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read the external data of {path}: {first_line(error)}") from error
    return model


def _describe(value: onnx.ValueInfoProto) -> tuple[Shape, str]:
    tensor = value.type.tensor_type
    if tensor.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise ModelError(f"input {value.name!r} is not a tensor of numbers")
    known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if known else tensor.elem_type
    if dtype not in DTYPES:
        raise ModelError(f"input {value.name!r} has the element type {dtype}, which is not supported")
    # Some exporters write -1 or 0 for a free dimension.
    shape = tuple(
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or UNNAMED for dim in tensor.shape.dim
    )
    return (shape if tensor.HasField("shape") else ANY_RANK), dtype
