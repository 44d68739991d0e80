"""Values, scales and sizes at the ends of their ranges."""

import numpy as np
import pytest
from tvm import relax

import snaplight as sl
from tests.graph.nets import Net, reference
from tests.graph.onnx_texts import parse
from tests.hexagon.support import run
from tests.support import assert_close, relax_module


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_maxima_and_minima_keep_infinities(dtype):
    net, array = Net(dtype), np.full((1, 1, 3, 8), -np.inf, dtype)
    array[0, 0, 0, 0] = 1
    x = net.given(array)
    pooled = net.MaxPool(x, kernel_shape=[2, 2], pads=[1] * 4)
    model = net.model(net.ReduceMax(x, [3]), net.ReduceMin(net.Neg(x), [2]), pooled)
    padded = np.pad(array, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (2, 3))
    expected = array.max(3, keepdims=True), -array.max(2, keepdims=True), windows.max((4, 5))
    for ours, theirs in zip(run(model, array).outputs, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_float16_norms_whose_sums_exceed_float16():
    net = Net("float16")
    x = net.given(net.random(2, 7, scale=300) + 20000)
    root = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), [1]), 1e-3))
    model = net.model(
        net.ReduceL2(x, [1]), net.ReduceLogSum(x, [1]), net.LpNormalization(x), net.Div(x, root)
    )
    ran = run(model, *net.feeds.values())
    for ours, theirs in zip(ran.outputs, reference(model, net.feeds), strict=True):
        assert_close(ours, theirs)


def test_float16_operators_whose_inner_values_need_float32():
    def built(dtype):
        net, rng = Net(dtype), np.random.default_rng(0)
        large, row, grid = (
            net.given(rng.uniform(low, high, shape).astype("float16").astype(dtype))
            for low, high, shape in [(1e4, 2e4, (1, 2, 64)), (0.5, 1, (1, 1, 2, 3000)), (0, 1, (1, 1, 9, 2))]
        )
        norms = (
            net.LpNormalization(large, p=1),
            net.LpNormalization(large),
            net.LpPool(large, kernel_shape=[2]),
        )
        return net.model(*norms, net.CumSum(row, np.int64(3)), net.GridSample(row, grid)), net.feeds

    model, feeds = built("float16")
    for ours, theirs in zip(run(model, *feeds.values()).outputs, reference(*built("float32")), strict=True):
        assert_close(ours, theirs, 2e-3)


def test_relax_operators_whose_inner_values_exceed_float16():
    def build(x):
        ones = relax.const([1], "float16")
        return relax.Tuple([relax.op.nn.softplus(x), relax.op.nn.instance_norm(x, ones, ones, 1, [2])])

    x = np.resize(np.float16([-15, 15]), (1, 1, 66000))
    softplus, normalized = run(relax_module(build, x=relax.TensorType(x.shape, "float16")), x).outputs
    assert_close(softplus, x.clip(0))
    assert_close(normalized, x / 15 + 1)


@pytest.mark.parametrize("target", ["adreno-740", "hexagon-v68"])
def test_sums_of_bytes_whose_scales_lie_far_apart(target):
    net = Net()
    coarse, fine = (
        net.given(np.resize(np.uint8([99, 100, 101]), 256)),
        net.given(np.arange(256, dtype="uint8")),
    )
    addend, outputs = net.DequantizeLinear(fine, 0.37, np.uint8(3)), []
    for scale in (1e3, 1e7, 1e20):
        real = net.DequantizeLinear(coarse, scale, np.uint8(100))
        outputs += [net.QuantizeLinear(one, 1.0, np.uint8(9)) for one in (real, net.Sub(addend, real))]
    rival = net.DequantizeLinear(fine, 3e18, np.uint8(3))
    model = net.model(*outputs, net.QuantizeLinear(net.Add(real, rival), 1.0, np.uint8(9)))
    for ours, theirs in zip(
        sl.compile(model, target).run(net.feeds), reference(model, net.feeds), strict=True
    ):
        assert np.abs(ours.astype(int) - theirs).max() <= 1


def test_a_constant_that_is_too_large_is_refused_before_it_is_computed():
    text = "g (float[1] x) => (y) { some = Softmax(w) all = Expand(some, shape) y = Add(x, all) }"
    model = parse(text, w=[1.0, 2.0], shape=[2**24, 2**24, 1])
    with pytest.raises(sl.LoweringError, match=r"tensor 'all' .* is too large"):
        sl.compile(model, "hexagon-v68")


def test_float16_constants_are_summed_in_float32():
    ones = np.ones((1, 3000), "float16")

    def build(x):
        return relax.op.matmul(relax.const(ones), relax.op.permute_dims(relax.const(ones))) + x

    mod = relax_module(build, x=relax.TensorType((1,), "float16"))
    assert run(mod, np.zeros(1, "float16")).output == 3000
