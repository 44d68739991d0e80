"""Builds an ONNX model of a Llama-style language model from its config.json and model.safetensors.

The model takes `input_ids` and `position_ids` of shape (1, sequence), and the keys and values of the
`past` positions before them. It gives the last position's `logits`, and the keys and values so far.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors import safe_open

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
# The settings that have only one value here.
SUPPORTED = {"model_type": "llama", "hidden_act": "silu", "rope_scaling": None}
KINDS = ("key", "value")


@dataclass(frozen=True)
class Quantization:
    """Signed weights of `bits` bits, 4 or 8, with one scale for each `group` inputs of an output."""

    bits: int = 4
    group: int = 32

    def pack(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """MatMulNBits' bytes and scales for weights of shape (outputs, inputs), rounded to nearest."""
        padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % self.group)])
        groups = padded.reshape(len(weights), -1, self.group)
        zero = 2 ** (self.bits - 1)
        # The largest magnitude lands on -zero, the one level that has no opposite.
        scales = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1) / -zero
        steps = np.rint(groups / np.where(scales == 0, 1, scales))
        levels = np.clip(steps + zero, 0, 2 * zero - 1).astype(np.uint8)
        packed = levels[..., ::2] | levels[..., 1::2] << 4 if self.bits == 4 else levels
        return packed, scales[..., 0]


class Graph:
    """Nodes and their constants, in the making."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, name: str, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def add(self, operator: str, inputs: list[str], *outputs: str, **attributes: Any) -> str:
        """Returns the name of the first output."""
        self.nodes.append(helper.make_node(operator, inputs, outputs, outputs[0], **attributes))
        return outputs[0]

    def product(self, x: str, weights: np.ndarray, name: str, quantization: Quantization | None) -> str:
        """`x` times the transpose of `weights`."""
        if not quantization:
            return self.add("MatMul", [x, self.constant(f"{name}.weight", weights.T)], name)
        packed, scales = quantization.pack(weights)
        inputs = [x, self.constant(f"{name}.weight", packed), self.constant(f"{name}.scales", scales)]
        sizes = {"N": weights.shape[0], "K": weights.shape[1], "block_size": quantization.group}
        return self.add("MatMulNBits", inputs, name, domain="com.microsoft", bits=quantization.bits, **sizes)

    def model(self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "main", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=OPSETS, ir_version=11)


def find_file(checkpoint: str, name: str) -> Path:
    """A file of a checkpoint, which is a folder or a repository on the Hugging Face hub."""
    return Path(checkpoint, name) if Path(checkpoint).is_dir() else Path(hf_hub_download(checkpoint, name))


def read_config(checkpoint: str) -> dict[str, Any]:
    return json.loads(find_file(checkpoint, "config.json").read_bytes())


def build(
    checkpoint: str = SMOLLM2, quantization: Quantization | None = None, layers: int | None = None
) -> onnx.ModelProto:
    """The model in float32, or its first `layers` layers. `quantization` leaves the embedding as it is."""
    config = read_config(checkpoint)
    for key, value in SUPPORTED.items():
        if config.get(key) != value:
            raise ValueError(f"{checkpoint} has {key} = {config.get(key)!r}, and only {value!r} is supported")
    with safe_open(find_file(checkpoint, "model.safetensors"), "numpy") as weights:
        return _Llama(config, weights, quantization).build(layers or config["num_hidden_layers"])


def caches(model: onnx.ModelProto) -> dict[str, str]:
    """For each input of past keys or values, the output that continues it."""
    names = (one.name for one in model.graph.input if one.name.startswith("past."))
    return {name: name.replace("past", "present") for name in names}


class _Llama(Graph):
    def __init__(self, config: dict[str, Any], weights: Any, quantization: Quantization | None) -> None:
        super().__init__()
        self.config, self.weights, self.quantization = config, weights, quantization
        self.heads = config["num_attention_heads"]
        self.key_heads = config.get("num_key_value_heads") or self.heads
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads

    def build(self, layers: int) -> onnx.ModelProto:
        self.rotation_tables()
        embedding = self.read("model.embed_tokens.weight")
        x = self.add("Gather", [self.constant("embedding", embedding), "input_ids"], "embedded")
        for layer in range(layers):
            name = f"model.layers.{layer}"
            attended = self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", layer)
            x = self.add("Add", [x, attended], f"{name}.attended")
            mixed = self.gated_layer(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
            x = self.add("Add", [x, mixed], name)
        x = self.add("Gather", [x, self.constant("last", np.array(-1))], "last_position", axis=1)
        head = embedding if self.config.get("tie_word_embeddings") else self.read("lm_head.weight")
        self.product(self.norm(x, "model.norm"), head, "logits", self.quantization)

        ids = [
            helper.make_tensor_value_info(name, TensorProto.INT64, [1, "sequence"])
            for name in ("input_ids", "position_ids")
        ]
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, len(head)])
        past, present = self.cache_types("past", layers), self.cache_types("present", layers)
        return self.model([*ids, *past], [logits, *present])

    def cache_types(self, length: str, layers: int) -> list[onnx.ValueInfoProto]:
        shape = [1, self.key_heads, length, self.head_size]
        names = (f"{length}.{layer}.{kind}" for layer in range(layers) for kind in KINDS)
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]

    def rotation_tables(self) -> None:
        rates = self.config["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = np.outer(np.arange(self.config["max_position_embeddings"]), rates)
        self.constant("cos", np.cos(angles).astype(np.float32))
        self.constant("sin", np.sin(angles).astype(np.float32))

    def attention(self, x: str, name: str, layer: int) -> str:
        query = self.rotate(self.linear(x, f"{name}.q_proj"), self.heads)
        key = self.rotate(self.linear(x, f"{name}.k_proj"), self.key_heads)
        value = self.linear(x, f"{name}.v_proj")
        past, present = ([f"{when}.{layer}.{kind}" for kind in KINDS] for when in ("past", "present"))
        heads = {"q_num_heads": self.heads, "kv_num_heads": self.key_heads}
        x = self.add("Attention", [query, key, value, "", *past], name, *present, is_causal=1, **heads)
        return self.linear(x, f"{name}.o_proj")

    def rotate(self, x: str, heads: int) -> str:
        return self.add("RotaryEmbedding", [x, "cos", "sin", "position_ids"], f"{x}.rotated", num_heads=heads)

    def gated_layer(self, x: str, name: str) -> str:
        gate = self.linear(x, f"{name}.gate_proj")
        gate = self.add("Mul", [gate, self.add("Sigmoid", [gate], f"{name}.sigmoid")], f"{name}.silu")
        x = self.add("Mul", [gate, self.linear(x, f"{name}.up_proj")], f"{name}.gated")
        return self.linear(x, f"{name}.down_proj")

    def norm(self, x: str, name: str) -> str:
        inputs = [x, self.parameter(f"{name}.weight")]
        return self.add("RMSNormalization", inputs, name, epsilon=self.config["rms_norm_eps"])

    def linear(self, x: str, name: str) -> str:
        x = self.product(x, self.read(f"{name}.weight"), name, self.quantization)
        if f"{name}.bias" not in self.weights.keys():  # noqa: SIM118 (it is no mapping)
            return x
        return self.add("Add", [x, self.parameter(f"{name}.bias")], f"{name}.biased")

    def parameter(self, name: str) -> str:
        return self.constant(name, self.read(name))

    def read(self, name: str) -> np.ndarray:
        return self.weights.get_tensor(name).astype(np.float32)  # importing onnx taught numpy bfloat16
