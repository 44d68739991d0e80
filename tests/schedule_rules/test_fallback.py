"""The last rule on functions of every kind."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi

import snaplight as sl
from snaplight.schedule_rules.adreno import Fallback
from snaplight.texture import TEXTURE_SCOPES
from tests.handwritten import (
    annotated_for_a_cpu,
    blocks_and_bare_loops,
    half_a_texel_a_block,
    histogram,
    in_place,
    init_as_a_block,
    lanes_backwards,
    lanes_outermost,
    local_temporary,
    loop_from_one,
    matched_rows,
    nested,
    no_blocks,
    one_flat_loop,
    opaque,
    overwrites_its_source,
    scaled,
    scan_called_spatial,
    shared_loop,
    triangular,
)
from tests.schedule_rules.language import softmax
from tests.support import assert_close, prim_func, random, random_inputs, run, scheduled, with_scopes

TEXTURE = "global.texture"


def check(func, reference, *arrays, shapes=None):
    """Compares with numpy, and checks that `tvm.compile` takes the function too. Returns the model."""
    func = scheduled(func, [Fallback()])
    tvm.compile(func.with_attr("global_symbol", "main"), sl.target(), tir_pipeline=sl.TIR_PIPELINE)
    model = sl.compile(func, shapes=shapes)
    arrays = arrays or random_inputs(model)
    expected = reference(*arrays)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for actual, wanted in zip(run(model, *arrays), expected, strict=True):
        assert_close(actual, wanted)
    return model


def standardised(x, axes):
    x = x.astype("float64")
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def ones(x, length):
    return topi.full((length,), x.dtype, 1.0)


OPERATORS = {
    "softmax": (lambda x: topi.nn.softmax(x, 1), lambda x: softmax(x, 1)),
    "softmax over lanes": (lambda x: topi.nn.softmax(x, 3), lambda x: softmax(x, 3)),
    "layer norm": (
        lambda x: topi.nn.layer_norm(x, ones(x, 4), ones(x, 4), [3]),
        lambda x: standardised(x, 3) + 1,
    ),
    "group norm": (
        lambda x: topi.nn.group_norm(x, ones(x, 6), ones(x, 6), 2, 1, [2, 3]),
        lambda x: standardised(x.reshape(3, 2, -1), 2).reshape(x.shape) + 1,
    ),
    "argmax": (lambda x: topi.argmax(x, 1), lambda x: x.argmax(1)),
    "argmin of all": (topi.argmin, lambda x: x.argmin()),
    "sum of all": (topi.sum, lambda x: x.astype("float64").sum()),
    "sum keeping dims": (lambda x: topi.sum(x, 0, keepdims=True), lambda x: x.sum(0, keepdims=True)),
    "transpose": (lambda x: topi.transpose(x, (3, 1, 2, 0)), lambda x: x.transpose(3, 1, 2, 0)),
    "flip of lanes": (lambda x: topi.flip(x, 3), lambda x: x[..., ::-1]),
    "reshape": (lambda x: topi.reshape(x, (4, 15, 6)), lambda x: x.reshape(4, 15, 6)),
    "concat": (lambda x: topi.concatenate([x, -x], 1), lambda x: np.concatenate([x, -x], 1)),
    "pad": (lambda x: topi.nn.pad(x, (1, 1, 2, 0)), lambda x: np.pad(x, [(1, 1), (1, 1), (2, 2), (0, 0)])),
    "cumsum": (lambda x: topi.cumsum(x, 2), lambda x: x.cumsum(2, "float64")),
    "where": (lambda x: topi.where(topi.greater(x, 0.0), x, x * x), lambda x: np.where(x > 0, x, x * x)),
}


@pytest.mark.parametrize("scope", ["global", TEXTURE])
@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name, scope):
    operator, reference = OPERATORS[name]
    x = te.placeholder((3, 6, 5, 4), name="x")
    y = operator(x)
    is_image = y.dtype == x.dtype and len(y.shape) > 2 and y.shape[-1].value == 4
    check(prim_func(x, y, scopes=[scope, scope if is_image else "global"]), reference)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64", "float16", "float64"])
def test_dtypes(dtype):
    x = te.placeholder((2, 3, 2, 5, 4), dtype, "x")
    outputs = topi.maximum(x + x, tirx.const(3, dtype)), topi.greater(x, tirx.const(1, dtype)), topi.sum(x, 3)
    array = np.abs(random((2, 3, 2, 5, 4)) * 5).astype(dtype)
    check(prim_func(x, *outputs), lambda x: (np.maximum(x + x, 3), x > 1, x.sum(3)), array)


def test_bools():
    x = te.placeholder((3, 5, 4), "bool", "x")
    func = prim_func(x, topi.logical_not(x), topi.any(x, 1), topi.cast(x, "float32"))
    check(func, lambda x: (~x, x.any(1), x.astype("float32")), random((3, 5, 4)) > 1)


def test_integers_past_32_bits():
    x = te.placeholder((3, 4), "int64", "x")
    y = te.compute(x.shape, lambda i, j: x[i, j] // 3 + i.astype("int64") * 2**33)
    array = np.arange(-6, 6).reshape(3, 4) * 2**40
    check(prim_func(x, y), lambda x: x // 3 + np.arange(3)[:, None] * 2**33, array)


def test_rank_zero():
    x = te.placeholder((), name="x")
    check(prim_func(x, te.compute((), lambda: x() + 1)), lambda x: x + 1)


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4)])
def test_empty_tensors(shape):
    x = te.placeholder(shape, name="x")
    check(prim_func(x, x + 1, topi.sum(x, 1)), lambda x: (x + 1, x.sum(1)))


@pytest.mark.parametrize("shape", [(1, 1, 4), (37, 5, 4)])
def test_symbolic_shapes(shape):
    x = te.placeholder((te.var("n", "int64"), te.var("m", "int64"), 4), name="x")
    func = prim_func(x, topi.nn.softmax(x, 1), scopes=[TEXTURE, TEXTURE])
    check(func, lambda x: softmax(x, 1), shapes={"x": shape})


@pytest.mark.parametrize("symbolic", [False, True])
def test_spare_work_items_store_nothing(symbolic):
    """210 outputs leave the second work-group part empty, and a leading 1 wraps their indices around."""
    size = [te.var(name, "int64") for name in "hw"] if symbolic else [13, 9]
    x = te.placeholder((1, 6, *size), name="x")
    y = topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max")

    def reference(x):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
        return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5))

    model = check(prim_func(x, y), reference, shapes={"x": (1, 6, 13, 9)})
    assert model.kernels[0].global_size[0] == 256


@pytest.mark.parametrize("shape", [(1, 112 * 112, 4), (2, 112 * 112, 3)])
def test_float16_sums_pass_65504(shape):
    x = te.placeholder(shape, "float16", "x")
    mean = topi.sum(x, 1) / tirx.const(shape[1], "float16")
    check(prim_func(x, mean), lambda x: x.astype("float64").mean(1), random(shape, "float16") + 10)


def test_a_float16_sum_that_is_an_output_keeps_its_small_terms():
    x = te.placeholder((3, 4096), "float16", "x")
    check(prim_func(x, topi.sum(x, 1)), lambda x: np.full(3, 4096), np.ones((3, 4096), "float16"))


@pytest.mark.parametrize("reads", ["the same element", "neighbours"])
def test_a_long_chain_of_diamonds_stays_small(reads):
    shift = int(reads == "neighbours")
    x = y = te.placeholder((8, 4), name="x")

    def blended(y):
        return te.compute(y.shape, lambda i, j: y[i, j] * 0.25 + y[(i + shift) % 8, j] * 0.75)

    for _ in range(40):
        y = blended(y)

    def reference(x):
        for _ in range(40):
            x = x * 0.25 + np.roll(x, -shift, 0) * 0.75
        return x

    model = check(prim_func(x, y), reference)
    assert sum(len(kernel.source) for kernel in model.plan.kernels) < 300_000


HANDWRITTEN = {
    nested: lambda x: 2 * x[:, ::-1],
    opaque: lambda x: x.cumsum(1),
    scan_called_spatial: lambda x: x.cumsum(1),
    in_place: lambda x: x + 1,
    overwrites_its_source: lambda x: x[::-1],
    shared_loop: lambda x: x - x.sum(1, keepdims=True),
    no_blocks: lambda x: x + 1,
    blocks_and_bare_loops: lambda x: 2 * x[:, ::-1],
    lanes_outermost: lambda x: x + 1,
    lanes_backwards: lambda x: x[..., ::-1],
    one_flat_loop: lambda x: x + 1,
    half_a_texel_a_block: lambda x: np.roll(x, 2, 2),
    init_as_a_block: lambda x: x.sum(1, keepdims=True) + 1,
    triangular: lambda x: x.cumsum(1),
    annotated_for_a_cpu: lambda x: x + 1,
    local_temporary: lambda x: x - x.sum(1, keepdims=True),
    matched_rows: lambda x: x + 1,
    loop_from_one: lambda x: np.concatenate([x[:1], x[1:] + 1]),
}


@pytest.mark.parametrize("func", HANDWRITTEN, ids=lambda func: func.attrs["global_symbol"])
def test_handwritten_functions(func):
    """As written, and with the textures that `compile` gives it."""
    model = sl.compile(func)
    x, *scanned = random_inputs(model)  # an output that is read first counts as an input too
    assert_close(run(model, x, *scanned)[0], HANDWRITTEN[func](x))
    check(func, lambda x, *_: HANDWRITTEN[func](x), x, *scanned)


@pytest.mark.parametrize("scope", TEXTURE_SCOPES)
def test_a_staged_texture_keeps_its_layout(scope):
    check(with_scopes(lanes_backwards, [scope, scope]), lambda x: x[..., ::-1])


def test_a_reduction_keeps_its_texel_in_registers():
    x = te.placeholder((3, 50, 5, 4), name="x")
    model = check(prim_func(x, topi.sum(x, 2), scopes=[TEXTURE] * 2), lambda x: x.sum(2))
    assert [kernel.global_size[0] for kernel in model.kernels] == [256]


def test_a_texture_is_updated_in_place_by_many_work_items():
    model = check(with_scopes(in_place, [TEXTURE]), lambda x: x + 1)
    assert min(kernel.local_size[0] for kernel in model.kernels) > 1


def test_a_scatter_loses_no_update():
    at, counts = np.arange(500, dtype="int32") % 4, random((2, 2, 4))
    expected = counts.copy()
    expected[1, 0] += 125
    check(with_scopes(histogram, ["global", TEXTURE]), lambda *_: expected, at, counts)


def test_scatter_elements():
    x, updates = te.placeholder((5, 2, 4), name="x"), te.placeholder((2, 2, 4), name="updates")
    at = te.placeholder((2, 2, 4), "int64", "at")

    def reference(x, at, updates):
        result = x.copy()
        np.put_along_axis(result, at, updates, 0)
        return result

    func = prim_func(x, at, updates, topi.scatter_elements(x, at, updates))
    check(func, reference, random((5, 2, 4)), np.arange(16).reshape(2, 2, 4) % 5, random((2, 2, 4)))


def test_a_gather_from_a_texture():
    x, at = te.placeholder((3, 6, 4), name="x"), te.placeholder((3, 6, 4), "int32", "at")
    rows = te.compute(x.shape, lambda i, j, k: x[i, at[i, j, k], k])
    lanes = te.compute(x.shape, lambda i, j, k: x[i, j, at[i, j, k]])
    check(
        prim_func(x, at, rows, lanes, scopes=[TEXTURE]),
        lambda x, at: (np.take_along_axis(x, at, 1), np.take_along_axis(x, at, 2)),
        random((3, 6, 4)),
        np.random.default_rng(0).integers(0, 4, (3, 6, 4), "int32"),
    )


def test_a_scalar_parameter():
    func = scheduled(scaled)
    tvm.compile(func, sl.target(), tir_pipeline=sl.TIR_PIPELINE)
    check(func.specialize({func.params[1]: tirx.const(2.5, "float32")}), lambda x: x * 2.5)


NAMES = ["two words", "größe", "输入", "kernel", "global", "half", "float4", "int", "1st", "a.b/c:0", "max"]
NAMES += ["image_sampler", "read_imagef", "get_global_id", "M_PI", "__local", "", "value", "NAN"]


def test_names_that_opencl_would_refuse():
    inputs = [te.placeholder((2, 3, 4), name=name) for name in NAMES]
    total = te.compute((2, 3, 4), lambda *at: sum(tirx.max(one[at], 0.0) for one in inputs), "private")
    func = prim_func(*inputs, topi.nn.softmax(total, 1), scopes=[TEXTURE, "global"] * 9)
    model = check(func, lambda *arrays: softmax(sum(np.maximum(one, 0) for one in arrays), 1))
    assert [port.name for port in model.plan.inputs] == NAMES
