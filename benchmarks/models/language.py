"""A language model on onnxruntime, with its caches kept between runs as a compiled model keeps them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

from benchmarks.shapes import shapes_of
from examples import llama


class Reference:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        shapes, caches = shapes_of(model.graph.input), llama.caches(model)
        self.past = {name: np.zeros(shape, np.float32) for name, shape in shapes.items() if name in caches}

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        logits, *present = self._session.run(None, {**inputs, **self.past})
        self.past = dict(zip(self.past, present, strict=True))
        return [logits]


def inputs_of(tokens: Sequence[int], position: int = 0) -> dict[str, np.ndarray]:
    return {"input_ids": np.array([tokens]), "position_ids": position + np.arange(len(tokens))[None]}


def seeded_runs(*lengths: int) -> list[dict[str, np.ndarray]]:
    """The inputs of runs that add so many seeded tokens each."""
    tokens = np.random.default_rng(0).integers(100, 10000, sum(lengths)).tolist()
    ends = np.cumsum(lengths).tolist()
    return [
        inputs_of(tokens[end - count : end], end - count) for count, end in zip(lengths, ends, strict=True)
    ]
