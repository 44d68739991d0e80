"""Plain TE and TOPI functions, whose operands the rules pack themselves."""

import itertools

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi

import snaplight as sl
from snaplight.graph import quantized
from snaplight.graph.quantized import Quantization, Window
from snaplight.schedule_rules.base import decide
from snaplight.schedule_rules.hexagon.integer_product import Product
from tests.hexagon import integers as reference
from tests.hexagon.support import integers, run

SIGNS = list(itertools.product(["uint8", "int8"], repeat=2))


def computed(rule, define, *arrays, target="hexagon-v68"):
    tensors = [te.placeholder(one.shape, str(one.dtype), f"in{n}") for n, one in enumerate(arrays)]
    ran = run(te.create_prim_func([*tensors, define(*tensors)]), *arrays, target=target)
    assert [kernel.rule for kernel in ran.kernels] == [rule] and not ran.kernels[0].stand_in
    assert "=" not in str(ran.kernels[0].plan)  # as a dataclass would print
    return ran


def zero_of(rng, dtype):
    return int(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max))


def random_window(rng):
    size, dilations = rng.integers(1, 4, 2).tolist(), rng.integers(1, 3, 2).tolist()
    size[0] = max(size[0], 2)
    return Window(size, rng.integers(1, 4, 2).tolist(), rng.integers(0, 2, 4).tolist(), dilations)


def to_first(tensor):
    return topi.transpose(tensor, (0, 3, 1, 2))


@pytest.mark.parametrize("seed", range(8))
def test_matmuls_of_random_shapes(seed):
    rng, (a_dtype, b_dtype), transposed = np.random.default_rng(seed), SIGNS[seed % 4], seed % 3 == 0
    m, k, n = 1 if seed == 5 else int(rng.integers(2, 40)), *rng.integers(2, 150, 2).tolist()
    a, b = integers((2, m, k) if seed == 6 else (m, k), a_dtype), integers((k, n), b_dtype, 1)
    zero, zeros, bias = (
        zero_of(rng, a_dtype),
        integers((n,), b_dtype, 2),
        integers((n,), "int16").astype("int32"),
    )
    sums = reference.matmul(a, b, zero, zeros)
    ratios, output = reference.ratios_for(rng, sums, n), Quantization(1, 9, a_dtype, (3, 120))

    def define(a, b, zeros, bias, table):
        sums = quantized.matmul(a, b, zero, zeros, transposed)
        return quantized.rescale(sums, table, output, bias, -1) if seed % 2 else sums

    ran = computed(
        "vrmpy", define, a, b.T.copy() if transposed else b, zeros, bias, quantized.fixed_point(ratios)
    )
    np.testing.assert_array_equal(
        ran.output, reference.rescale(sums, ratios, output, bias, -1) if seed % 2 else sums
    )


@pytest.mark.parametrize("seed", range(12))
def test_convs_of_random_shapes(seed):
    rng, (x_dtype, w_dtype) = np.random.default_rng(seed), SIGNS[seed % 4]
    is_depthwise, is_last = seed % 3 == 0, seed % 2
    groups = int(rng.integers(5, 150)) if is_depthwise else 2 if seed == 4 else 1
    channels, features = (1, 1) if is_depthwise else rng.integers(2, 40, 2).tolist()
    window, features = random_window(rng), features * groups
    x = integers((1 + seed // 10, channels * groups, *rng.integers(6, 20, 2).tolist()), x_dtype)
    w, zeros = integers((features, channels, *window.size), w_dtype, 1), integers((features,), w_dtype, 2)
    zero, bias = zero_of(rng, x_dtype), integers((features,), "int16").astype("int32")
    sums = reference.conv(x, w, zero, zeros, window, groups)
    ratios, output = reference.ratios_for(rng, sums, features), Quantization(1, 20, w_dtype)

    def define(x, w, zeros, bias, table):
        sums = quantized.conv(to_first(x) if is_last else x, w, zero, zeros, window, groups)
        return quantized.rescale(sums, table, output, bias) if seed % 5 else sums

    given = x.transpose(0, 2, 3, 1).copy() if is_last else x
    ran = computed(
        "window" if is_depthwise else "vrmpy", define, given, w, zeros, bias, quantized.fixed_point(ratios)
    )
    np.testing.assert_array_equal(
        ran.output, reference.rescale(sums, ratios, output, bias) if seed % 5 else sums
    )


@pytest.mark.parametrize("target", ["hexagon-v66", "hexagon-v75"])
def test_a_conv_of_three_channels_starts_from_zero_on_dirty_memory(target):
    x, w = integers((1, 14, 6, 3), "uint8"), integers((3, 3, 3, 64), "int8")
    ran = computed("vrmpy", lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 1, 1, "int32"), x, w, target=target)
    sums = reference.conv(
        x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), 0, 0, Window([3, 3], [1, 1], [1] * 4, [1, 1])
    )
    np.testing.assert_array_equal(ran.output, sums.transpose(0, 2, 3, 1))


