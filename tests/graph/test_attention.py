"""Attention and transformer layers, as exporters write them."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import snaplight as sl
from tests.graph.nets import Net, assert_stays_in_textures, rules
from tests.schedule_rules.language import attended
from tests.support import assert_close, random_inputs, relax_module, run

LOWEST = float(np.finfo("float32").min)


def linear(net, x, features):
    return net.Add(
        net.MatMul(x, net.random(x.shape[-1], features, scale=x.shape[-1] ** -0.5)), net.random(features)
    )


def written_norm(net, x):
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    spread = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 1e-5))
    return net.Add(net.Mul(net.Div(centred, spread), net.random(x.shape[-1])), net.random(x.shape[-1]))


def self_attention(net, x, heads, mask=None, guarded=False):
    """As PyTorch exports it, with the scale split between queries and keys."""
    batch, tokens, width = x.shape
    q, k, v = (net.Reshape(linear(net, x, width), [batch, tokens, heads, -1]) for _ in range(3))
    scale = (width // heads) ** -0.25
    q, k = (
        net.Mul(net.Transpose(q, perm=[0, 2, 1, 3]), scale),
        net.Mul(net.Transpose(k, perm=[0, 2, 3, 1]), scale),
    )
    scores = net.MatMul(q, k)
    weights = net.Softmax(scores if mask is None else net.Add(scores, mask))
    weights = net.Where(net.IsNaN(weights), 0.0, weights) if guarded else weights
    mixed = net.Transpose(net.MatMul(weights, net.Transpose(v, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return linear(net, net.Reshape(mixed, list(x.shape)), width)


def encoder_layer(net, x, heads=2, **options):
    x = net.Add(x, self_attention(net, written_norm(net, x), heads, **options))
    hidden = linear(net, net.LayerNormalization(x, net.random(x.shape[-1])), 40)
    return net.Add(x, linear(net, net.Mul(hidden, net.Sigmoid(hidden)), x.shape[-1]))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_encoder_layer_takes_seven_launches(dtype):
    net = Net()
    model = net.check(encoder_layer(net, linear(net, net.input(2, 11, 8), 24)), dtype=dtype)
    assert rules(model)[2:] == ["normalization", "conv", "attention", "conv", "normalization", "conv", "conv"]
    assert_stays_in_textures(model)


def test_heads_that_are_not_whole_texels():
    net = Net()
    assert "attention" in rules(net.check(encoder_layer(net, net.input(1, 7, 15), heads=3)))


def test_a_row_that_is_wholly_masked_by_a_huge_number_is_uniform_in_float16_too():
    net = Net()
    hidden = net.given(np.float32([[0, 0, 1, 0, 1], [1] * 5]).reshape(2, 1, 1, 5))
    net.check(self_attention(net, net.input(2, 5, 16), 2, net.Mul(hidden, LOWEST)), dtype="float16")


@pytest.mark.parametrize("guarded", [False, True], ids=["NaN", "zero"])
def test_a_row_that_is_wholly_masked_by_infinity(guarded):
    net, mask = Net(), np.where(np.tri(6, k=-1), 0, -np.inf).astype("float32")
    model = net.check(self_attention(net, net.input(1, 6, 16), 2, net.given(mask), guarded))
    assert "attention" in rules(model)


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 2)], ids=["rank 2", "rank 3", "rank 5"])
def test_attention_of_any_rank(leading):
    net = Net()
    q, k, v = net.input(*leading, 5, 12), net.input(*leading, 12, 9), net.input(*leading, 9, 6)
    assert rules(net.check(net.MatMul(net.Softmax(net.Div(net.MatMul(q, k), 3.0)), v)))[-1] == "attention"


def test_float16_scores_that_are_stored_may_pass_65504():
    net = Net()
    q, k = (net.given(np.abs(net.random(*shape)).round(1) * 80) for shape in ((2, 4, 64), (2, 64, 9)))
    weights = net.Softmax(net.Div(net.MatMul(q, k), 8.0))
    net.check(weights, net.MatMul(weights, net.input(2, 9, 8)), dtype="float16")


def test_long_sequences_store_no_scores():
    net, tokens = Net(), 4096
    model = net.compile(self_attention(net, net.input(1, tokens, 16), 2))
    assert max(memory.nbytes for memory in model.plan.memories) < tokens * tokens // 4


@pytest.mark.parametrize("causal", [None, "BottomRight"])
def test_relaxs_own_operator_with_grouped_heads(causal):
    shapes = {"q": (1, 5, 6, 8), "k": (1, 9, 2, 8), "v": (1, 9, 2, 8)}
    model = sl.compile(relax_module(lambda q, k, v: op.nn.attention(q, k, v, causal_mask=causal), **shapes))
    q, k, v = (one.swapaxes(1, 2) for one in random_inputs(model))
    expected = attended(q, k.repeat(3, 1), v.repeat(3, 1), causal is not None).swapaxes(1, 2)
    assert_close(run(model, *random_inputs(model))[0], expected)
    assert rules(model)[-1] == "attention"


def test_a_window_needs_a_causal_mask():
    mod = relax_module(
        lambda x: op.nn.attention(x, x, x, window_size=2), x=relax.TensorType((1, 4, 1, 4), "float32")
    )
    with pytest.raises(sl.ModelError, match="window needs a causal mask"):
        sl.compile(mod)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("width", [24, 150])
def test_the_matmuls_of_a_single_row_take_its_norm_and_gate(width, dtype):
    net = Net()
    x = written_norm(net, linear(net, net.input(1, 1, 8), width))
    gate, up = linear(net, x, 40), linear(net, x, 40)
    model = net.check(linear(net, net.Mul(net.Mul(gate, net.Sigmoid(gate)), up), 12), dtype=dtype)
    assert rules(model) == ["default", "conv", "conv", "conv"]


def test_rotary_angles_at_late_positions_in_float16():
    net = Net()
    positions = net.Cast(net.given(np.arange(3000, 3005).reshape(1, 1, 5)), to=1)
    angles = net.Transpose(
        net.MatMul(np.float32(0.8) ** np.arange(8, dtype="float32")[:, None], positions), perm=[0, 2, 1]
    )
    x = linear(net, net.input(1, 5, 8), 8)
    net.check(net.Mul(x, net.Cos(angles)), net.Mul(x, net.Sin(angles)), dtype="float16")


def test_a_shared_mask_that_is_computed_from_a_huge_one_in_float16():
    net = Net()
    padding = net.Mul(net.given(np.float32([1, 1, 0, 0, 0])), -1e9)
    mask = net.Add(padding, np.where(np.tri(5), 0, -3e9).astype("float32"))
    x = self_attention(net, net.input(1, 5, 16), 2, mask)
    net.check(self_attention(net, x, 2, mask), dtype="float16")


def test_as_many_tokens_as_a_head_has_features():
    net = Net()
    q, k, v = (net.input(2, 8, 8) for _ in range(3))
    assert rules(net.check(net.MatMul(net.Softmax(net.MatMul(q, k)), v)))[-1] == "attention"


def test_a_residual_add_joins_a_gemm_over_reshaped_rows():
    net = Net()
    x = linear(net, net.input(2, 5, 8), 12)
    y = net.Reshape(net.Gemm(net.Reshape(x, [10, 12]), net.random(12, 12)), [2, 5, 12])
    model = net.check(net.Softmax(net.Add(x, net.Mul(y, net.Sigmoid(y)))))
    assert rules(model) == ["default", "conv", "conv", "normalization"]


def test_what_would_take_too_many_arguments_is_not_fused():
    net = Net()
    x, mask = net.input(1, 5, 8), net.input(5, 5)
    y = written_norm(net, self_attention(net, x, 2, mask))
    assert "attention" not in rules(net.check(y, target=sl.target(max_function_args=4)))


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "rows in lanes"])
def test_intels_runtime_keeps_each_rows_totals_across_barriers(packed):
    net = Net()
    x = net.conv(net.input(1, 3, 9, 64), 8, 1) if packed else net.input(72, 64)
    scaled = net.Mul(net.Reciprocal(net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), [-1]), 0.01))), x)
    net.check(net.Softmax(net.Mul(scaled, net.random(64))), device="intel")
