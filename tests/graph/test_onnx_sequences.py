"""Recurrent layers, loops and the other operators of speech models, beyond what ONNX's own cases try."""

import numpy as np
import pytest

import snaplight as sl
from snaplight.errors import ModelError
from snaplight.graph.onnx_import import import_onnx
from tests.graph.nets import reference
from tests.graph.onnx_texts import RNG, check, parse, random_feeds, weight
from tests.support import assert_close, run


@pytest.mark.parametrize(
    ("operator", "gates", "attrs", "more"),
    [
        ("LSTM", 4, "clip = 0.9", ", h, peepholes"),
        ("GRU", 3, "linear_before_reset = 1", ""),
        ("GRU", 3, "linear_before_reset = 0", ""),
        ("RNN", 1, 'activations = ["Relu", "Tanh"]', ""),
    ],
)
def test_recurrent_layers_with_lengths_in_both_directions(operator, gates, attrs, more):
    text = f"""g (float[4, b, 5] x, int32[b] lengths, float[2, b, 3] h) => (y, last) {{
        y, last = {operator}<hidden_size = 3, direction = "bidirectional", {attrs}>
            (x, w, r, bias, lengths, h{more})
    }}"""
    width = 3 * gates
    weights = {"w": weight(2, width, 5), "r": weight(2, width, 3), "bias": weight(2, 2 * width)}
    model = parse(text, peepholes=weight(2, 9), **weights)
    check(model, {"b": 3}, (2,), feeds={"lengths": np.int32([4, 2])})


def test_a_recurrent_layer_needs_a_fixed_length():
    model = parse("g (float[n, 1, 2] x) => (y) { y = RNN<hidden_size = 2>(x, w, w) }", w=weight(1, 2, 2))
    with pytest.raises(ModelError, match=r"^cannot import RNN .*the size n must be fixed"):
        import_onnx(model, {}, {"n": 5})


LOOP = """g (float[n] x) => (y, history) {
    y, history = Loop(most, yes, x) <body = b (int64 step, bool on, float[n] old) => (going, new, seen) {
        new = Mul(old, x)
        seen = Neg(new)
        total = ReduceSum<keepdims = 0>(new)
        whole = Cast<to = 7>(total)
        going = Less(%s, two)
    }>
}"""


def test_a_loop_is_unrolled_unless_the_data_ends_it():
    check(parse(LOOP % "step", most=9, yes=True, two=2), {"n": 4}, (3,))
    with pytest.raises(ModelError, match=r"^cannot import Loop .*steps depends on the data"):
        import_onnx(parse(LOOP % "whole", most=9, yes=True, two=2), {"x": (3,)})


def test_a_spectrogram_of_any_length():
    text = """g (float[1, n, 1] x) => (y) {
        window = HannWindow(length)
        spectrum = STFT(x, step, window, length)
        power = ReduceSumSquare<axes = [3], keepdims = 0>(spectrum)
        y = LogSoftmax(power)
    }"""
    module = check(parse(text, length=16, step=6), {"n": 99}, (16,), (75,))
    assert dict(module["main"].attrs["tir_var_lower_bound"]) == {"n": 16}


def test_positions_from_a_mask_of_any_length():
    text = """g (int64[2, n] mask) => (places, last) {
        places = CumSum(mask, one)
        last = ArgMax<axis = 1, select_last_index = 1>(mask)
    }"""
    check(parse(text, one=1), {"n": 9}, (5,), feeds={"mask": np.array([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]])})


def test_long_scatters_and_totals_on_the_device():
    text = """g (float[1100] x, int64[300] at, float[300] new) => (a, b, c) {
        a = ScatterElements<reduction = "add">(x, at, new)
        rows = Unsqueeze(at, ones)
        b = ScatterND(x, rows, new)
        c = CumSum(x, zero)
    }"""
    model = parse(text, ones=[1], zero=0)
    feeds = random_feeds(model, {}) | {"at": RNG.permutation(1100)[:300] - 500}
    actual = run(sl.compile(model), feeds["x"], feeds["at"] + 1100 * 10**9, feeds["new"])
    for ours, theirs in zip(actual, reference(model, feeds), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("made", ["ConstantOfShape(shape)", "Expand(column, shape)", "Mul(column, row)"])
def test_a_huge_constant_is_not_made_at_import(made):
    text = f"g (float[1] x) => (y) {{ huge = {made} y = Add(x, huge) }}"
    model = parse(text, shape=[10**6, 10**6], column=weight(10**6, 1), row=weight(10**6))
    assert list(import_onnx(model, {})["main"].ret_ty.shape) == [10**6, 10**6]
