"""One conv layer with its bias and ReLU: its shape, and its ONNX model."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.shapes import shapes_of

OPSET = helper.make_opsetid("", 17)
_TEXT = re.compile(r"(\d+),(\d+),(\d+)(?:x(\d+))?,(\d+),(\d+)(?:,g(\d+))?(?:,n(\d+))?")


@dataclass(frozen=True)
class Layer:
    """The filter is square, and the input is padded by half of it on every side."""

    in_channels: int
    out_channels: int
    height: int
    width: int
    filter: int
    stride: int
    groups: int = 1
    batch: int = 1

    @classmethod
    def parse(cls, text: str) -> Layer:
        """Reads Cin,Cout,size,filter,stride[,gGROUPS][,nBATCH], where size is a side or HEIGHTxWIDTH."""
        found = _TEXT.fullmatch(text)
        if not found:
            raise ValueError(f"{text!r} is not Cin,Cout,size,filter,stride[,gGROUPS][,nBATCH]")
        numbers = [int(number or 1) for number in found.groups()]
        if not found[4]:
            numbers[3] = numbers[2]
        layer = cls(*numbers)
        if 0 in numbers:
            raise ValueError(f"layer {text!r} has a zero in it")
        if layer.in_channels % layer.groups or layer.out_channels % layer.groups:
            raise ValueError(f"the groups of layer {text!r} do not divide its channels")
        return layer

    def __str__(self) -> str:
        size = self.height if self.height == self.width else f"{self.height}x{self.width}"
        text = f"{self.in_channels},{self.out_channels},{size},{self.filter},{self.stride}"
        return text + f",g{self.groups}" * (self.groups > 1) + f",n{self.batch}" * (self.batch > 1)

    @property
    def padding(self) -> int:
        return self.filter // 2

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.in_channels, self.height, self.width

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        height, width = (
            (extent + 2 * self.padding - self.filter) // self.stride + 1
            for extent in (self.height, self.width)
        )
        return self.batch, self.out_channels, height, width

    def parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """Seeded OIHW weights and biases, scaled so that outputs are of order 1."""
        random = np.random.default_rng(1)
        shape = (self.out_channels, self.in_channels // self.groups, self.filter, self.filter)
        weights = random.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        return weights, random.standard_normal(self.out_channels, np.float32)

    def to_onnx(self) -> onnx.ModelProto:
        weights, bias = self.parameters()
        conv = helper.make_node(
            "Conv",
            ["x", "weights", "bias"],
            ["sums"],
            kernel_shape=[self.filter] * 2,
            strides=[self.stride] * 2,
            pads=[self.padding] * 4,
            group=self.groups,
        )
        graph = helper.make_graph(
            [conv, helper.make_node("Relu", ["sums"], ["y"])],
            "layer",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.input_shape)],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, self.output_shape)],
            [numpy_helper.from_array(weights, "weights"), numpy_helper.from_array(bias, "bias")],
        )
        return helper.make_model_gen_version(graph, opset_imports=[OPSET])


def conv_layers(model: onnx.ModelProto) -> list[Layer]:
    """The layer of each Conv node, in order. Raises ValueError for a conv that no `Layer` describes."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    shapes |= shapes_of((*graph.input, *graph.value_info, *graph.output))
    return [_conv_layer(node, shapes) for node in graph.node if node.op_type == "Conv"]


def _conv_layer(node: onnx.NodeProto, shapes: dict[str, tuple[int, ...]]) -> Layer:
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    data, weights = (shapes.get(name, ()) for name in node.input[:2])
    if len(data) != 4 or 0 in data:
        raise ValueError(f"conv {node.name} has no fixed NCHW input")
    batch, channels, height, width = data
    stride, groups = attributes.get("strides", [1])[0], attributes.get("group", 1)
    layer = Layer(channels, weights[0], height, width, weights[2], stride, groups, batch)
    if weights[2] != weights[3] or layer.output_shape != shapes.get(node.output[0]):
        raise ValueError(f"conv {node.name} is not square and padded by half its filter")
    return layer
