"""What onnxruntime computes for a model, and how near to it a right answer lies."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType

import numpy as np
import onnx

from snaplight.errors import InputError, ModelError

FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 2e-2
FLOAT16_SUMS_TOLERANCE = 5e-2


def load_onnxruntime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError as error:
        raise InputError("--check needs onnxruntime: pip install 'snaplight[check]'") from error
    return onnxruntime


def reference_outputs(path: str, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it would log each error as well as raise it
    # The reference is the graph as it is written.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
        return session.run(None, dict(inputs))
    except Exception as error:  # its errors share no other base
        raise ModelError(f"onnxruntime cannot run {path}: {' '.join(str(error).split())}") from error


def tolerance(model: onnx.ModelProto, dtype: str | None, accumulate: str) -> float:
    if dtype != "float16" and not _computes_in_float16(model):
        return FLOAT32_TOLERANCE
    return FLOAT16_SUMS_TOLERANCE if accumulate == "float16" else FLOAT16_TOLERANCE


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
