"""Quantised ONNX models on both targets, against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from tvm import ir

import snaplight as sl
from benchmarks import models
from benchmarks.models.layerwise import Layerwise
from benchmarks.models.quantize import quantize
from snaplight.cli import main
from snaplight.cli.reference import QUANTIZED_TOLERANCE, reference_outputs
from snaplight.errors import ModelError
from snaplight.graph.onnx_import import import_onnx
from tests.graph.nets import Net
from tests.support import conv2d

SIGNS = list(itertools.product(("uint8", "int8"), repeat=2))
ADRENO, HEXAGON = "adreno-740", "hexagon-v68"
on_both_targets = pytest.mark.parametrize("target", [ADRENO, HEXAGON])


class QuantizedNet(Net):
    def integers(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def zero(self, dtype, *shape):
        """Near the middle of the type, so that few results saturate."""
        return np.asarray(self.rng.integers(-20, 20, shape) + 128 * (dtype == "uint8"), dtype)

    def scale(self, size, *shape):
        return np.asarray(size * self.rng.uniform(0.5, 1.5, shape), "float32")

    def real(self, dtype, *shape):
        """A dequantised input of order 1."""
        return self.DequantizeLinear(
            self.given(self.integers(dtype, *shape)), self.scale(0.02), self.zero(dtype)
        )

    def weights(self, dtype, *shape, axis=None):
        each = () if axis is None else (shape[axis],)
        operands = self.integers(dtype, *shape), self.scale(0.003, *each), self.zero(dtype, *each)
        return self.DequantizeLinear(*operands, axis=axis or 0)

    def rounded(self, value, dtype="uint8", step=0.04):
        return self.QuantizeLinear(value, self.scale(step), self.zero(dtype))


def assert_matches(model, feeds, target, steps=1, expected=None, **options):
    actual = sl.compile(model, target, **options).run(feeds)
    for ours, theirs, output in zip(
        actual, expected or reference_outputs(model, feeds), model.graph.output, strict=True
    ):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), output.name
        tolerance = 1e-5 * abs(theirs).max() if ours.dtype.kind == "f" else steps
        np.testing.assert_allclose(ours.astype(float), theirs, rtol=0, atol=tolerance, err_msg=output.name)


def float_tensors(model):
    """The float values that the imported graph computes."""
    [block] = import_onnx(model, {})["main"].body.blocks
    computed = (one.var for one in block.bindings if isinstance(one.value, ir.Call))
    return [var for var in computed if "float" in str(var.ty)]


def assert_in_integers(net, outputs, target):
    model = net.model(*outputs)
    assert float_tensors(model) == []
    assert_matches(model, net.feeds, target)


def assert_layers_match(model, target):
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    feeds = {model.graph.input[0].name: np.random.default_rng(0).standard_normal(shape, "float32")}
    layers = Layerwise.of(model, feeds)
    steps = layers.steps(sl.compile(layers.model, target).run(layers.feeds))
    assert {name: count for name, count in steps.items() if count > 1} == {}
    return feeds


@on_both_targets
def test_quantising_rounds_half_to_even_and_saturates(target):
    net = QuantizedNet()
    x = net.given(np.array([*np.arange(-300, 300) / 4, -1e30, 1e30, -np.inf, np.inf], "float32"))
    zeros = [None, np.uint8(3), np.int8(-7), np.int8(0)]
    outputs = [net.QuantizeLinear(x, 0.5, zero) for zero in zeros]
    outputs.append(net.QuantizeLinear(net.given((np.arange(99, dtype="float32") + 0.5) / 2**13), 2.0**-13))
    y = net.input(2, 5, 7)
    for axis, dtype in ((1, "int8"), (-1, "uint8")):
        parameters = 2.0 ** -np.arange(2, 2 + y.shape[axis], dtype="float32"), net.zero(dtype, y.shape[axis])
        outputs += [
            q := net.QuantizeLinear(y, *parameters, axis=axis),
            net.DequantizeLinear(q, *parameters, axis=axis),
        ]
    computed = net.given(np.array(0.125, "float32")), net.given(np.array(9, "uint8"))
    outputs += [q := net.QuantizeLinear(y, *computed), net.DequantizeLinear(q, *computed)]
    assert_matches(net.model(*outputs), net.feeds, target, steps=0)


@on_both_targets
def test_integer_products_are_exact(target):
    net, outputs, expected = QuantizedNet(), [], []
    for first, second in SIGNS:
        a, b = net.integers(first, 2, 5, 19), net.integers(second, 19, 7)
        a_zero, b_zero = net.zero(first), net.zero(second, 7)
        outputs.append(net.MatMulInteger(net.given(a), b, a_zero, b_zero))
        expected.append((a.astype("int32") - a_zero) @ (b.astype("int32") - b_zero))

        x, w = net.integers(first, 1, 6, 9, 8), net.integers(second, 5, 6, 3, 3)
        w_zero = net.zero(second, 5)
        outputs.append(
            net.ConvInteger(net.given(x), w, net.given(a_zero), w_zero, pads=[1, 0, 1, 2], strides=[2, 1])
        )
        centred = x.astype(int) - a_zero, w.astype(int) - w_zero.reshape(-1, 1, 1, 1)
        expected.append(conv2d(*centred, (2, 1), (1, 0, 1, 2)).astype("int32"))
    rows = net.zero("int8", 2, 5, 1)
    outputs += [net.MatMulInteger(net.given(a), net.given(b), rows), net.MatMulInteger(net.given(a[0, 0]), b)]
    expected += [(a.astype("int32") - rows) @ b, a[0, 0].astype("int32") @ b]
    assert_matches(net.model(*outputs), net.feeds, target, steps=0, expected=expected)


@on_both_targets
@pytest.mark.parametrize(("data", "weight"), SIGNS)
def test_products_stay_in_integers(target, data, weight):
    net = QuantizedNet()
    x, rows = net.real(data, 1, 6, 9, 10), net.real(data, 5, 21)
    values = [
        net.Relu(
            net.Conv(
                x,
                net.weights(weight, 7, 6, 3, 3, axis=0),
                net.random(7),
                auto_pad="SAME_UPPER",
                strides=[2, 2],
            )
        ),
        net.Clip(net.Conv(x, net.weights(weight, 6, 1, 3, 3, axis=0), group=6, pads=[1] * 4), -0.5, 1.0),
        net.Conv(x, net.weights(weight, 4, 3, 2, 3), group=2, dilations=[2, 1]),
        net.Conv(net.real(data, 2, 5, 17), net.weights(weight, 6, 5, 3, axis=0), pads=[1, 1]),
        net.Gemm(rows, net.weights(weight, 9, 21, axis=0), net.random(9), transB=1, alpha=0.5, beta=2.0),
        net.MatMul(rows, net.Transpose(net.weights(weight, 9, 21, axis=0))),
        net.MatMul(net.real(data, 2, 3, 4), net.real(weight, 2, 4, 5)),
    ]
    assert_in_integers(net, [net.rounded(value, data) for value in values], target)


@pytest.mark.parametrize(
    ("target", "first", "second"),
    [(ADRENO, "uint8", "int8"), (ADRENO, "int8", "uint8"), (HEXAGON, "int8", "uint8")],
)
def test_other_operators_stay_in_integers(target, first, second):
    net = QuantizedNet()
    x, y = net.real(first, 1, 5, 7, 6), net.real(second, 1, 5, 7, 6)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    values = [
        net.Relu(net.Add(x, y)),
        net.Add(x, x),
        net.Sub(x, net.weights(second, 5, 1, 1)),
        net.Mul(x, net.real(second, 1, 5, 1, 1)),
        net.Mul(x, net.Sigmoid(x)),
        net.HardSwish(y),
        net.MaxPool(x, **window, ceil_mode=1),
        net.AveragePool(y, **window),
        net.AveragePool(x, **window, count_include_pad=1),
        net.GlobalAveragePool(x),
        net.ReduceMean(y, [-1, 2], keepdims=0),
        net.Concat(x, net.Relu(y), axis=1),
        net.Flatten(net.Transpose(x, perm=[0, 2, 3, 1])),
        net.Pad(net.Reshape(y, [5, 42]), [1, 0, 2, 3]),
        net.Resize(x, None, np.array([1, 1, 2, 2], "float32")),
        net.Split(x, [2, 3], axis=1, outputs=2)[1],
    ]
    assert_in_integers(net, [net.rounded(value, second) for value in values], target)


@on_both_targets
def test_what_fits_no_pattern_runs_in_float(target):
    net = QuantizedNet()
    x = net.real("uint8", 1, 4, 6, 6)
    unrounded = net.Conv(x, net.weights("int8", 3, 4, 3, 3, axis=0), net.random(3))
    values = [
        unrounded,
        net.Conv(x, net.weights("int8", 3, 4, 1, 1, axis=1)),  # a scale for each input channel
        net.Conv(x, net.weights("int8", 2, 4, 1, 1), net.input(2)),
        net.Conv(x, net.weights("int8", 2, 4, 1, 1), np.array([1e9, -1e9], "float32")),
        net.conv(x, 3),
        net.Add(x, net.input(1, 4, 1, 1)),
        net.Softmax(x, axis=1),
    ]
    assert_matches(net.model(unrounded, *map(net.rounded, values)), net.feeds, target)


def mixed_network():
    """With each operator that onnxruntime's quantiser has a QLinear form of."""
    net = Net()
    x = net.LeakyRelu(net.conv(net.input(1, 3, 12, 12), 8))
    y = net.MaxPool(net.Relu(net.conv(x, 8, 1)), kernel_shape=[2, 2], strides=[2, 2])
    x = net.AveragePool(net.Clip(net.depthwise(x), 0.0, 6.0), kernel_shape=[2, 2], strides=[2, 2])
    x = net.Concat(net.Add(x, y), net.Mul(x, net.Sigmoid(y)), axis=1)
    x = net.Where(net.rng.random(x.shape) < 0.5, x, net.conv(x, 16, 1))
    x = net.Resize(net.Pad(x, [0, 0, 1, 1] * 2), None, np.array([1, 1, 2, 2], "float32"))
    x = net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.random(12, 16), net.random(12), transB=1)
    return net.model(net.Softmax(net.MatMul(x, net.random(12, 5, scale=0.1))))


