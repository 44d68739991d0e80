"""Empty tensors, and values at the ends of their types."""

import numpy as np
import pytest

import snaplight as sl
from tests.graph.nets import reference
from tests.graph.onnx_texts import check, parse, random_feeds, weight
from tests.support import assert_close


@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_the_mean_of_an_empty_past_is_zero(dtype):
    proto = parse(f"g ({dtype}[past, 3] x) => (y) {{ y = ReduceMean<axes = [0]>(x) }}")
    model = sl.compile(proto, bounds={"past": 4})
    for past in (0, 3):
        feeds = random_feeds(proto, {"past": past})
        assert_close(model.run(feeds)[0], reference(proto, feeds)[0])


def test_operators_on_a_tensor_that_is_always_empty():
    text = """g (float[2, 3] x) => (mean, most, least, reshaped) {
        none = Slice(x, zero, zero, one)
        mean = ReduceMean<axes = [1]>(none)
        most = ReduceMax<axes = [1]>(none)
        least = ReduceMin<axes = [1]>(none)
        reshaped = Reshape<allowzero = 1>(none, shape)
    }"""
    check(parse(text, zero=[0], one=[1], shape=[0, 5]))


def test_the_place_of_an_extreme_that_ends_its_type():
    text = """g (uint8[3] flags, float[3] hidden) => (a, b, c) {
        a = ArgMax(flags)
        b = ArgMax<select_last_index = 1>(hidden)
        c = Hardmax(hidden)
    }"""
    check(parse(text), feeds={"flags": np.zeros(3, "uint8"), "hidden": np.full(3, -np.inf, "float32")})


def test_a_bounded_axis_must_hold_the_top_elements():
    model = sl.compile(parse("g (float[n] x) => (y, at) { y, at = TopK(x, k) }", k=[2]), bounds={"n": 5})
    assert model.run({"x": [1.0, 3.0]})[1].tolist() == [1, 0]
    with pytest.raises(sl.InputError):
        model.run({"x": [1.0]})


def test_padding_with_an_integer_that_no_float_holds():
    model = sl.compile(parse("g (int64[1] x) => (y) { y = Pad(x, pads, most) }", pads=[1, 0], most=2**63 - 1))
    assert model.run({"x": [5]})[0].tolist() == [2**63 - 1, 5]


def test_an_attention_mask_of_one_key_is_broadcast_in_opset_23():
    text = "g (float[1, 2, 3, 4] x) => (y) { y = Attention(x, x, x, mask) }"
    feeds, mask = {"x": weight(1, 2, 3, 4)}, weight(3, 1)
    (expected,) = reference(parse(text, 23, mask=np.tile(mask, 3)), feeds)
    assert_close(sl.compile(parse(text, 23, mask=mask)).run(feeds)[0], expected)


def test_float16_constants_are_summed_in_float32():
    terms = np.full((3000, 2), 1, "float16")
    text = """g (float16[1] x) => (y, z) {
        sums = CumSum(terms, zero) y = Add(x, sums) total = ReduceSum(terms, zeros) z = Add(x, total)
    }"""
    y, z = sl.compile(parse(text, terms=terms, zero=0, zeros=[0])).run({"x": np.zeros(1, "float16")})
    assert (y[-1] == 3000).all() and (z == 3000).all()
