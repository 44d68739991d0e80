"""What is folded, what shares a kernel, and where tensors go when they are large."""

import sys

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import snaplight as sl
from snaplight.graph import merging
from snaplight.graph.onnx_import import import_onnx
from snaplight.graph.options import Options
from snaplight.graph.pipeline import to_kernels
from tests.graph.nets import Net, assert_stays_in_textures, rules
from tests.support import assert_close, conv2d, random, relax_module, run

ONE_CONV = ["default", "conv"]  # after the input's change of layout


@pytest.fixture
def net():
    return Net()


@pytest.mark.parametrize("group", [1, 2, 8])
def test_batch_norm_and_scales_become_weights_and_a_bias(net, group):
    y = net.batch_norm(net.conv(net.input(1, 8, 5, 5), 8, group=group))
    y = net.Div(net.Sub(net.random(8, 1, 1), net.Mul(y, net.random(8, 1, 1))), 3.0)
    model = net.check(net.Relu(y))
    assert (rules(model), len(model.plan.constants)) == (ONE_CONV, 2)


def test_relax_batch_norm_is_folded():
    x, w, (gamma, beta, mean, deviation) = random((1, 4, 5, 5)), random((6, 4, 3, 3)), random((4, 6, 1, 1))

    def build(x):
        statistics = (relax.const(one.ravel()) for one in (gamma, beta, mean, deviation**2))
        return op.nn.batch_norm(op.nn.conv2d(x, relax.const(w)), *statistics, axis=1, training=False)[0]

    model = sl.compile(relax_module(build, x=x.shape))
    assert_close(run(model, x)[0], (conv2d(x, w) - mean) / np.sqrt(deviation**2 + 1e-5) * gamma + beta)
    assert (rules(model), len(model.plan.constants)) == (ONE_CONV, 2)


def test_a_scale_is_not_folded_past_another_reader(net):
    y = net.conv(net.input(1, 4, 5, 5), 6)
    assert rules(net.check(net.Add(net.batch_norm(y), y), y)) == ONE_CONV


@pytest.mark.parametrize(("size", "scale"), [(1, 1e6), (8, 5e4), (1e3, 1e-7)], ids=str)
def test_a_scale_that_would_take_weights_or_products_out_of_float16(net, size, scale):
    y = net.conv(net.given(net.random(1, 8, 5, 5, scale=size)), 6, bias=False)
    y = net.Mul(y, np.linspace(scale, 2 * scale, 6, dtype="float32").reshape(6, 1, 1))
    assert rules(net.check(y, dtype="float16", tolerance=3e-3)) == ONE_CONV


def test_what_is_computed_from_constants_costs_no_launch():
    x, w = random((1, 4, 5, 5)), random((3, 3, 4, 6))

    def build(x):
        return op.nn.conv2d(x, op.permute_dims(op.tanh(relax.const(w)), [3, 2, 0, 1]))

    model = sl.compile(relax_module(build, x=x.shape))
    assert_close(run(model, x)[0], conv2d(x, np.tanh(w).transpose(3, 2, 0, 1)))
    assert rules(model) == ONE_CONV