@pytest.mark.parametrize(
    ("target", "form", "options"),
    [
        (ADRENO, "qlinear", {"per_channel": False, "weights": "uint8"}),
        (HEXAGON, "qlinear", {"activations": "int8"}),
        (
            ADRENO,
            "qdq",
            {"activations": "int8", "ActivationSymmetric": True, "QDQKeepRemovableActivations": True},
        ),
        (ADRENO, "qdq", {"AddQDQPairToWeight": True, "DedicatedQDQPair": True, "UseQDQContribOps": True}),
    ],
)
def test_each_layer_of_the_quantisers_forms(target, form, options):
    model = quantize(mixed_network(), form, ForceQuantizeNoInputCheck=True, **options)  # for the Where
    assert len(float_tensors(model)) <= 4  # round the softmax, and the output
    assert_layers_match(model, target)


@on_both_targets
def test_pools_with_channels_last_and_a_gemm_with_a_float_result(target):
    net = QuantizedNet()
    feeds = {"x": net.integers("uint8", 1, 6, 5, 3), "rows": net.integers("uint8", 7, 2)}
    constants = {"s": net.scale(0.1), "z": net.zero("uint8"), "w": net.integers("uint8", 7, 4)}
    constants["b"] = np.arange(4, dtype="int32") * 999
    contrib = {"domain": "com.microsoft"}
    nodes = [
        helper.make_node("QLinearGlobalAveragePool", [*"xszsz"], ["p"], channels_last=1, **contrib),
        helper.make_node(
            "QLinearAveragePool", [*"xszs"], ["q"], channels_last=1, kernel_shape=[2, 3], **contrib
        ),
        helper.make_node("QGemm", ["rows", *"szwszb"], ["r"], transA=1, alpha=0.5, **contrib),
    ]
    graph = helper.make_graph(
        nodes,
        "contrib",
        [helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, x.shape) for name, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in "pqr"],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
    assert_matches(helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds, target)


