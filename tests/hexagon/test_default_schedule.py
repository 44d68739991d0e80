import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx, topi
from tvm.s_tir import dlight

import snaplight as sl
from snaplight.schedule_rules.hexagon.fallback import Fallback
from tests.hexagon.support import integers, run
from tests.schedule_rules.language import softmax
from tests.support import assert_close, conv2d, prim_func, random, relax_module, scheduled


def by_default(*tensors, target="hexagon-v68"):
    return scheduled(prim_func(*tensors), [Fallback()], target)


def maximum(shape, dtype, target="hexagon-v68"):
    a, b = (te.placeholder(shape, dtype, name) for name in "ab")
    return by_default(a, b, te.compute(shape, lambda *at: te.max(a[at], b[at])), target=target)


@pytest.mark.parametrize("version", [66, 68, 69, 73, 75])
def test_whole_vectors_are_aligned_and_spread_over_the_threads(version):
    shape, target = (512, 128), f"hexagon-v{version}"
    a, b = integers(shape, "uint8"), integers(shape, "uint8", 1)
    ran = run(maximum(shape, "uint8", target), a, b, target=target)
    assert_close(ran.output, np.maximum(a, b))
    assert 1024 <= ran.packets < 1500  # a packet holds one vector load
    assert "vmemu" not in ran.assembly and "__tvm_parallel_lambda" in ran.assembly
    assert not ran.kernels[0].stand_in


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32"])
@pytest.mark.parametrize("shape", [(37, 301), (3, 43, 11), (2, 5, 4, 4), (4099,), (5, 3)])
def test_odd_sizes_stay_vectorised(shape, dtype):
    a, b = integers(shape, dtype), integers(shape, dtype, 1)
    ran = run(maximum(shape, dtype), a, b)
    assert_close(ran.output, np.maximum(a, b))
    assert ran.packets < 350 + a.nbytes // 32


@pytest.mark.parametrize("columns", [20, 128, 301])
def test_sums_across_rows_are_vectorised(columns):
    a, k = te.placeholder((3, 200, columns), "int8", "a"), te.reduce_axis((0, 200))
    sums = te.compute((3, columns), lambda n, j: te.sum(a[n, k, j].astype("int32"), k))
    x = integers((3, 200, columns), "int8")
    ran = run(by_default(a, sums), x)
    assert_close(ran.output, x.sum(1))
    assert ran.packets < x.size * 0.75


def test_copies_and_fills_stay_in_vectors():
    a, x = te.placeholder((512, 128), "uint8"), integers((512, 128), "uint8")
    zeros = te.compute(a.shape, lambda i, j: tirx.const(0, "uint8"))
    ran = run(by_default(a, te.compute(a.shape, lambda i, j: a[i, j]), zeros), x)
    assert_close(np.stack(ran.outputs), [x, np.zeros_like(x)])
    assert ran.packets < 2000


def test_a_padded_conv_is_vectorised():
    shapes = (1, 8, 28, 28), (8, 8, 3, 3)
    data, weights = (te.placeholder(shape, "int32") for shape in shapes)
    x, w = (integers(shape, "int8").astype("int32") for shape in shapes)
    ran = run(by_default(data, weights, topi.nn.conv2d_nchw(data, weights, 1, 1, 1)), x, w)
    assert_close(ran.output, conv2d(x, w, padding=(1, 1, 1, 1)))
    assert ran.packets < ran.output.size * w[0].size / 4


def test_broadcasts_and_transposes():
    a, row, column = (te.placeholder(shape, "int16") for shape in [(70, 90), (90,), (70,)])
    total = te.compute((70, 90), lambda i, j: (a[i, j] + row[j]) * column[i] >> 2)
    turned = te.compute((90, 70), lambda j, i: total[i, j])
    x, r, c = (integers(shape, "int16") >> 9 for shape in [(70, 90), (90,), (70,)])
    expected = (x + r) * c[:, None] >> 2
    for actual, wanted in zip(
        run(by_default(a, row, column, total, turned), x, r, c).outputs, [expected, expected.T], strict=True
    ):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_scalar_maths_compiles(dtype):
    a, x = te.placeholder((50,), dtype), np.abs(random((50,), dtype))
    names = ["exp", "tanh", "sqrt", "floor", "log", "atan", "asinh", "log1p"]
    results = [te.compute((50,), lambda i: getattr(tirx, name)(a[i])) for name in names]  # noqa: B023
    ran = run(by_default(a, *results), x)
    for name, actual in zip(names, ran.outputs, strict=True):
        assert_close(actual, getattr(np, name)(x))


def test_other_targets_are_left_alone():
    a = te.placeholder((64,), "int8")
    mod = tvm.IRModule({"main": prim_func(a, te.compute((64,), lambda i: a[i]))})
    with sl.target("adreno-740"):
        tvm.ir.assert_structural_equal(dlight.ApplyDefaultSchedule(*sl.hexagon_rules())(mod), mod)


WEIGHTS = random((5, 3, 3, 3))
OPERATORS = {
    "conv": (
        lambda x: relax.op.nn.relu(relax.op.nn.conv2d(x, relax.const(WEIGHTS), padding=(1, 1))),
        lambda x: np.maximum(conv2d(x, WEIGHTS, padding=(1, 1, 1, 1)), 0),
    ),
    "softmax": (relax.op.nn.softmax, softmax),
    "mean": (lambda x: relax.op.mean(x, [0, 2]), lambda x: x.mean((0, 2))),
    "total": (relax.op.sum, np.sum),
    "argmax": (lambda x: relax.op.argmax(x, 1), lambda x: x.argmax(1)),
    "cumsum": (lambda x: relax.op.cumsum(x, 2), lambda x: x.cumsum(2)),
    "concat": (lambda x: relax.op.concat([x, x * x], 3), lambda x: np.concatenate([x, x * x], 3)),
    "compare": (lambda x: relax.op.greater(x, x * x), lambda x: x > x * x),
    "reshape": (lambda x: relax.op.reshape(x, (6, -1)), lambda x: x.reshape(6, -1)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_any_operator_runs(name):
    (build, reference), x = OPERATORS[name], random((2, 3, 9, 37))
    assert_close(run(relax_module(build, x=x.shape), x).output, reference(x))
