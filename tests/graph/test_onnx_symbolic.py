"""One import serves every size within the bounds."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snaplight as sl
from snaplight.errors import InputError, ModelError
from snaplight.graph.onnx_import import import_onnx
from snaplight.graph.onnx_import.sizes import Size, Unsettled, Variable, _evaluate, from_tir, in_scope, to_tir
from tests.graph.onnx_texts import check, parse, weight
from tests.support import assert_close

ROWS = {"n": 9}
IMAGES = {"b": 3, "h": 40, "w": 40}
OPERATIONS = st.sampled_from([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
TREES = st.recursive(st.sampled_from(["a", "b", -3, 1, 2, 4, 6]), lambda one: st.tuples(OPERATIONS, one, one))


def value_of(tree, names):
    if isinstance(tree, tuple):
        return tree[0](value_of(tree[1], names), value_of(tree[2], names))
    return names.get(tree, tree)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(TREES)
def test_sizes_behave_as_the_integers_that_they_stand_for(tree):
    a, b = Variable("a", 1, 7), Variable("b", 0, 5)
    points = list(itertools.product(range(1, 8), range(6)))
    try:
        expected = [value_of(tree, {"a": x, "b": y}) for x, y in points]
        size = value_of(tree, {"a": Size.of(a), "b": Size.of(b)})
    except (ZeroDivisionError, Unsettled):
        return
    assert [_evaluate(size, {a: x, b: y}.get) for x, y in points] == expected
    with in_scope([a, b]):
        assert from_tir(to_tir(size)) == size
    if len(answers := {value > 2 for value in expected}) == 1:
        assert {size > 2} == answers
    else:
        with pytest.raises(Unsettled):
            operator.gt(size, 2)


def test_shape_arithmetic_leaves_only_tensor_operators():
    text = """g (float[b, n, 12] x) => (y) {
        shape = Shape(x)
        rows = Gather(shape, one)
        lead = Slice(shape, zeros, ones)
        middle = Unsqueeze(rows, zeros)
        target = Concat<axis = 0>(lead, middle, heads)
        split = Reshape(x, target)
        wanted = Concat<axis = 0>(minus, middle, minus, minus)
        open = Equal(wanted, minus)
        filled = Where(open, ones, wanted)
        wide = Expand(split, filled)
        y = Reshape(wide, flat)
    }"""
    model = parse(text, one=1, zeros=[0], ones=[1], minus=[-1], heads=[3, -1], flat=[0, -1, 2])
    module = check(model, {"b": 4, "n": 9}, (1, 1), (3, 7))
    assert len(module.functions) == 1

    assert dict(module["main"].attrs["tir_var_upper_bound"]) == {"b": 4, "n": 9}


def test_sizes_as_data():
    text = """g (float[n, 4] x) => (scaled, positions, shape, limited, halves) {
        shape = Shape(x)
        rows = Gather(shape, zero)
        real = Cast<to = 1>(rows)
        root = Sqrt(real)
        scaled = Div(x, root)
        positions = Range(rows, zero, back)
        limited = Min(rows, three)
        halves = Mul(real, half)
    }"""
    check(parse(text, zero=0, back=-2, three=3, half=0.5), ROWS, (1,), (4,), (9,))


def test_slices_tiles_splits_and_pads():
    text = """g (float[n, 4] x) => (head, last, reversed, tail, tiled, top, padded, row, ones) {
        shape = Shape<end = 1>(x)
        head = Slice(table, zero, shape, zero)
        last = Slice(x, minus, most, zero)
        reversed = Slice(x, minus, least, zero, back)
        tail = Slice(x, one, most, zero)
        repeats = Concat<axis = 0>(two, shape)
        tiled = Tile(x, repeats)
        top, bottom = Split<num_outputs = 2>(tiled)
        pads = Concat<axis = 0>(shape, minus, one, zero)
        padded = Pad(x, pads)
        row = Gather(x, end)
        ones = ConstantOfShape<value = float[1] {1}>(repeats)
    }"""
    numbers = {"zero": 0, "one": 1, "two": 2, "minus": -1, "back": -2, "most": 2**63 - 1, "least": -(2**63)}
    model = parse(text, 18, table=weight(9, 2), end=-1, **{name: [n] for name, n in numbers.items()})
    check(model, ROWS, (1,), (2,), (9,))


DECODER = """g (float[1, new, 4] x, float[1, old, 4] keys, float[1, "old + new"] mask) => (y, present) {
    present = Concat<axis = 1>(keys, x)
    olds = Shape<start = 1, end = 2>(keys)
    totals = Shape<start = 1, end = 2>(present)
    angles = Slice(table, olds, totals, zeros)
    query = Mul(x, angles)
    turned = Transpose<perm = [0, 2, 1]>(present)
    scores = MatMul(query, turned)
    old = Squeeze(olds)
    seen = Trilu<upper = 0>(scores, old)
    masked = Add(seen, mask)
    weights = Softmax(masked)
    y = MatMul(weights, present)
}"""


def test_a_decoder_with_a_past_that_starts_empty():
    module = check(parse(DECODER, table=weight(12, 4), zeros=[0]), {"new": 4, "old": 8}, (3, 0), (1, 8))
    assert dict(module["main"].attrs["tir_var_lower_bound"]) == {"new": 1, "old": 0}


@pytest.mark.parametrize(
    "call", ["Gather(x, at)", "GatherElements(x, at)", "GatherND(x, at)", "Gather(x, last)", "ArgMax(x)"]
)
def test_an_axis_that_is_indexed_is_never_empty(call):
    model = parse(f"g (float[past, 2] x, int64[1, 2] at) => (y) {{ y = {call} }}", last=-1)
    assert dict(import_onnx(model, {}, {"past": 5})["main"].attrs["tir_var_lower_bound"]) == {"past": 1}


def test_a_sum_of_fixed_dimensions_is_fixed():
    model = parse(DECODER, table=weight(12, 4), zeros=[0])
    module = import_onnx(model, {"x": (1, 2, 4), "keys": (1, 3, 4)})
    assert list(module["main"].params[2].ty.shape) == [1, 5]


def test_a_convolutional_network():
    text = """g (float[b, 3, h, w] x) => (y, large, fitted, spread) {
        a = Conv<strides = [2, 2]>(x, filters)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(a)
        q = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(p)
        r = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1,
                        count_include_pad = 1>(a)
        spread = ConvTranspose<strides = [2, 2]>(r, filters)
        large = Resize(q, "", doubled)
        shape = Shape(a)
        back = Resize<mode = "linear">(q, "", "", shape)
        fitted = Add(back, a)
        mean = GlobalAveragePool(fitted)
        flat = Flatten(mean)
        y = Gemm(flat, dense)
    }"""
    model = parse(text, 19, filters=weight(4, 3, 3, 3), dense=weight(4, 5), doubled=[1.0, 1.0, 2.0, 2.0])
    module = check(model, IMAGES, (1, 7, 40), (3, 22, 17))
    assert dict(module["main"].attrs["tir_var_lower_bound"]) == {"b": 1, "h": 5, "w": 5}


def test_padding_that_depends_on_the_size():
    text = """g (float[b, 3, h, w] x) => (y, z) {
        y = Conv<strides = [2, 3], auto_pad = "SAME_UPPER">(x, filters)
        z = MaxPool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(y)
    }"""
    check(parse(text, filters=weight(4, 3, 3, 5)), IMAGES, (1, 1, 1), (2, 8, 9), (1, 13, 11))


@pytest.mark.parametrize("name", ['rows"); /* größe', "float", "x"])
def test_a_dimension_may_have_any_name_on_the_device(name):
    model = parse("g (float[n, 4] x) => (y) { y = CumSum<reverse = 1>(x, zero) }", zero=0)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    x = weight(3, 4)
    assert_close(sl.compile(model, bounds={name: 5}).run({"x": x})[0], x[::-1].cumsum(0)[::-1])


@pytest.mark.parametrize(
    ("mode", "coordinates", "rounding"),
    [
        ("nearest", "asymmetric", "floor"),
        ("nearest", "half_pixel", "round_prefer_ceil"),
        ("nearest", "asymmetric", "ceil"),
        ("linear", "align_corners", "floor"),
        ("linear", "half_pixel_symmetric", "floor"),
    ],
)
def test_resizing_to_sizes_that_are_computed_in_floating_point(mode, coordinates, rounding):
    attrs = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
    text = f"""g (float[b, 1, h, w] x) => (y, z) {{
        shape = Shape(x)
        real = Cast<to = 1>(shape)
        scaled = Mul(real, scales)
        whole = Floor(scaled)
        sizes = Cast<to = 7>(whole)
        y = Resize<{attrs}>(x, "", "", sizes)
        z = Resize<{attrs}>(x, "", scales)
    }}"""
    check(parse(text, 19, scales=[1.0, 1.0, 0.5, 4.0]), IMAGES, (2, 8, 3), (1, 5, 1), (1, 2, 2))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Slice(x, zero, four, zero)", r"Slice .*whether .* differs from run to run, with n from 1 to 9"),
        ("y = Add(x, z)", r"Add .*the shapes \[n, 4\] and \[m, 4\] do not broadcast"),
        ("t = Transpose(x) y = MatMul(t, z)", r"MatMul .*\[4, n\] and \[m, 4\] cannot be multiplied"),
        ("y = Reshape(x, eights)", r"Reshape .*\[n, 4\] cannot become \[-1, 8\] in every run"),
        ("s = Shape(x) t = Min(s, four) y = Expand(z, t)", "Expand .*input 1 is not known .* n from 1 to 9"),
        ('y = Einsum<equation = "ij,ik->jk">(x, z)', "Einsum .*the extents n and m must be equal"),
        ("t = Transpose(x) y = PRelu(t, slopes)", "PRelu .*the size n must be fixed"),
        ("t = Transpose(x) u = Unsqueeze(t, two) y = Conv(u, filters)", "Conv .*the size n must be fixed"),
        ("y = Squeeze(x)", "Squeeze .*whether n = 1"),
    ],
)
def test_what_the_bounds_do_not_settle_is_refused(body, message):
    weights = {"zero": [0], "two": [2], "four": [4], "eights": [-1, 8]}
    text = f"g (float[n, 4] x, float[m, 4] z) => (y) {{ {body} }}"
    model = parse(text, slopes=weight(4), filters=weight(2, 4, 1), **weights)
    with pytest.raises(ModelError, match=f"^cannot import {message}"):
        import_onnx(model, {}, {"n": 9, "m": 9})


def test_a_shape_may_name_a_dimension_and_the_others_must_be_fixed():
    model = parse("g (float[?, n] x) => (y) { y = Relu(x) }")
    module = import_onnx(model, {"x": ("rows", 3)}, {"rows": 5})
    assert [getattr(n, "name", n) for n in module["main"].ret_ty.shape.values] == ["rows", 3]
    with pytest.raises(InputError, match="symbolic shape"):
        import_onnx(model, {}, {"n": 5})


def test_indices_from_the_data_stay_inside_the_tensor():
    text = """g (float[n, 3] x, int64[2, 3] at, int64[2, 1] rows, float[2, 3] new) => (a, b, c, d, e, f) {
        a = Gather(x, at)
        b = GatherElements(x, at)
        c = GatherND(x, rows)
        d = ScatterElements(x, at, new)
        e = ScatterND(x, rows, new)
        f = ScatterND<reduction = "add">(x, rows, new)
    }"""
    at, rows = np.array([[0, -1, 2], [3, 1, -4]]), np.array([[-1], [1]])
    far = {"at": at + 4 * 10**9, "rows": rows - 4 * 10**12}
    check(parse(text), ROWS, (4,), feeds={"at": at, "rows": rows}, instead=far)
