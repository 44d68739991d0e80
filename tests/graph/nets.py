"""Small ONNX graphs, written a node at a time and checked against onnxruntime."""

import functools
import math
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import snaplight as sl
from tests.support import assert_close, run

OPSET = 19
FLOAT16_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple


class Net:
    """`net.Relu(x)` adds a node. An operand is a value, an array, a float, or a list of integers."""

    def __init__(self, dtype="float32", seed=0):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)
        self.nodes, self.feeds, self.constants, self.types = [], {}, {}, {}

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.node, operator)

    def random(self, *shape, scale=1.0):
        return np.asarray(scale * self.rng.standard_normal(shape), self.dtype)

    def input(self, *shape):
        return self.given(self.random(*shape))

    def given(self, array):
        """An input that is fed this array."""
        return self._add(self.feeds, array)

    def node(self, operator, *operands, outputs=1, **attributes):
        inputs = [self._name(operand) for operand in operands]
        names = [f"v{len(self.types) + n}" for n in range(outputs)]
        node = helper.make_node(operator, inputs, names, **attributes)
        data = {one: numpy_helper.from_array(self.constants[one]) for one in inputs if one in self.constants}
        schema = onnx.defs.get_schema(operator, OPSET)
        self.types |= onnx.shape_inference.infer_node_outputs(schema, node, self.types, data)
        self.nodes.append(node)
        values = [self._value(name) for name in names]
        return values if outputs > 1 else values[0]

    def conv(self, x, features, taps=3, group=1, bias=True, **attributes):
        """With seeded weights, and by default padded to keep the size."""
        taps = (taps,) * (len(x.shape) - 2) if isinstance(taps, int) else taps
        shape = (x.shape[1] // group, *taps)
        operands = [self.random(features, *shape, scale=math.prod(shape) ** -0.5)]
        operands += [self.random(features)] if bias else []
        attributes.setdefault("pads", [n // 2 for n in taps] * 2)
        return self.Conv(x, *operands, group=group, **attributes)

    def depthwise(self, x, taps=3, **attributes):
        return self.conv(x, x.shape[1], taps, x.shape[1], **attributes)

    def batch_norm(self, x):
        scale, bias, mean, deviation = (self.random(x.shape[1]) for _ in range(4))
        return self.BatchNormalization(x, scale, bias, mean, deviation**2 + 0.5)

    def model(self, *outputs):
        graph = helper.make_graph(
            self.nodes,
            "net",
            [helper.make_value_info(name, self.types[name]) for name in self.feeds],
            [helper.make_value_info(one.name, self.types[one.name]) for one in outputs],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)

    def compile(self, *outputs, **options):
        return sl.compile(self.model(*outputs), **options)

    def check(self, *outputs, device=None, tolerance=None, **options):
        """The compiled model, once it has given onnxruntime's outputs."""
        model = self.compile(*outputs, **options)
        if "float16" in (self.dtype, options.get("dtype")):
            tolerance = tolerance or FLOAT16_TOLERANCE
        actual = run(model, *self.feeds.values(), device=device)
        for ours, theirs in zip(actual, reference(self.model(*outputs), self.feeds), strict=True):
            assert ours.dtype == theirs.dtype
            finite = np.isfinite(theirs)
            np.testing.assert_array_equal(ours[~finite], theirs[~finite])
            assert_close(ours[finite], theirs[finite], tolerance)
        return model

    def _name(self, operand):
        if operand is None or isinstance(operand, Value):
            return operand.name if operand else ""
        dtype = {float: self.dtype, list: "int64"}.get(type(operand))
        return self._add(self.constants, np.asarray(operand, dtype)).name

    def _add(self, arrays, array):
        name = f"v{len(self.types)}"
        arrays[name] = array
        self.types[name] = helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        return self._value(name)

    def _value(self, name):
        return Value(name, tuple(dim.dim_value for dim in self.types[name].tensor_type.shape.dim))


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def rules(model):
    return [kernel.rule for kernel in model.kernels]


def assert_stays_in_textures(model):
    """For a model with one output, which its last launch writes."""
    assert [one.name for one in model.kernels[:-1] if one.storage == "global"] == []


def assert_silent_under_oclgrind(function, pytestconfig, monkeypatch):
    """Call a test module's function in a process of its own, since Oclgrind reads its settings once."""
    monkeypatch.setenv("OCLGRIND_DATA_RACES", "1")
    script = f"from {function.__module__} import *; {function.__name__}()"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
