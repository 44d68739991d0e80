"""Pretrained weights for a graph whose initializers hold a name in a checkpoint in place of their data."""

import onnx
from onnx import numpy_helper
from safetensors import safe_open
from safetensors.numpy import load_file

from benchmarks.models.weights import is_stripped

TRANSPOSED = ".T"  # after a name


def strip_pretrained(model: onnx.ModelProto, checkpoint: str) -> None:
    """Strips each tensor that the checkpoint holds. They are found by value, since exporting renames them."""
    names: dict[int, str] = {}
    for name, array in load_file(checkpoint).items():
        names |= {hash(array.T.tobytes()): name + TRANSPOSED, hash(array.tobytes()): name}
    for tensor in model.graph.initializer:
        if source := names.get(hash(numpy_helper.to_array(tensor).tobytes())):
            tensor.ClearField("raw_data")
            tensor.doc_string = source


def fill_pretrained(model: onnx.ModelProto, checkpoint: str) -> None:
    with safe_open(checkpoint, "numpy") as weights:
        for tensor in filter(is_stripped, model.graph.initializer):
            array = weights.get_tensor(tensor.doc_string.removesuffix(TRANSPOSED))
            tensor.raw_data = (array.T if tensor.doc_string.endswith(TRANSPOSED) else array).tobytes()