@on_both_targets
def test_a_dynamically_quantised_model_survives_float16(target, tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    net = Net()
    x = net.given(net.random(1, 64, 4, 4, scale=1e-3))
    model = net.model(net.conv(x, 8, bias=False), net.MatMul(net.Flatten(x), net.random(1024, 6, scale=1e-2)))
    quantize_dynamic(model, tmp_path / "dynamic.onnx", weight_type=QuantType.QUInt8)
    model = onnx.load(tmp_path / "dynamic.onnx")
    assert {"ConvInteger", "MatMulInteger"} <= {node.op_type for node in model.graph.node}
    assert_matches(model, net.feeds, target, dtype="float16")


def test_dynamic_quantisation_of_zeros():
    net = Net()
    outputs = net.DynamicQuantizeLinear(net.given(np.zeros(5, "float32")), outputs=3)
    assert_matches(net.model(*outputs), net.feeds, ADRENO, steps=0)


def test_quantised_weights_alone_leave_a_float_model():
    net = QuantizedNet()
    y = net.Conv(net.input(1, 8, 6, 6), net.weights("int8", 8, 8, 3, 3, axis=0))
    model = net.check(y, dtype="float16")
    assert any("half" in kernel.source for kernel in model.plan.kernels)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net, x: net.DequantizeLinear(x, net.scale(1, 5)), "scales of shape .5. do not fit axis 1"),
        (
            lambda net, x: net.MatMulInteger(x, net.integers("int8", 4, 2), None, net.zero("int8", 3)),
            "3 zero points",
        ),
        (lambda net, x: net.ConvInteger(x, net.integers("int8", 2, 2, 1, 1)), "do not fit an input"),
    ],
)
def test_parameters_of_the_wrong_shape_are_refused(build, message):
    net = QuantizedNet()
    with pytest.raises(ModelError, match=message):
        import_onnx(net.model(build(net, net.given(net.integers("uint8", 1, 3, 4, 4)))), {})


