"""The 8-bit operators that are counted, each as a one-node ONNX model with seeded operands."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.layers import OPSET, Layer
from snaplight.targets import HVX_BYTES

MACS_PER_PACKET = 256  # two `vrmpy` by a scalar register
DATA_ZERO, WEIGHT_ZERO, RESULT_ZERO = 121, 131, 128
SPREAD = 74  # the standard deviation of a random byte

Arrays = Mapping[str, np.ndarray]


def random_bytes(shape: tuple[int, ...], dtype: str = "uint8", seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, "uint8").view(dtype)


@dataclass(frozen=True)
class Matmul:
    rows: int
    depth: int
    columns: int
    zero_points: bool = False

    def __str__(self) -> str:
        return f"matmul {self.rows}x{self.depth}x{self.columns}"

    @property
    def limit(self) -> int:
        return self.rows * self.depth * self.columns // MACS_PER_PACKET

    def build(self) -> tuple[onnx.ModelProto, Arrays]:
        constants = _product((self.depth, self.columns), self.columns, self.zero_points)
        return _model("QLinearMatMul", {"x": random_bytes((self.rows, self.depth))}, constants)


@dataclass(frozen=True)
class Conv:
    layer: Layer
    zero_points: bool = False

    def __str__(self) -> str:
        return f"conv {self.layer}"

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        layer = self.layer
        return layer.out_channels, layer.in_channels // layer.groups, layer.filter, layer.filter

    @property
    def limit(self) -> int:
        return math.prod(self.layer.output_shape + self.weight_shape[1:]) // MACS_PER_PACKET

    def build(self) -> tuple[onnx.ModelProto, Arrays]:
        layer = self.layer
        constants = _product(self.weight_shape, layer.out_channels, self.zero_points)
        constants["bias"] = random_bytes((layer.out_channels,), "int8").astype("int32") * SPREAD
        window = {"strides": [layer.stride] * 2, "pads": [layer.padding] * 4, "group": layer.groups}
        return _model("QLinearConv", {"x": random_bytes(layer.input_shape)}, constants, **window)


@dataclass(frozen=True)
class Add:
    """Of two tensors of bytes. A rescaled one has three scales and zero points, as in a network."""

    size: int
    rescaled: bool = False

    def __str__(self) -> str:
        return f"{'rescaled add' if self.rescaled else 'add'} {self.size // 1024} KiB"

    @property
    def limit(self) -> int:
        return 2 * self.size // HVX_BYTES  # a packet loads one vector

    def build(self) -> tuple[onnx.ModelProto, Arrays]:
        feeds = {name: random_bytes((self.size,), seed=seed) for seed, name in enumerate("xw")}
        if not self.rescaled:
            return _model("Add", feeds, {})
        constants = _parameters("x", 0.021, DATA_ZERO) | _parameters("w", 0.034, WEIGHT_ZERO)
        constants |= _parameters("y", 0.047, RESULT_ZERO)
        return _model("QLinearAdd", feeds, constants, domain="com.microsoft")


Problem = Matmul | Conv | Add


def _parameters(name: str, scale: Any, zero: int, dtype: str = "uint8") -> dict[str, np.ndarray]:
    scale = np.asarray(scale, "float32")
    return {f"{name}_scale": scale, f"{name}_zero": np.full(scale.shape, zero, dtype)}


def _product(shape: tuple[int, ...], features: int, zero_points: bool) -> dict[str, np.ndarray]:
    """Weights with a scale for each feature, and a result scale at which few results saturate."""
    dtype, data_zero, weight_zero = ("uint8", DATA_ZERO, WEIGHT_ZERO) if zero_points else ("int8", 0, 0)
    scales = np.random.default_rng(features).uniform(0.5, 1, features)
    return {
        **_parameters("x", 1, data_zero),
        "w": random_bytes(shape, dtype, seed=1),
        **_parameters("w", scales, weight_zero, dtype),
        **_parameters("y", 2 * SPREAD * math.sqrt(math.prod(shape) / features), RESULT_ZERO),
    }


def _model(op: str, feeds: Arrays, constants: Arrays, **attributes: Any) -> tuple[onnx.ModelProto, Arrays]:
    order = ("x", "x_scale", "x_zero", "w", "w_scale", "w_zero", "y_scale", "y_zero", "bias")
    inputs = [name for name in order if name in feeds or name in constants]
    graph = helper.make_graph(
        [helper.make_node(op, inputs, ["y"], **attributes)],
        op,
        [helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, x.shape) for name, x in feeds.items()],
        [helper.make_tensor_value_info("y", onnx.TensorProto.UINT8, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [OPSET, helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), feeds
