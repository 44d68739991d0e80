"""One operator of a transformer: its sizes, and its ONNX model with seeded weights."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from benchmarks.layers import Layer
from examples.llama import Graph, Quantization

# The sizes that follow each kind's name.
FORMS = {
    "matmul": "ROWSxINPUTSxOUTPUTS",
    "int4": "ROWSxINPUTSxOUTPUTSxGROUP",
    "int8": "ROWSxINPUTSxOUTPUTSxGROUP",
    "attention": "HEADSxTOKENSxSIZE",
    "causal-attention": "HEADSxTOKENSxSIZE",
    "softmax": "ROWSxWIDTH",
    "layer-norm": "ROWSxWIDTH",
    "rms-norm": "ROWSxWIDTH",
}


@dataclass(frozen=True)
class Operator:
    kind: str
    sizes: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> Operator:
        """Reads KIND:SIZES, such as matmul:197x768x3072."""
        kind, _, sizes = text.partition(":")
        if kind not in FORMS:
            raise ValueError(f"{text!r} starts with none of {', '.join(FORMS)}")
        if not re.fullmatch(re.sub("[A-Z]+", "[1-9][0-9]*", FORMS[kind]), sizes):
            raise ValueError(f"{text!r} is not {kind}:{FORMS[kind]}")
        return cls(kind, tuple(map(int, sizes.split("x"))))

    def __str__(self) -> str:
        return f"{self.kind}:{'x'.join(map(str, self.sizes))}"

    def as_conv(self) -> Layer:
        """A matmul as a 1x1 conv on the squarest image. It loses a row if that helps: 197 become 14x14."""
        rows, inputs, outputs = self.sizes[:3]
        height, pixels = max(
            (side, count)
            for count in (rows, rows - 1)
            for side in range(1, math.isqrt(count) + 1)
            if count % side == 0
        )
        return Layer(inputs, outputs, height, pixels // height, 1, 1)

    def to_onnx(self) -> onnx.ModelProto:
        graph = Graph()
        if self.kind.endswith("attention"):
            heads, tokens, size = self.sizes
            names, rows = ["query", "key", "value"], [tokens, heads * size]
            causal = int(self.kind.startswith("causal"))
            result = graph.add(
                "Attention", names, "y", q_num_heads=heads, kv_num_heads=heads, is_causal=causal
            )
        else:
            names, rows = ["x"], list(self.sizes[:2])
            result = self._add_product(graph) if len(self.sizes) > 2 else self._add_row_operator(graph)
        inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, *rows]) for name in names]
        return graph.model(inputs, [helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)])

    def _add_product(self, graph: Graph) -> str:
        """A float product has a bias and a ReLU, as a conv layer does. A quantised one is bare."""
        weights, bias = self.as_conv().parameters()
        if self.kind != "matmul":
            quantization = Quantization(int(self.kind.removeprefix("int")), self.sizes[3])
            return graph.product("x", weights[..., 0, 0], "y", quantization)
        sums = graph.product("x", weights[..., 0, 0], "sums", None)
        return graph.add("Relu", [graph.add("Add", [sums, graph.constant("bias", bias)], "biased")], "y")

    def _add_row_operator(self, graph: Graph) -> str:
        if self.kind == "softmax":
            return graph.add("Softmax", ["x"], "y")
        scale, bias = np.random.default_rng(1).standard_normal((2, self.sizes[1]), np.float32)
        inputs = ["x", graph.constant("scale", scale)]
        if self.kind == "rms-norm":
            return graph.add("RMSNormalization", inputs, "y")
        return graph.add("LayerNormalization", [*inputs, graph.constant("bias", bias)], "y")
