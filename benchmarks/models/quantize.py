"""Static quantisation by onnxruntime's own quantiser, on seeded calibration data."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.shapes import shapes_of

CALIBRATION_RUNS = 4


class _Samples:
    """The quantiser's `CalibrationDataReader`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._feeds = self._draw(model)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)

    @staticmethod
    def _draw(model: onnx.ModelProto) -> Iterator[dict[str, np.ndarray]]:
        rng, shapes = np.random.default_rng(1), shapes_of(model.graph.input)
        for _ in range(CALIBRATION_RUNS):
            yield {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def quantize(
    model: onnx.ModelProto,
    form: str = "qdq",
    *,
    per_channel: bool = True,
    activations: str = "uint8",
    weights: str = "int8",
    **extra_options: Any,
) -> onnx.ModelProto:
    """A float model with fixed shapes, in the "qdq" or "qlinear" form. Its inputs and outputs stay float."""
    from onnxruntime import quantization  # slow to import

    forms = {"qdq": quantization.QuantFormat.QDQ, "qlinear": quantization.QuantFormat.QOperator}
    types = {"uint8": quantization.QuantType.QUInt8, "int8": quantization.QuantType.QInt8}
    if form not in forms or not {activations, weights} <= set(types):
        raise ValueError(f"the forms are {' and '.join(forms)}, and the types {' and '.join(types)}")
    logging.disable(logging.WARNING)  # its advice goes to the root logger
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
            onnx.save(onnx.shape_inference.infer_shapes(model, data_prop=True), source)
            quantization.quantize_static(
                source,
                result,
                _Samples(model),
                quant_format=forms[form],
                per_channel=per_channel,
                activation_type=types[activations],
                weight_type=types[weights],
                extra_options=extra_options,
            )
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)
