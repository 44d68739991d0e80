"""From ONNX to Relax."""

from snaplight.graph.onnx_import.reading import import_onnx, onnx_inputs, read_onnx
from snaplight.graph.onnx_import.walk import first_line

__all__ = ["first_line", "import_onnx", "onnx_inputs", "read_onnx"]