ACTIVATIONS = {
    "hard-swish": lambda net, x: net.HardSwish(x),
    "gelu": lambda net, x: net.Mul(net.Mul(x, 0.5), net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)),
    "silu": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "prelu": lambda net, x: net.PRelu(x, net.random(6, 1, 1)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_chains_and_residuals_share_the_convs_kernel(net, name):
    x, activate = net.input(1, 6, 5, 5), ACTIVATIONS[name]
    assert rules(net.check(activate(net, net.Add(activate(net, net.conv(x, 6)), x)))) == ONE_CONV


def test_an_output_with_ragged_channels_that_is_read_again_keeps_the_conv_rule(net):
    y = net.conv(net.input(1, 4, 5, 5), 6)
    assert rules(net.check(y, net.conv(net.Relu(y), 3))) == [*ONE_CONV, "conv"]


def test_residuals_between_transposes_share_the_convs_kernels(net):
    x = net.input(1, 5, 7, 6)
    for _ in range(3):
        y = net.Transpose(net.conv(net.Transpose(x, perm=[0, 3, 1, 2]), 6), perm=[0, 2, 3, 1])
        x = net.Relu(net.Add(y, x))
    assert rules(net.check(x)) == [*ONE_CONV, "conv", "conv"]


def test_only_equal_reductions_are_shared(net):
    x, other = net.input(4, 4, 4), net.input(4, 4, 4)
    sums = [net.ReduceSum(one, [axis], keepdims=0) for one, axis in [(x, 1), (x, 1), (x, 2), (other, 1)]]
    assert rules(net.check(*sums, net.ReduceMax(x, [1], keepdims=0))) == ["reduction"] * 4


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_squeeze_and_excite_multiplies_as_the_next_conv_reads(net, dtype):
    x = net.conv(net.input(2, 4, 5, 5), 10)
    gate = net.HardSigmoid(net.conv(net.Relu(net.conv(net.GlobalAveragePool(x), 3, 1)), 10, 1))
    model = net.check(net.conv(net.Mul(x, gate), 6, 1), dtype=dtype)
    assert rules(model) == [*ONE_CONV, "reduction", "conv", "conv", "conv"]
    assert_stays_in_textures(model)


@pytest.mark.parametrize(
    ("shape", "layer", "dtype"),
    [
        ((1, 8, 9, 7), {}, "float16"),
        ((2, 6, 7, 9), {"strides": [2, 2]}, "float32"),
        ((1, 5, 6, 7), {"taps": (5, 3), "dilations": [1, 2]}, "float32"),
    ],
    ids=["plain", "ragged and strided", "dilated"],
)
def test_a_depthwise_conv_merged_into_a_1x1_conv(net, monkeypatch, shape, layer, dtype):
    monkeypatch.setitem(merging.LEAST_GAINS, "depthwise", 1e-9)
    y = net.conv(net.Sigmoid(net.depthwise(net.input(*shape), **layer)), 7, 1)
    assert rules(net.check(net.Relu(y), dtype=dtype)) == ONE_CONV


def test_a_depthwise_conv_with_another_reader_is_not_merged(net, monkeypatch):
    monkeypatch.setitem(merging.LEAST_GAINS, "depthwise", 1e-9)
    y = net.depthwise(net.input(1, 8, 5, 5))
    assert rules(net.check(net.Add(net.conv(y, 8, 1), y))) == [*ONE_CONV, "conv"]


@pytest.mark.parametrize(("shape", "features", "convs"), [((32, 224, 224), 8, 1), ((576, 14, 14), 320, 2)])
def test_merging_is_chosen_for_large_images_with_few_outputs(net, shape, features, convs):
    y = net.conv(net.Relu(net.depthwise(net.input(1, *shape))), features, 1)
    assert rules(net.compile(y, dtype="float16")).count("conv") == convs


@pytest.mark.parametrize(
    ("limits", "scope"),
    [
        ({"texture_spatial_limit": 36, "texture_depth_limit": 6}, "global.texture"),
        ({"texture_spatial_limit": 36, "texture_depth_limit": 5}, "global.texture-nhwc"),
        ({"texture_spatial_limit": 35, "texture_depth_limit": 5}, "global"),
    ],
)
def test_a_tensor_too_large_for_one_scope_moves_alone(net, limits, scope):
    y = net.conv(net.conv(net.conv(net.input(1, 4, 6, 6), 24), 4), 4)
    model = net.check(y, target=sl.target(**limits))
    assert [one.storage for one in model.kernels] == ["global.texture", scope, "global.texture", "global"]


def test_a_padded_pool_on_64x31x33_fits_its_images(net):
    y = net.MaxPool(net.conv(net.input(1, 4, 31, 33), 64, 1), kernel_shape=[3, 3], pads=[1] * 4)
    model = net.check(y)
    assert rules(model) == [*ONE_CONV, "reduction"]
    assert_stays_in_textures(model)


@pytest.mark.parametrize("shape", [(1, 4, 2, 16384), (2048, 4, 9, 9)], ids=str)
def test_an_extent_of_exactly_the_limit_is_a_texture(net, shape):
    assert_stays_in_textures(net.check(net.conv(net.input(*shape), 4)))


def test_a_tensor_past_32_bit_indices_is_refused():
    with pytest.raises(sl.SnaplightError, match="too large for 32-bit indices"):
        sl.compile(relax_module(op.nn.relu, x=(1, 16, 16384, 8192, 4)))


def test_the_thread_limit_is_obeyed(net):
    y = net.Softmax(net.GlobalAveragePool(net.conv(net.input(1, 16, 9, 9), 20)), axis=1)
    model = net.check(y, target=sl.target(max_num_threads=6))
    assert max(np.prod(launch.local_size) for launch in model.plan.launches) <= 6


@pytest.mark.parametrize("most", [4, 6])
def test_the_argument_limit_is_obeyed(net, most):
    x = net.input(1, 4, 3, 3)
    y = net.conv(net.Mul(net.conv(x, 4), net.conv(net.GlobalMaxPool(x), 4, 1)), 4, 1)
    sums = [y := net.Add(y, net.input(*x.shape)) for _ in range(5)]
    y = net.Concat(*(net.input(1, 3, 3, 3) for _ in range(4)), axis=1)
    y = net.ReduceSum(net.Sum(y, *(net.input(*y.shape) for _ in range(6))), [2])
    model = net.check(*sums, y, target=sl.target(max_function_args=most))
    assert max(len(launch.arguments) for launch in model.plan.launches) <= most


LINKS = {
    "activations": lambda net, x: net.Tanh(net.Add(x, 0.1)),
    "diamonds": lambda net, x: net.Add(net.Sigmoid(x), net.Tanh(x)),
    "residual convs": lambda net, x: net.Add(net.conv(x, 4, 1), x),
    "reshapes": lambda net, x: net.Reshape(net.Transpose(x, perm=[0, 3, 1, 2]), list(x.shape)),
    "rolls": lambda net, x: net.Concat(*net.Split(x, [1, 4], axis=3, outputs=2)[::-1], axis=3),
}


def chain(link, length):
    net = Net()
    x = net.conv(net.input(1, 4, 3, 5), 4, 1)
    for _ in range(length):
        x = LINKS[link](net, x)
    return net, x


def calls_to_form_kernels(link, length):
    net, y = chain(link, length)
    mod, calls = import_onnx(net.model(y), {}), 0

    def count(*_):
        nonlocal calls
        calls += 1

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        to_kernels(mod, sl.target(), Options())
    finally:
        sys.setprofile(before)
    return calls


@pytest.mark.parametrize("link", LINKS)
def test_long_chains_are_right_and_take_linear_work(link):
    net, y = chain(link, 8)
    net.check(y)
    assert calls_to_form_kernels(link, 48) < 4 * calls_to_form_kernels(link, 16)