@on_both_targets
@pytest.mark.parametrize(("name", "form"), [("resnet18", "qdq"), ("mobilenet_v2", "qlinear")])
def test_networks(target, name, form):
    model = models.quantized(name, 32, form)
    assert len(float_tensors(model)) == 1  # the output
    feeds = assert_layers_match(model, target)
    if (target, name) == (HEXAGON, "mobilenet_v2"):
        return  # a second compile is slow, and `make bench` runs it whole
    [ours], [theirs] = sl.compile(model, target).run(feeds), reference_outputs(model, feeds)
    assert abs(ours - theirs).max() < QUANTIZED_TOLERANCE * abs(theirs).max()


def test_the_command_line_checks_a_quantised_model(tmp_path, capsys):
    net = QuantizedNet()
    x = net.rounded(net.Add(net.real("uint8", 1, 8, 16, 16), net.real("int8", 1, 8, 16, 16)))
    onnx.save(net.model(x, net.DequantizeLinear(x, 0.1)), tmp_path / "net.onnx")
    assert main(["run", str(tmp_path / "net.onnx"), "--check"]) == 0
    assert "Matches onnxruntime within 1e-01" in capsys.readouterr().out


@pytest.mark.parametrize(("terms", "bias"), [(40_000, 0), (20_000, 1e9)])
def test_a_product_that_would_overflow_runs_in_float(terms, bias):
    net, one, zero = Net(), np.float32(1), np.uint8(0)
    x = net.DequantizeLinear(net.given(np.full((1, terms), 255, "uint8")), one, zero)
    weights = net.DequantizeLinear(np.full((terms, 1), 255, "uint8"), one, zero)
    y = net.QuantizeLinear(net.Gemm(x, weights, np.float32([bias])), np.float32(2e7), zero)
    expected = np.uint8([[round((terms * 255**2 + bias) / 2e7)]])
    assert_matches(net.model(y), net.feeds, ADRENO, expected=[expected])


def test_an_average_that_would_overflow_runs_in_float():
    net, one, zero = Net(), np.float32(1), np.uint8(0)
    x = net.DequantizeLinear(net.given(np.full((1, 1, 3000, 3000), 255, "uint8")), one, zero)
    assert float_tensors(net.model(net.QuantizeLinear(net.GlobalAveragePool(x), one, zero)))
