"""A layer or a network to benchmark, with the input that every engine gets and the output that it owes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import onnxruntime

from benchmarks import models
from benchmarks.layers import Layer


@dataclass(frozen=True)
class Workload:
    name: str
    model: onnx.ModelProto  # in fp32, with one input, x
    layer: Layer | None = None  # None for a network

    @classmethod
    def of_layer(cls, layer: Layer) -> Workload:
        return cls(str(layer), layer.to_onnx(), layer)

    @classmethod
    def named(cls, name: str) -> Workload:
        """A network of `benchmarks.models`, or a layer as `Layer.parse` reads it."""
        return cls(name, models.load(name)) if name in models.NAMES else cls.of_layer(Layer.parse(name))

    @cached_property
    def input(self) -> np.ndarray:
        shape = [dim.dim_value for dim in self.model.graph.input[0].type.tensor_type.shape.dim]
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    @cached_property
    def expected(self) -> list[np.ndarray]:
        session = onnxruntime.InferenceSession(
            self.model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        return list(session.run(None, {"x": self.input}))

    def error(self, outputs: Sequence[np.ndarray]) -> float:
        """The largest difference from onnxruntime, as a fraction of the largest value of its output."""
        errors = [
            np.abs(got - want).max() / np.abs(want).max() if got.shape == want.shape else np.inf
            for got, want in zip(outputs, self.expected, strict=True)
        ]
        return float(np.max(errors))
