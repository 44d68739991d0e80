"""Networks with attention, as torch exports them. Pretrained weights come from the Hugging Face hub."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper

from benchmarks.models import graph_path
from benchmarks.models.pretrained import fill_pretrained
from benchmarks.models.weights import fill_seeded


@dataclass(frozen=True)
class Encoder:
    shape: tuple[int, ...]  # of each input
    repository: str | None = None  # without one, the weights are seeded
    file: str = "model.safetensors"  # the weights of the stored graph, or a whole ONNX model


ENCODERS = {
    "minilm": Encoder((1, 128), "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "vit": Encoder((1, 3, 224, 224), "google/vit-base-patch16-224"),
    "whisper": Encoder((1, 80, 3000), "openai/whisper-tiny"),
    "mobilevit": Encoder((1, 3, 256, 256)),
    "recognizer": Encoder((1, 3, 48, 320)),
}
NAMES = tuple(ENCODERS)
_LAYER = re.compile(r"/layers?\.(\d+)/")  # in the name of a node


def load(name: str, layers: int | None = None, shape: tuple[int | str, ...] | None = None) -> onnx.ModelProto:
    """The network, or a pretrained one with only its first `layers` layers.

    `shape` replaces the usual shape of the inputs. A name in it is a symbolic dimension.
    """
    encoder = ENCODERS[name]
    download = encoder.repository and hf_hub_download(encoder.repository, encoder.file)
    is_whole = encoder.file.endswith(".onnx")
    model = onnx.load(download if download and is_whole else graph_path(name))
    if layers:
        _keep_layers(model.graph, layers)
    if not download:
        fill_seeded(model)
    elif not is_whole:
        fill_pretrained(model, download)
    for value in model.graph.input:
        value.type.CopyFrom(
            helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape or encoder.shape)
        )
    return model


def tokens(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Seeded inputs for MiniLM. The last quarter of each row is padding, which the mask hides."""
    mask = np.broadcast_to(np.arange(shape[1]) < shape[1] - shape[1] // 4, shape).astype(np.int64)
    words = np.random.default_rng(0).integers(1000, 30000, shape)
    return {"input_ids": words * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def _keep_layers(graph: onnx.GraphProto, count: int) -> None:
    """Feeds what follows the last layer from an earlier one, and drops all that is then unused."""
    ends = {int(found[1]): node.output[0] for node in graph.node if (found := _LAYER.search(node.name))}
    last = ends[max(ends)]
    for node in graph.node:
        node.input[:] = [ends[count - 1] if name == last else name for name in node.input]
    for output in graph.output:
        if output.name == last != ends[count - 1]:
            producer = next(node for node in graph.node if last in node.output)
            producer.CopyFrom(helper.make_node("Identity", [ends[count - 1]], [last]))
    used = {output.name for output in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if used.intersection(node.output):
            used.update(node.input)
        else:
            del graph.node[index]
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name not in used:
            del graph.initializer[index]
