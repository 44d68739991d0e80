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


def test_an_empty_region_is_aligned_to_zeros():
    text = """g (float[1, 4, 5, 5] x, float[3, 4] boxes) => (y) {
        y = RoiAlign<output_width = 2>(x, boxes, images)
    }"""
    proto = parse(text, images=[0, 0, 0])
    feeds = {"x": weight(1, 4, 5, 5), "boxes": np.array([[0, 0, 3, 4]] * 3, "float32")}
    model = sl.compile(proto)
    model.run(feeds)  # leaves numbers behind
    feeds["boxes"][1:] = [[0, 0, 0, 0], [1, 2, 3, 2]]
    assert_close(model.run(feeds)[0], reference(proto, feeds)[0])


def test_an_empty_sequence_ends_in_zeros():
    text = """g (float[2, 2, 3] x, float[1, 2, 2] first) => (y, hidden, memory) {
        y, hidden, memory = LSTM<hidden_size = 2>(x, w, r, "", lengths, first, first)
    }"""
    check(parse(text, w=weight(1, 8, 3), r=weight(1, 8, 2), lengths=np.array([0, 1], "int32")))


def test_a_hidden_state_needs_a_fixed_size():
    text = 'g (float[1, 1, 2] x, float[1, 6, n] r) => (y) { "", y = GRU<hidden_size = 2>(x, w, r) }'
    with pytest.raises(sl.ModelError, match=r"GRU \(node 'y'\): the size .* must be fixed"):
        sl.compile(parse(text, w=weight(1, 6, 2)), bounds={"n": 2})


def test_an_empty_tensor_of_axes_squeezes_none():
    proto = parse("g (float[1, 2] x) => (y) { y = Squeeze(x, axes) }", axes=np.zeros(0, "int64"))
    assert sl.compile(proto).run({"x": weight(1, 2)})[0].shape == (1, 2)


def test_float16_operators_of_several_steps_round_once():
    text = """g (float16[1, 2, 2] x) => (batch, instance, mean, pooled) {
        batch = BatchNormalization<epsilon = 1e-12>(x, ones, ones, ones, variances)
        instance = InstanceNormalization<epsilon = 1e-12>(x, ones, ones)
        mean = Mean(x, x, x)
        pooled = LpPool<p = 3, kernel_shape = [2]>(x)
    }"""
    proto = parse(text, ones=np.ones(2, "float16"), variances=np.array([0, 4], "float16"))
    check(proto, feeds={"x": np.array([[[1, 1], [60000, -2]]], "float16")}, tolerance=1e-3)


@pytest.mark.parametrize(
    "attrs", ['mode = "linear"', 'mode = "linear", antialias = 1', 'mode = "cubic", antialias = 1']
)
def test_bytes_are_interpolated_alike_as_data_and_as_constants(attrs):
    text = f"""g (uint8[1, 1, 2, 4] x) => (y, z) {{
        y = Resize<{attrs}>(x, "", scales) z = Resize<{attrs}>(image, "", scales)
    }}"""
    image = np.array([[[[0, 0, 255, 255], [3, 10, 255, 1]]]], "uint8")
    proto = parse(text, 19, image=image, scales=[1, 1, 1, 2.25])
    y, z = sl.compile(proto).run({"x": image})
    np.testing.assert_array_equal(y, z, strict=True)
    np.testing.assert_allclose(y.astype(int), reference(proto, {"x": image})[0].astype(int), atol=1)


def test_fractional_attributes_for_integers():
    text = "g (int32[2, 2] x) => (y) { y = %s }"
    check(
        parse(text % "Shrink<lambd = 0.5, bias = 1.5>(x)"), feeds={"x": np.array([[-4, 0], [1, 4]], "int32")}
    )
    with pytest.raises(sl.ModelError, match="fractional 'alpha'"):
        sl.compile(parse(text % "Gemm<alpha = 0.5>(x, x)"))


def test_large_powers_print_nothing(capfd):
    text = """g (float[1, 2, 3] x) => (odd, fractional) {
        odd = Pow(x, eleven)
        size = Abs(x)
        fractional = Pow(size, fraction)
    }"""
    proto = parse(text, eleven=11.0, fraction=3.5)
    feeds = random_feeds(proto, {})
    outputs = sl.compile(proto).run(feeds)
    assert capfd.readouterr() == ("", "")
    for ours, theirs in zip(outputs, reference(proto, feeds), strict=True):
        assert_close(ours, theirs)


def test_a_large_factor_of_a_float16_product_comes_last():
    proto = parse("g (float16[1, 1] x) => (y) { y = Gemm<alpha = 1024.0>(x, w) }", w=np.float16([[2**-10]]))
    assert sl.compile(proto).run({"x": np.float16([[500]])})[0] == 500


def test_an_lp_pool_whose_cubes_pass_float16():
    proto = parse("g (float[1, 4, 6, 6] x) => (y) { y = LpPool<p = 3, kernel_shape = [3, 3]>(x) }")
    feeds = {"x": weight(1, 4, 6, 6) * 300}
    assert_close(sl.compile(proto, dtype="float16").run(feeds)[0], reference(proto, feeds)[0], 4e-3)
