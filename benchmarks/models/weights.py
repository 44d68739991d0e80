"""Seeded weights for a graph whose large initializers hold a scale in place of their data."""

import math
import zlib

import numpy as np
import onnx


def is_stripped(tensor: onnx.TensorProto) -> bool:
    return not tensor.raw_data


def strip(tensor: onnx.TensorProto, scale: float) -> None:
    tensor.ClearField("raw_data")
    tensor.doc_string = f"{scale:.4g}"


def seeded(tensor: onnx.TensorProto) -> np.ndarray:
    """The values of a stripped tensor: uniform within its scale, and seeded by its name."""
    count = math.prod(tensor.dims)
    # Only the raw stream is the same in every numpy release, and the stored biases depend on it.
    bits = np.random.PCG64(zlib.crc32(tensor.name.encode())).random_raw(-(-count // 4))
    values = bits.view(np.int16)[:count] * np.float32(float(tensor.doc_string) / 2**15)
    return values.reshape(tensor.dims)


def fill_seeded(model: onnx.ModelProto) -> None:
    for tensor in filter(is_stripped, model.graph.initializer):
        tensor.raw_data = seeded(tensor).tobytes()
