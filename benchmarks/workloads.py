"""A layer or a network to benchmark, with the inputs that every engine gets and the output that it owes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import onnxruntime

from benchmarks import models
from benchmarks.layers import Layer
from benchmarks.models import encoders
from benchmarks.operators import Operator

TRANSFORMERS = encoders.NAMES
# Those that are a stack of equal layers.
STACKS = tuple(name for name, encoder in encoders.ENCODERS.items() if encoder.repository)


@dataclass(frozen=True)
class Workload:
    name: str
    model: onnx.ModelProto  # in fp32
    layer: Layer | Operator | None = None  # None for a network

    @classmethod
    def of_layer(cls, layer: Layer | Operator) -> Workload:
        return cls(str(layer), layer.to_onnx(), layer)

    @classmethod
    def named(cls, name: str, layers: int | None = None) -> Workload:
        """A network, or what `parse_layer` reads. `layers` cuts a pretrained transformer short."""
        if name in encoders.NAMES:
            return cls(name, encoders.load(name, layers))
        return cls(name, models.load(name)) if name in models.NAMES else cls.of_layer(parse_layer(name))

    @property
    def is_convolutional(self) -> bool:
        """Whether it is a conv layer or a vision network, which is all that most peers are set up for."""
        return isinstance(self.layer, Layer) or self.name in models.NAMES

    @property
    def matmul(self) -> Operator | None:
        return self.layer if isinstance(self.layer, Operator) and self.layer.kind == "matmul" else None

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        shapes = {
            value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
            for value in self.model.graph.input
        }
        if "input_ids" in shapes:
            return encoders.tokens(shapes["input_ids"])
        random = np.random.default_rng(0)
        return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    @property
    def input(self) -> np.ndarray:
        """For the peers, whose models have one input."""
        return self.inputs["x"]

    @cached_property
    def expected(self) -> list[np.ndarray]:
        session = onnxruntime.InferenceSession(
            self.model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        return list(session.run(None, self.inputs))

    def error(self, outputs: Sequence[np.ndarray]) -> float:
        """The largest difference from onnxruntime, as a fraction of the largest value of its output."""
        errors = [
            np.abs(got - want).max() / np.abs(want).max() if got.shape == want.shape else np.inf
            for got, want in zip(outputs, self.expected, strict=True)
        ]
        return float(np.max(errors))


def parse_layer(text: str) -> Layer | Operator:
    return Operator.parse(text) if ":" in text else Layer.parse(text)
