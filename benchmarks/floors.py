"""The least modelled time that any engine needs for a model, from its multiplies and its memory traffic."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from benchmarks.adreno_cost.roofline import Gpu
from benchmarks.results import Floor
from snaplight.cli.reference import reference_outputs

PRODUCTS = ("Attention", "Conv", "Gemm", "MatMul", "MatMulNBits")
FLOAT_BYTES = 2  # every engine stores fp16

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Work:
    multiplies: int
    bytes: int  # of the products' weights, the inputs and the first output, each moved once

    @classmethod
    def of(cls, model: onnx.ModelProto, feeds: Mapping[str, np.ndarray]) -> Work:
        products = [node for node in model.graph.node if node.op_type in PRODUCTS]
        operands = {name for node in products for name in node.input}
        result = model.graph.output[0].name
        shapes = _shapes(model, feeds, {result, *operands, *(node.output[0] for node in products)} - {""})
        weights = sum(
            math.prod(tensor.dims) * (FLOAT_BYTES if tensor.data_type == tensor.FLOAT else 1)
            for tensor in model.graph.initializer
            if tensor.name in operands
        )
        values = sum(array.size for array in feeds.values()) + math.prod(shapes[result])
        return cls(sum(_multiplies(node, shapes) for node in products), weights + values * FLOAT_BYTES)

    def floor(self, gpu: Gpu) -> Floor:
        multiplying = self.multiplies / (gpu.processors * gpu.half_lanes * gpu.megahertz)
        moving = self.bytes / (gpu.dram_gb_per_s * 1e3)
        return Floor(
            gpu.launch_us + max(multiplying, moving), "multiplies" if multiplying > moving else "DRAM"
        )


def _multiplies(node: onnx.NodeProto, shapes: Shapes) -> int:
    first, second, outputs = shapes[node.input[0]], shapes[node.input[1]], math.prod(shapes[node.output[0]])
    if node.op_type == "Conv":
        return outputs * math.prod(second[1:])
    if node.op_type != "Attention":
        return outputs * first[-1]
    past, new = shapes[node.input[4]][-2] if node.input[4:] else 0, second[-2]
    is_causal = any(one.name == "is_causal" and one.i for one in node.attribute)
    # Each key that a query sees costs one multiply for its score and one for its value, per output.
    return outputs * (2 * past + (new + 1 if is_causal else 2 * new))


def _shapes(model: onnx.ModelProto, feeds: Mapping[str, np.ndarray], names: set[str]) -> Shapes:
    """Found by running the model, because ONNX's inference loses track in torch's shape arithmetic."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.node.extend(helper.make_node("Shape", [name], [f"{name}:shape"]) for name in names)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=f"{name}:shape") for name in names)
    shapes = reference_outputs(probe, feeds)
    return {name: tuple(shape.tolist()) for name, shape in zip(names, shapes, strict=True)}
