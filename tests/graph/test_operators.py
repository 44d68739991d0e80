"""The rest of a vision network's operators, on packed tensors with ragged channel counts."""

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op

import snaplight as sl
from tests.graph.nets import Net, assert_stays_in_textures, rules
from tests.support import assert_close, random, relax_module, run


def scales(*factors):
    return np.array([1, 1, *factors], "float32")


def shuffle(net, x, groups=2):
    batch, _, *size = x.shape
    swapped = net.Transpose(net.Reshape(x, [batch, groups, -1, *size]), perm=[0, 2, 1, 3, 4])
    return net.Reshape(swapped, list(x.shape))


WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
# What goes between two convs, from 2x6x5x7, and how many launches it adds.
BETWEEN_CONVS = {
    "clip": (lambda net, x: net.Clip(x, 0.0, 1.0), 0),
    "prelu": (lambda net, x: net.PRelu(x, net.random(6, 1, 1)), 0),
    "greater and where": (lambda net, x: net.Where(net.Greater(x, 0.0), x, net.Mul(x, 0.5)), 0),
    "nearest resize": (lambda net, x: net.Resize(x, None, scales(2, 3)), 0),
    "linear resize": (lambda net, x: net.Resize(x, None, scales(2, 2), mode="linear"), 1),
    "cubic resize": (lambda net, x: net.Resize(x, None, scales(2, 2), mode="cubic"), 1),
    "pad": (lambda net, x: net.Pad(x, [0, 0, 1, 2, 0, 0, 0, 3], 1.5), 0),
    "reflecting pad": (lambda net, x: net.Pad(x, [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"), 0),
    "channel pad": (lambda net, x: net.Pad(x, [0, 1, 0, 0, 0, 2, 0, 0]), 1),
    "slice": (lambda net, x: net.Slice(x, [1, 6], [5, 0], [2, 3], [2, -1]), 0),
    "slice of whole texels": (lambda net, x: net.Slice(x, [4], [6], [1]), 0),
    "slice across texels": (lambda net, x: net.Slice(x, [1], [6], [1]), 1),
    "split": (lambda net, x: net.Mul(*net.Split(x, [3, 3], axis=1, outputs=2)), 1),
    "transpose of pixels": (lambda net, x: net.Transpose(x, perm=[0, 1, 3, 2]), 0),
    "transpose of channels": (lambda net, x: net.Transpose(x, perm=[0, 3, 1, 2]), 1),
    "channel shuffle": (shuffle, 1),
    "broadcasts": (lambda net, x: net.Sub(net.Mul(x, net.input(5, 1)), net.input(2, 6, 1, 7)), 0),
    "max pool": (lambda net, x: net.MaxPool(x, **WINDOW), 1),
    "dilated max pool": (lambda net, x: net.MaxPool(x, **WINDOW, dilations=[1, 2], ceil_mode=1), 1),
    "average pool": (lambda net, x: net.AveragePool(x, **WINDOW), 1),
    "average pool with padding": (lambda net, x: net.AveragePool(x, **WINDOW, count_include_pad=1), 1),
    "global average": (lambda net, x: net.GlobalAveragePool(x), 1),
    "global maximum": (lambda net, x: net.GlobalMaxPool(x), 1),
    "instance norm": (lambda net, x: net.InstanceNormalization(x, net.random(6), net.random(6)), 1),
}


@pytest.mark.parametrize("name", BETWEEN_CONVS)
def test_no_layout_copy_between_convs(name):
    net, (step, launches) = Net(), BETWEEN_CONVS[name]
    model = net.check(net.conv(step(net, net.conv(net.input(2, 3, 5, 7), 6, 1)), 5, 1))
    assert len(model.kernels) == 3 + launches
    assert_stays_in_textures(model)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_sum_over_one_axis_keeping_dims(axis):
    net = Net()
    assert rules(net.check(net.ReduceSum(net.input(5, 6, 12, 20), [axis]))) == ["reduction"]


@pytest.mark.parametrize(
    ("operator", "axes", "keepdims"),
    [
        ("ReduceMax", [1], 1),
        ("ReduceMin", [1, 3], 0),
        ("ReduceProd", [1], 0),
        ("ReduceMean", [0, 2], 0),
        ("ReduceSum", [0, 1, 2, 3], 0),
        ("ReduceLogSumExp", [1, 2], 1),
    ],
)
def test_reductions_ignore_padding_lanes(operator, axes, keepdims):
    net = Net()
    x = net.conv(net.input(2, 3, 5, 7), 5, 1)
    x = net.Sub(net.Sigmoid(x), 2.0 if operator == "ReduceMax" else -1.0)  # so that a zero would win
    assert "reduction" in rules(net.check(net.node(operator, x, axes, keepdims=keepdims)))


@pytest.mark.parametrize("axis", [0, 1, 3])
def test_softmax(axis):
    net = Net()
    x = net.Mul(net.conv(net.input(2, 3, 5, 7), 5, 1), 30.0)
    assert len(net.check(net.Softmax(x, axis=axis), tolerance=1e-4).kernels) == 3


def test_argmax_over_channels():
    net = Net()
    net.check(net.ArgMax(net.Sub(net.conv(net.input(1, 3, 5, 7), 5, 1), 9.0), axis=1))


@pytest.mark.parametrize("pooled", [1, 5], ids=["dense", "dense on pixels"])
def test_dense_after_a_conv(pooled):
    net = Net()
    x = net.Flatten(net.conv(net.input(3, 3, pooled, 1), 6, 1))
    model = net.check(net.Relu(net.Gemm(x, net.random(7, x.shape[1]), net.random(7), transB=1)))
    assert rules(model).count("conv") == 2
    assert_stays_in_textures(model)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 300), (300, 8)),
        ((7, 33), (33,)),
        ((33,), (33, 9)),
        ((2, 6, 1, 1), (1, 1, 1, 6)),
        ((2, 1, 3, 5), (4, 5, 6)),
    ],
    ids=str,
)
@pytest.mark.parametrize("constant", ["left", "right", "neither"])
def test_matmul_with_a_broadcast_epilogue(left, right, constant):
    net = Net()
    left = net.random(*left) if constant == "left" else net.input(*left)
    y = net.MatMul(left, net.random(*right) if constant == "right" else net.input(*right))
    net.check(net.Add(y, net.input(3, *[1] * len(y.shape))))


