"""From ONNX to Relax."""

from snaplight.graph.onnx_import.reading import external_files, import_onnx, onnx_inputs, read_onnx

__all__ = ["external_files", "import_onnx", "onnx_inputs", "read_onnx"]
