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
from benchmarks.models import encoders, language
from benchmarks.operators import Operator
from benchmarks.shapes import shapes_of
from examples import llama

CHUNK = 128  # tokens in a prefill, and in the cache before a decode step
BOUNDS = {"sequence": CHUNK, "past": 1024}
# The weights of each, and how many tokens each run adds. The last run is the one that is timed.
LANGUAGE_RUNS = {
    "smollm2-prefill": (None, (CHUNK,)),
    "smollm2-decode": (None, (CHUNK, 1)),
    "smollm2-int4-prefill": (llama.Quantization(4, 32), (CHUNK,)),
    "smollm2-int4-decode": (llama.Quantization(4, 32), (CHUNK, 1)),
}
TRANSFORMERS = (*encoders.NAMES, *LANGUAGE_RUNS)
# Those that are a stack of equal layers.
STACKS = (*(name for name, encoder in encoders.ENCODERS.items() if encoder.repository), *LANGUAGE_RUNS)


@dataclass(frozen=True)
class Workload:
    name: str
    model: onnx.ModelProto  # in fp32
    layer: Layer | Operator | None = None  # None for a network
    runs: Sequence[dict[str, np.ndarray]] = ()  # of a language model, which keeps its caches between them

    @classmethod
    def of_layer(cls, layer: Layer | Operator) -> Workload:
        return cls(str(layer), layer.to_onnx(), layer)

    @classmethod
    def named(cls, name: str, layers: int | None = None) -> Workload:
        """A network, or what `parse_layer` reads. `layers` cuts a pretrained transformer short."""
        if name in LANGUAGE_RUNS:
            quantization, lengths = LANGUAGE_RUNS[name]
            model = llama.build(quantization=quantization, layers=layers)
            return cls(name, model, runs=language.seeded_runs(*lengths))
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
        """For a language model, those of its last run, with the caches that the earlier ones leave."""
        if self.runs:
            reference = language.Reference(self.model)
            for inputs in self.runs[:-1]:
                reference.run(inputs)
            return self.runs[-1] | reference.past
        shapes = shapes_of(self.model.graph.input)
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
        return list(session.run(["logits"] if self.runs else None, self.inputs))

    def error(self, outputs: Sequence[np.ndarray]) -> float:
        """The largest difference from onnxruntime, as a fraction of the largest value of its output."""
        errors = [
            np.abs(got - want).max() / np.abs(want).max() if got.shape == want.shape else np.inf
            for got, want in zip(outputs, self.expected, strict=True)
        ]
        return float(np.max(errors))


def parse_layer(text: str) -> Layer | Operator:
    return Operator.parse(text) if ":" in text else Layer.parse(text)