def test_2x2_matrix_times_vector_then_sum():
    net = Net()
    net.check(net.ReduceSum(net.MatMul(net.input(2, 2), net.input(2)), keepdims=0))


def test_adaptive_pool_from_56_to_5():
    x = random((1, 6, 56, 56))
    model = sl.compile(relax_module(lambda x: op.nn.adaptive_avg_pool2d(x, (5, 5)), x=x.shape))
    windows = [slice(n * 56 // 5, -(-(n + 1) * 56 // 5)) for n in range(5)]
    expected = [[x[:, :, rows, columns].mean((2, 3)) for columns in windows] for rows in windows]
    assert_close(run(model, x)[0], np.transpose(expected, (2, 3, 0, 1)))


def test_group_norm_after_a_conv():
    x, w, gamma, beta = random((2, 3, 5, 7)), random((6, 3, 1, 1)), random((6,)), random((6,), seed=1)

    def build(x):
        y = op.nn.conv2d(x, relax.const(w))
        return op.nn.group_norm(y, relax.const(gamma), relax.const(beta), 2, 1, [2, 3])

    y = np.einsum("nchw,oc->nohw", x, w[..., 0, 0]).reshape(2, 2, -1)
    y = ((y - y.mean(2, keepdims=True)) / np.sqrt(y.var(2, keepdims=True) + 1e-5)).reshape(2, 6, 5, 7)
    expected = y * gamma[:, None, None] + beta[:, None, None]
    assert_close(run(sl.compile(relax_module(build, x=x.shape)), x)[0], expected)


@pytest.mark.parametrize("operator", ["Reciprocal", "Log", "Exp"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_functions_of_padding_lanes_do_not_leak(operator, dtype):
    net = Net()
    x = net.MaxPool(net.Add(net.Abs(net.conv(net.input(1, 3, 4, 5), 5, 1)), 0.5), kernel_shape=[2, 2])
    x = net.node(operator, x)
    net.check(net.conv(x, 3), net.ReduceMean(x, [1]), dtype=dtype)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("reader", ["slice", "groups", "depthwise", "multiplier"])
def test_bad_values_stay_in_their_own_channels(poison, reader):
    net = Net()
    array = net.random(1, 6, 4, 5)
    array[:, 3:] = poison
    x = net.depthwise(net.given(array), 1)
    if reader == "slice":
        y = net.conv(net.Slice(x, [0], [3], [1]), 3)
    else:
        y = net.conv(x, *{"groups": (6, 3, 2), "depthwise": (6, 3, 6), "multiplier": (12, 3, 6)}[reader])
        y = net.Slice(y, [0], [y.shape[1] // 2], [1])
    net.check(net.conv(y, 2, 1))


@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_rank_5_tensors_that_no_texel_holds(dtype):
    x = (5 * random((1, 2, 3, 5, 4))).astype(dtype)
    model = sl.compile(relax_module(lambda x: op.sum(x + x, [2]), x=relax.TensorType(x.shape, dtype)))
    assert_close(run(model, x)[0], (x + x).sum(2, dtype))


@pytest.mark.parametrize("axes", [[1], [2, 3]], ids=["channels", "pixels"])
def test_a_float16_norm_whose_squares_pass_65504(axes):
    net = Net()
    x = net.conv(net.given(net.random(1, 4, 9, 9, scale=300)), 6, 1)
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), axes), 1e-5))
    net.check(net.Div(x, deviation), net.ReduceL2(x, axes), dtype="float16")


def test_rank_5_with_a_symbolic_last_axis():
    model = sl.compile(relax_module(op.nn.relu, x=(1, 2, 3, 5, tirx.Var("n", "int64"))))
    for x in (random((1, 2, 3, 5, 4)), random((1, 2, 3, 5, 3))):
        assert_close(model.run({"x": x})[0], np.maximum(x, 0))


INTEGER_MATHS = {
    "arithmetic": lambda net, x, y: net.Mod(net.Div(net.Mul(x, x), y), y),
    "absolute value and sign": lambda net, x, y: net.Mul(net.Abs(x), net.Sign(net.Sub(x, y))),
    "square": lambda net, x, y: net.Pow(x, np.int32(2)),
    "mean": lambda net, x, y: net.ReduceMean(x, [1]),
    "clip": lambda net, x, y: net.Clip(x, np.int32(-3), np.int32(4)),
    "resize": lambda net, x, y: net.Resize(x, None, scales(1.5, 2)),
}


@pytest.mark.parametrize("name", INTEGER_MATHS)
def test_integer_maths_needs_no_double(name):
    net = Net()
    x, y = (net.given(net.rng.integers(*span, (1, 3, 4, 5), "int32")) for span in [(-20, 20), (1, 8)])
    model = net.check(INTEGER_MATHS[name](net, x, y))
    assert not any("double" in kernel.source for kernel in model.plan.kernels)


@pytest.mark.parametrize("accumulate", ["float32", "float16"])
def test_a_float16_global_average_whose_sum_passes_65504(accumulate):
    net = Net("float16")
    x = net.Conv(net.given(10 + net.random(1, 4, 112, 112)), np.ones((4, 1, 1, 1), "float16"), group=4)
    net.check(net.GlobalAveragePool(x), accumulate=accumulate, tolerance=2e-3)


def test_a_float16_layer_of_one_pixel_multiplies_in_float32():
    net = Net("float16")
    x = net.given(np.full((1, 16, 1, 1), 1024, "float16"))
    weights = np.tile(np.array([128, -127], "float16"), (8, 8))  # each product passes 65,504
    net.check(net.Conv(x, weights.reshape(8, 16, 1, 1)), tolerance=1e-3)


def test_a_norm_over_channels_between_convs():
    net = Net()
    net.check(net.conv(net.ReduceL2(net.conv(net.input(1, 8, 1, 2), 8, 1), [1, 2]), 3, 1))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_maximum_of_minus_infinities_is_minus_infinity(dtype):
    def pools(x):
        return relax.Tuple(
            [relax.op.nn.max_pool2d(x, 3, padding=1), relax.op.max(x, 1), -relax.op.min(-x, 2)]
        )

    x = np.full((1, 6, 5, 5), -np.inf, dtype)
    for result in run(sl.compile(relax_module(pools, x=relax.TensorType(x.shape, dtype))), x):
        np.testing.assert_array_equal(result, -np.inf)


@pytest.mark.parametrize("shape", [(700,), (3, 50)], ids=str)
def test_a_running_sum_along_the_last_axis(shape):
    net = Net()
    net.check(net.CumSum(net.input(*shape), np.array(-1)))


def test_layer_norm_in_float64():
    net = Net("float64")
    net.check(net.LayerNormalization(net.input(2, 10), net.random(10), net.random(10)))


def test_an_infinity_beside_a_double():
    net = Net("float64")
    x = net.input(3, 5)
    net.check(net.Where(net.Greater(x, 0.0), x, -np.inf))
