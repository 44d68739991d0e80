"""Finds the quantisation step of a model's outputs."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

_ROUNDING = ("QLinear", "QGemm", "QuantizeLinear", "DynamicQuantize")
_MOVING = ("Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "MaxPool")


@dataclass(frozen=True)
class Steps:
    size: float  # in the output's own units
    allowed: int  # one for each rounding in the model, since each may go the other way


def roundings(model: onnx.ModelProto) -> int:
    """How many nodes round activations."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return sum(
        node.op_type.startswith(_ROUNDING) and not weights.issuperset(node.input) for node in model.graph.node
    )


def output_steps(model: onnx.ModelProto) -> dict[str, Steps]:
    """For the 8-bit outputs, and for those that only dequantise with one constant scale."""
    if not (allowed := roundings(model)):
        return {}
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    bytes_ = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    sizes = {one.name: 1.0 for one in model.graph.output if one.type.tensor_type.elem_type in bytes_}
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[1] in weights:
            scale = onnx.numpy_helper.to_array(weights[node.input[1]])
            if scale.size == 1 and scale.item() > 0:
                sizes[node.output[0]] = float(scale.item())
        elif node.op_type in _MOVING and node.input[0] in sizes:
            sizes[node.output[0]] = sizes[node.input[0]]
    return {one.name: Steps(sizes[one.name], allowed) for one in model.graph.output if one.name in sizes}
