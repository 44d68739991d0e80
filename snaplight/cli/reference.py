"""What onnxruntime computes for a model, and how near to it a right answer lies."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType

import numpy as np
import onnx

from snaplight.cli.steps import roundings
from snaplight.errors import InputError, ModelError

FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 2e-2
FLOAT16_SUMS_TOLERANCE = 5e-2
# One flipped rounding flips more in the next layer. onnxruntime's own two forms of a network differ by 5e-2.
QUANTIZED_TOLERANCE = 1e-1
INTEGER_PRODUCTS = ("MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul")


def load_onnxruntime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError as error:
        raise InputError("--check needs onnxruntime: pip install 'snaplight[check]'") from error
    return onnxruntime


def reference_outputs(source: str | onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    if isinstance(source, str):
        name, model = source, onnx.load(source, format="protobuf", load_external_data=False)
    else:
        name, model = "the model", source
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it would log each error as well as raise it
    # The reference is the graph as it is written.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if _may_saturate(model):
        options.add_session_config_entry("session.x64quantprecision", "1")  # acts as a graph optimisation
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    try:
        data = source if isinstance(source, str) else source.SerializeToString()
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=False)
        return session.run(None, dict(inputs))
    except Exception as error:  # its errors share no other base
        raise ModelError(f"onnxruntime cannot run {name}: {' '.join(str(error).split())}") from error


def tolerance(model: onnx.ModelProto, dtype: str | None, accumulate: str) -> float:
    if roundings(model):
        return QUANTIZED_TOLERANCE
    if dtype != "float16" and not _computes_in_float16(model):
        return FLOAT32_TOLERANCE
    return FLOAT16_SUMS_TOLERANCE if accumulate == "float16" else FLOAT16_TOLERANCE


def _may_saturate(model: onnx.ModelProto) -> bool:
    """Without VNNI, onnxruntime's x86 kernels for uint8 by int8 add pairs of products in 16 bits.

    Its remedy makes the weights unsigned, for which it has no kernels if the data is signed.
    """
    signed = {one.name for one in model.graph.initializer if one.data_type == onnx.TensorProto.INT8}
    products = [node for node in model.graph.node if node.op_type in INTEGER_PRODUCTS]
    return bool(products) and not any(signed.intersection(node.input[2:3]) for node in products)


def _computes_in_float16(model: onnx.ModelProto) -> bool:
    """Weights that are only stored as float16, and cast up, lose nothing and do not count."""
    half, graph = onnx.TensorProto.FLOAT16, model.graph
    nodes = [*graph.node, *(node for function in model.functions for node in function.node)]
    operands = {name for node in nodes if node.op_type != "Cast" for name in node.input}
    casts = [one for node in nodes if node.op_type == "Cast" for one in node.attribute if one.name == "to"]
    return (
        any(value.type.tensor_type.elem_type == half for value in (*graph.input, *graph.output))
        or any(tensor.data_type == half and tensor.name in operands for tensor in graph.initializer)
        or any(cast.i == half for cast in casts)
    )