def test_an_image_of_one_pixel_is_stored_after_its_padding():
    x, w = integers((1, 8, 1, 1), "uint8"), integers((2, 8, 3, 3), "int8")
    window = Window([3, 3], [1, 1], [1] * 4, [1, 1])
    ran = computed("vrmpy", lambda x, w: quantized.conv(x, w, 0, 0, window), x, w)
    np.testing.assert_array_equal(ran.output, reference.conv(x, w, 0, 0, window))


def test_a_choice_between_words():
    x = integers((5, 77), "int32") >> 20

    def define(x):
        return te.compute(x.shape, lambda *at: tirx.Select(x[at] <= 5, x[at] * 3, x[at]).astype("uint8"))

    expected = np.where(x <= 5, x * 3, x).astype("uint8")
    np.testing.assert_array_equal(computed("elementwise", define, x).output, expected)


@pytest.mark.parametrize(("size", "rule"), [(2, "default"), (3, "elementwise")])
def test_padding_does_not_overwrite_a_word_that_is_copied_in_parts(size, rule):
    x, fill = integers((size, 2, 64), "uint8"), tirx.const(7, "uint8")

    def define(x):
        return te.compute((70, 4), lambda n, j: tirx.if_then_else(n < 64, x[j % size, j // size, n], fill))

    expected = np.pad(x.T.reshape(64, -1)[:, :4], [(0, 6), (0, 0)], constant_values=7)
    np.testing.assert_array_equal(computed(rule, define, x).output, expected)


def test_both_factors_can_go_in_vectors():
    x, w = integers((1, 9, 7, 8), "int8"), integers((35, 9, 3, 3), "int8")
    window, rule = Window([3, 3], [1, 2], [1, 0, 1, 1], [1, 1]), Product()
    tensors = [te.placeholder(one.shape, "int8", name) for name, one in (("x", x), ("w", w))]
    matched = rule.match(te.create_prim_func([*tensors, quantized.conv(*tensors, -7, 5, window)]))
    for plan in {one.in_vectors: one for one in rule.plan(matched, sl.target("hexagon-v68"))[::-1]}.values():
        func = rule.schedule(matched, plan).mod["main"].with_attr("tirx.is_scheduled", True)
        np.testing.assert_array_equal(run(func, x, w).output, reference.conv(x, w, -7, 5, window))


def test_an_epilogue_that_does_not_fit_the_tiles_follows_them():
    a, b, other = integers((9, 20), "uint8"), integers((45, 20), "int8"), integers((9, 45), "int16")

    def define(a, b, other):
        sums = topi.nn.dense(a, b, out_dtype="int32")
        return te.compute(sums.shape, lambda *at: (sums[at] + other[at]).astype("float32") * 0.5)

    expected = (reference.matmul(a, b.T) + other).astype("float32") * 0.5
    np.testing.assert_array_equal(computed("vrmpy", define, a, b, other).output, expected)


@pytest.mark.parametrize("seed", range(4))
def test_pools(seed):
    rng, dtype = np.random.default_rng(seed), ("uint8", "int8")[seed % 2]
    x, window = integers((1, int(rng.integers(3, 40)), 13, 17), dtype), random_window(rng)
    given, output = Quantization(0.5, zero_of(rng, dtype), dtype), Quantization(0.3, 7, dtype)
    if seed < 2:
        ran = computed("window", lambda x: quantized.max_pool(x, window), x)
        np.testing.assert_array_equal(ran.output, reference.max_pool(x, window))
        return
    ran = computed("window", lambda x: quantized.average_pool(x, window, given, output, seed == 2), x)
    sums = sum(inputs - given.zero for _, inputs in reference.taps_of(x, window, given.zero))
    counts = sum(inputs for _, inputs in reference.taps_of(np.ones_like(x), window, seed == 2))
    assert reference.steps_from(ran.output, sums / counts * given.scale / output.scale, output) <= 1


@pytest.mark.parametrize("rule", ["window", "reduction"])
@pytest.mark.parametrize(("fold", "dtype", "start"), [("max", "int8", 50), ("min", "uint8", 130)])
def test_a_maximum_or_minimum_includes_its_initial_value(rule, fold, dtype, start):
    x, rows = integers((22, 64) if rule == "window" else (3, 64), dtype), 20 if rule == "window" else 1
    reducer = te.comm_reducer(lambda a, b: getattr(tirx, fold)(a, b), lambda kind: tirx.const(start, kind))

    def define(x):
        tap = te.reduce_axis((0, 3))
        return te.compute((rows, 64), lambda row, channel: reducer(x[row + tap, channel], tap))

    expected = getattr(np, fold)([x[tap : tap + rows] for tap in range(3)], axis=0, initial=start)
    np.testing.assert_array_equal(computed(rule, define, x).output, expected)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "fold"),
    [
        ("uint8", (19, 333), 1, "sum"),
        ("int8", (5, 49, 4), 1, "sum"),
        ("int8", (23, 150), 0, "sum"),
        ("int8", (11, 200), 1, "max"),
        ("int32", (9, 77), 1, "min"),
    ],
)
def test_reductions(dtype, shape, axis, fold):
    x = integers(shape, dtype)
    ran = computed(
        "reduction", lambda x: getattr(topi, fold)(x.astype("int32") if fold == "sum" else x, axis), x
    )
    np.testing.assert_array_equal(ran.output, getattr(np, fold)(x, axis))
    assert ran.packets < 300 + x.size // 8


@pytest.mark.parametrize(("signs", "scale"), list(zip(SIGNS, [0.11, 0.3, 0.05, 0.002], strict=True)))
def test_a_quantised_add_is_exact_to_its_definition_and_within_a_step_of_floats(signs, scale):
    a, b = (integers((7, 191), dtype, n) for n, dtype in enumerate(signs))
    first, second = Quantization(0.1, 5, signs[0]), Quantization(0.07, 90, signs[1])
    output = Quantization(scale, 11, signs[1], (11, 126))
    tensors = [te.placeholder(a.shape, dtype, f"in{n}") for n, dtype in enumerate(signs)]
    func = te.create_prim_func([*tensors, quantized.add(*tensors, first, second, output)])
    on_host = tvm.runtime.empty(a.shape, output.dtype)
    tvm.compile(func, "llvm")(tvm.runtime.tensor(a), tvm.runtime.tensor(b), on_host)
    ran = run(func, a, b)
    np.testing.assert_array_equal(ran.output, on_host.numpy())
    real = (a - 5.0) * first.scale + (b - 90.0) * second.scale
    assert reference.steps_from(ran.output, real / scale, output) <= 1 and ran.packets < 500


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_table_lookup(dtype):
    x, table = integers((3, 401), dtype), integers((256,), dtype, 1)
    ran = computed("elementwise", quantized.lookup, x, table)
    np.testing.assert_array_equal(ran.output, table[x.astype("int32") - np.iinfo(dtype).min])


def test_rescaling_covers_tiny_and_large_ratios():
    ratios = np.array([0, 1e-12, 1e-7, 3e-3, 0.4999999, 0.5, 1, 37.5, 1e6, -3e-3, -0.49999999, -1e6])
    sums = (integers((len(ratios), 300), "int32") >> np.arange(300) % 32).astype("int32")
    output = Quantization(1, -3, "int8")
    ran = computed(
        "elementwise",
        lambda x, table: quantized.rescale(x, table, output, axis=0),
        sums,
        quantized.fixed_point(ratios),
    )
    assert reference.steps_from(ran.output, sums * ratios[:, None], output) <= 1


@pytest.mark.parametrize(
    ("rule", "finish"),
    [("default", topi.transpose), ("vrmpy", lambda sums: topi.fixed_point_multiply(sums, 1518500250, -3))],
)
def test_the_documented_limits_of_an_epilogue(rule, finish):
    a, b = te.placeholder((8, 32), "uint8", "a"), te.placeholder((32, 32), "int8", "b")
    func = te.create_prim_func([a, b, finish(topi.nn.dense(a, b, out_dtype="int32"))])
    assert decide(func, sl.hexagon_rules(), sl.target("hexagon-v68")).rule == rule


def test_plain_functions_stay_near_the_issue_limit():
    a, b = integers((128, 256), "uint8"), integers((256, 256), "int8")
    assert computed("vrmpy", quantized.matmul, a, b).packets < 1.25 * 128 * 256
    x, w = integers((1, 28, 28, 64), "uint8"), integers((3, 3, 64, 64), "int8")
    ran = computed("vrmpy", lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 1, 1, "int32"), x, w)
    assert ran.packets < 1.3 * 28 * 28 * 64 * 64 * 9 / 256
    x, w = integers((1, 28, 28, 128), "uint8"), integers((3, 3, 128, 1), "int8")
    ran = computed(
        "window", lambda x, w: topi.nn.depthwise_conv2d_nhwc(x, w, 1, 1, 1, out_dtype="int32"), x, w
    )
    sums = reference.conv(
        x.transpose(0, 3, 1, 2), w.transpose(2, 3, 0, 1), 0, 0, Window([3, 3], [1, 1], [1] * 4, [1, 1]), 128
    )
    np.testing.assert_array_equal(ran.output, sums.transpose(0, 2, 3, 1))
    assert ran.packets < 45_000
    assert computed("elementwise", topi.add, *(integers((65536,), "uint8", n) for n in (0, 1))).packets < 1221
