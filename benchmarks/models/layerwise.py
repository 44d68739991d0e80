"""Cuts a quantised model at its 8-bit tensors, so that each layer can be checked on onnxruntime's input.

A whole quantised network makes a loose test: one flipped rounding flips many in the next layer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from snaplight.cli.reference import reference_outputs

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Layerwise:
    model: onnx.ModelProto  # every layer's input is a model input, and its result a model output
    feeds: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]

    @classmethod
    def of(cls, model: onnx.ModelProto, feeds: Arrays) -> "Layerwise":
        variable = set(feeds)
        for node in model.graph.node:
            if variable.intersection(node.input):
                variable.update(node.output)
        names = [name for node in model.graph.node for name in node.output if name in variable]
        values = zip(names, reference_outputs(_with_outputs(model, names), feeds), strict=True)
        expected = {name: array for name, array in values if array.dtype in (np.int8, np.uint8)}

        cut, fed = _with_outputs(model, list(expected)), dict(feeds)
        for node in cut.graph.node:
            for index, name in enumerate(node.input):
                if name in expected:
                    node.input[index] = f"{name}:given"
                    fed[node.input[index]] = expected[name]
        cut.graph.input.extend(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in fed.items()
            if name not in feeds
        )
        return cls(cut, fed, expected)

    def steps(self, outputs: Sequence[np.ndarray]) -> dict[str, int]:
        """By how many quantisation steps each layer differs at most."""
        pairs = zip(self.expected.items(), outputs, strict=True)
        return {name: int(np.abs(got.astype(int) - want).max()) for (name, want), got in pairs}


def _with_outputs(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy
