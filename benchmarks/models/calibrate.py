"""Chooses each layer's weight scale and biases from its activations, as batch norm would in training.

Plain random weights make a poor test: activations vanish or explode, and the output forgets the input.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.models.weights import seeded, strip

LAYERS = ("Conv", "ConvTranspose", "Gemm")
# Centred activations make a deep network chaotic, so that fp16 rounding swamps its output. A positive
# mean keeps more units in their linear range.
MEAN = 0.7
MEAN_SPREAD = 0.5
DEVIATION = 0.8
BRANCH_SCALE = 0.5  # of a residual branch, so that a long chain of sums stays small
# Two sizes, because padding dominates the last layers of a small image.
SHAPES = ((8, 3, 64, 64), (2, 3, 224, 224))

Values = dict[str, np.ndarray]


def calibrate(model: onnx.ModelProto, shapes: Sequence[tuple[int, ...]] = SHAPES) -> onnx.ModelProto:
    """Strips the model's weights in place, and sets its biases from inputs of these shapes."""
    rng = np.random.default_rng(0)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    constants = {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
    runs = [{**constants, "x": rng.standard_normal(shape, np.float32)} for shape in shapes]
    for node in model.graph.node:
        if node.op_type in LAYERS and len(node.input) == 3:
            weight, bias = (tensors[name] for name in node.input[1:])
            strip(weight, 1)
            for values in runs:
                values |= {weight.name: seeded(weight), bias.name: np.zeros(bias.dims, np.float32)}
            scale, offsets = _fit(
                [_run(model, node, values)[node.output[0]] for values in runs], node, model, rng
            )
            strip(weight, scale)
            bias.raw_data = offsets.astype(np.float32).tobytes()
            for values in runs:
                values |= {weight.name: seeded(weight), bias.name: numpy_helper.to_array(bias)}
        elif node.op_type in ("Conv", "MatMul") and node.input[1] in tensors:
            weight = tensors[node.input[1]]
            terms = math.prod(weight.dims[1:]) if node.op_type == "Conv" else weight.dims[0]
            strip(weight, DEVIATION * math.sqrt(3 / terms))
            for values in runs:
                values[weight.name] = seeded(weight)
        for values in runs:
            values |= _run(model, node, values)
    return model


def _fit(
    outputs: list[np.ndarray], node: onnx.NodeProto, model: onnx.ModelProto, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """The weight scale and the biases that bring a layer's raw outputs to the wanted distribution."""
    channels = [np.moveaxis(output, 1, 0).reshape(output.shape[1], -1) for output in outputs]
    mean = np.mean([rows.mean(1) for rows in channels], 0)
    deviation = max(np.sqrt(np.mean((rows - mean[:, None]) ** 2)) for rows in channels)
    # Pooled features hardly vary, and stretching them without bound would take huge biases.
    scale = DEVIATION / max(deviation, 0.25 * np.sqrt(np.mean(mean**2)))
    readers = {reader.op_type for reader in model.graph.node if node.output[0] in reader.input}
    centre = MEAN if readers & {"Relu", "Clip", "HardSwish", "HardSigmoid", "Sigmoid"} else 0
    offsets = rng.normal(centre, MEAN_SPREAD, mean.shape) - scale * mean
    share = BRANCH_SCALE if readers == {"Add"} else 1
    return share * scale, share * offsets


def _run(model: onnx.ModelProto, node: onnx.NodeProto, values: Values) -> Values:
    feeds = {name: values[name] for name in node.input if name}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = helper.make_graph([node], "", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    outputs = onnxruntime.InferenceSession(alone.SerializeToString(), options).run(None, feeds)
    return dict(zip(node.output, outputs, strict=True))
