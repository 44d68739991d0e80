"""Vision networks as torch exports them, with seeded weights. Loading needs no torch and no download."""

from pathlib import Path
from typing import Any

import onnx

from benchmarks.models.quantize import quantize
from benchmarks.models.weights import fill_seeded

SIZES = {
    "resnet18": 224,
    "resnet50": 224,
    "mobilenet_v2": 224,
    "mobilenet_v3": 224,
    "efficientnet_b0": 224,
    "shufflenet_v2": 224,
    "squeezenet": 224,
    "unet": 256,
    "yolo": 640,
}
NAMES = tuple(SIZES)


def graph_path(name: str) -> Path:
    """The weightless graph, whose batch, height and width are symbolic."""
    return Path(__file__).parent / "graphs" / f"{name}.onnx"


def load(name: str, size: int | tuple[int, int] | None = None, batch: int = 1) -> onnx.ModelProto:
    """The network with one input, `x`, of shape (batch, 3, height, width). It expects values of order 1.

    `size` is a side or (height, width); multiples of 32 suit every network.
    """
    if name not in NAMES:
        raise ValueError(f"unknown network {name!r}: choose from {', '.join(NAMES)}")
    size = size or SIZES[name]
    height, width = (size, size) if isinstance(size, int) else size
    model = onnx.load(graph_path(name))
    shape = model.graph.input[0].type.tensor_type.shape
    for dim, extent in zip(shape.dim, (batch, 3, height, width), strict=True):
        dim.dim_value = extent
    fill_seeded(model)
    return model


def quantized(
    name: str, size: int | tuple[int, int] | None = None, form: str = "qdq", **options: Any
) -> onnx.ModelProto:
    """The network, statically quantised by onnxruntime. `form` and `options` are those of `quantize`."""
    return quantize(load(name, size), form, **options)
