"""Kernels that serve every size up to a bound."""

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op

import snaplight as sl
from tests.graph.nets import assert_silent_under_oclgrind, rules
from tests.schedule_rules.language import attended, softmax
from tests.support import assert_close, conv2d, random, relax_module, run

N, H, W = (tirx.Var(name, "int64") for name in "nhw")
FILTERS = random((8, 3, 3, 3)), random((8, 1, 3, 3)), random((6, 8, 1, 3))


def convs(x):
    x = op.nn.relu(op.nn.conv2d(x, relax.const(FILTERS[0]), padding=1))
    x = op.nn.conv2d(x, relax.const(FILTERS[1]), strides=2, padding=1, groups=8)
    return op.mean(op.nn.conv2d(x, relax.const(FILTERS[2]), dilation=2, padding=(0, 2)), [2])


def check_convs(device=None, shapes=((1, 3, 1, 1), (2, 3, 7, 10), (3, 3, 20, 24))):
    model = sl.compile(relax_module(convs, x=(N, 3, H, W)), bounds={"n": 3, "h": 20, "w": 24})
    for shape in shapes:
        x = np.maximum(conv2d(random(shape), FILTERS[0], padding=(1,) * 4), 0)
        x = conv2d(conv2d(x, FILTERS[1], (2, 2), (1,) * 4), FILTERS[2], padding=(0, 2, 0, 2), dilation=(2, 2))
        assert_close(run(model, random(shape), device=device)[0], x.mean(2))
    return model


def test_convs_with_symbolic_batch_height_and_width():
    model = check_convs()
    assert rules(model) == ["default", "conv", "conv", "conv", "reduction"]
    assert all(kernel.image for kernel in model.kernels[:-1])


def convs_on_oclgrind():
    check_convs("oclgrind", [(2, 3, 3, 5)])


def test_no_read_passes_a_real_length(pytestconfig, monkeypatch):
    assert_silent_under_oclgrind(convs_on_oclgrind, pytestconfig, monkeypatch)


@pytest.mark.parametrize("bounds", [None, {"n": 9}], ids=["unbounded", "bounded"])
def test_rank_5_with_a_symbolic_last_axis(bounds):
    model = sl.compile(relax_module(lambda x: op.nn.softmax(op.exp(x)), x=(1, 2, 3, 2, N)), bounds=bounds)
    for length in (4, 9, 1):
        x = random((1, 2, 3, 2, length))
        assert_close(model.run({"x": x})[0], softmax(np.exp(x)))


def test_a_product_over_a_symbolic_axis():
    model = sl.compile(relax_module(lambda x: op.matmul(op.permute_dims(x), x), x=(N, 6)), bounds={"n": 70})
    for rows in (1, 33, 70):
        assert_close(run(model, x := random((rows, 6)))[0], x.T @ x)


def test_a_slice_that_may_be_empty():
    def build(x):
        return op.sum(op.exp(op.strided_slice(x, [0], [1], [N], assume_inbound=True)), 1)

    model = sl.compile(relax_module(build, x=(N, 40)), bounds={"n": 3})
    for rows in (1, 3):
        assert_close(run(model, x := random((rows, 40)))[0], np.exp(x[1:]).sum(1))


def decoder(read_past=False):
    def build(x, past):
        builder = relax.BlockBuilder.current()
        present = builder.emit(op.concat([past, op.tanh(x)], 1))
        y = op.nn.attention(x, present, present, causal_mask="BottomRight")
        return relax.Tuple([y + op.sum(past) if read_past else y, present])

    return relax_module(build, x=(1, N, 2, 8), past=(1, H, 2, 8))


def test_a_cache_grows_in_its_texture():
    model = sl.compile(decoder(), bounds={"n": 6, "h": 40}, caches={"past": "output1"})
    x = random((1, 14, 2, 8))
    heads = x.swapaxes(1, 2)
    expected = attended(heads, np.tanh(heads), np.tanh(heads), causal=True).swapaxes(1, 2)
    steps = [model.run({"x": part})[0] for part in np.split(x, [5, 6, 7, 13], 1)]
    assert_close(np.concatenate(steps, 1), expected)
    assert all(kernel.image for kernel in model.kernels[:-1])


def test_a_cache_that_is_also_read_alone_is_refused():
    with pytest.raises(sl.ModelError, match=r"'past'.* also reads it without the new positions"):
        sl.compile(decoder(read_past=True), bounds={"n": 6, "h": 40}, caches={"past": "output1"})


def test_a_running_sum_along_a_symbolic_axis():
    model = sl.compile(relax_module(lambda x: op.cumsum(x, 1, exclusive=True), x=(2, N)), bounds={"n": 5000})
    for length in (1, 33, 4999):
        assert_close(run(model, x := random((2, length)))[0], x.cumsum(1) - x, 1e-4)


def test_scores_that_are_never_stored_may_pass_32_bit_indices():
    mod = relax_module(lambda x: op.nn.attention(x, x, x), x=(1, N, 32, 4))
    x = random((1, 5, 32, 4))
    expected = attended(*[x.swapaxes(1, 2)] * 3).swapaxes(1, 2)
    assert_close(run(sl.compile(mod, bounds={"n": 16384}), x)[0], expected)


def test_an_extent_with_a_division_and_an_offset():
    def build(x):
        frames = op.nn.conv1d(x, relax.const(weights), strides=6)
        return op.permute_dims(
            frames - op.max(frames, 1, keepdims=True) * op.sum(frames, 2, keepdims=True), [0, 2, 1]
        )

    weights = random((9, 1, 16))
    model, x = sl.compile(relax_module(build, x=(1, 1, N)), bounds={"n": 99}), random((1, 1, 50))
    frames = conv2d(x[:, :, None], weights[:, :, None], (1, 6))[:, :, 0]
    assert_close(
        run(model, x)[0],
        (frames - frames.max(1, keepdims=True) * frames.sum(2, keepdims=True)).swapaxes(1, 2),
    )


def test_a_concat_of_more_parts_than_arguments_along_a_symbolic_axis():
    mod = relax_module(
        lambda *parts: op.concat(parts, -2), **{f"x{n}": (N if n % 2 else 2, 4) for n in range(9)}
    )
    model = sl.compile(mod, sl.target(max_function_args=6), bounds={"n": 5})
    parts = [random((3 if n % 2 else 2, 4), seed=n) for n in range(9)]
    assert_close(run(model, *parts)[0], np.concatenate(parts))


def test_one_slope_along_a_symbolic_axis():
    mod = relax_module(lambda x: op.nn.prelu(x, relax.const(np.float32([0.25])), 0), x=(N,))
    x = random((7,))
    assert_close(run(sl.compile(mod, bounds={"n": 9}), x)[0], np.where(x > 0, x, x / 4))


def test_a_symbolic_height_that_the_bound_makes_one():
    weights = random((4, 4, 1, 1))
    mod = relax_module(lambda x: op.nn.conv2d(x, relax.const(weights), strides=(3, 1)), x=(1, 4, H, 1))
    x = random((1, 4, 2, 1))
    model = sl.compile(mod, sl.target(max_num_threads=1), bounds={"h": 3})
    assert_close(run(model, x)[0], conv2d(x, weights, (3, 1)))
