"""qemu has no float HVX: numbers come from scalar builds, and the vector builds are only read."""

import functools

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx, topi
from tvm.s_tir import dlight as dl

import snaplight as sl
from snaplight.hexagon import instructions
from snaplight.hexagon.halves import half_of
from snaplight.schedule_rules.base import decide
from snaplight.schedule_rules.hexagon.float_product import FloatProduct
from snaplight.targets import Hexagon
from tests.hexagon import floats
from tests.hexagon.floats import check, conv_nhwc, function, halves


def on_host(func, arrays, like):
    out = tvm.runtime.tensor(np.full(like.shape, np.nan, str(func.params[-1].dtype)))
    tvm.compile(func.with_attr("global_symbol", "main"), "llvm")(*map(tvm.runtime.tensor, arrays), out)
    return out.numpy()


def check_on_host(func, arrays, expected):
    decision = decide(func, sl.hexagon_rules(), sl.target("hexagon-v68"))
    assert decision.rule == "float_product", decision.declined
    floats.assert_rounded_once(on_host(decision.func, arrays, expected), expected)


@pytest.mark.parametrize(
    ("shape", "chip"),
    [((16, 64, 64), "v68"), ((13, 37, 75), "v69"), ((1, 96, 128), "v73"), ((16, 50, 10), "v75")],
)
def test_matmuls_are_right_and_sum_in_qfloat_registers(shape, chip):
    ran = check(*floats.matmul(*shape), target=f"hexagon-{chip}")
    assert "scalar" in ran.kernels[0].stand_in
    floats.assert_tight_qfloat_loops(ran.assembly)


def test_the_qfloat_lowering_pairs_its_operands_rightly(monkeypatch):
    """Runs that lowering on v66, with plain arithmetic in place of each HVX instruction."""
    used, real = set(), instructions.call

    def plain(name, *operands, dtype=None):
        if name == "vassign":
            return real(name, *operands)
        used.add(name)
        if name in ("lo", "hi"):
            return operands[0][name == "hi"]
        if name == "vmpy.qf32.hf":
            a, b = (tirx.reinterpret("uint32x32", one) for one in operands)
            return [half_of(a, n).astype("float32x32") * half_of(b, n).astype("float32x32") for n in (0, 1)]
        return functools.reduce(tirx.Add, (tirx.reinterpret("float32x32", one) for one in operands))

    monkeypatch.setattr(instructions, "call", plain)
    monkeypatch.setattr(Hexagon, "has_float_vectors", True)
    check(*floats.matmul(3, 7, 32), target="hexagon-v66")
    assert used == {"vmpy.qf32.hf", "lo", "hi", "vadd.qf32", "vconv.sf.qf32"}


def test_a_float32_model_reaches_the_rule_with_dtype_float16():
    x, w = (one.astype("float32") for one in halves((1, 5, 5, 4), (3, 3, 4, 32)))
    builder, data = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, "float32"))
    with builder.function("main", [data]):
        with builder.dataflow():
            conv = relax.op.nn.conv2d(data, relax.const(w), 2, 1, data_layout="NHWC", kernel_layout="HWIO")
            out = builder.emit_output(relax.op.nn.relu(conv))
        builder.emit_func_output(out)
    model = sl.compile(builder.get(), "hexagon-v68", dtype="float16")
    (result,) = model.run({"x": x})
    assert result.dtype == np.float32 and model.kernels[-1].rule == "float_product"
    floats.assert_rounded_once(result, np.maximum(conv_nhwc(x, w, 2, (1, 1, 1, 1)), 0))


def test_v66_runs_its_own_code():
    ran = check(*floats.matmul(5, 8, 32), target="hexagon-v66")
    assert not ran.kernels[0].stand_in and "qf32" not in ran.assembly


@pytest.mark.parametrize(
    ("data", "weights", "stride", "padding"),
    [((1, 8, 8, 32), (3, 3, 32, 64), 1, (1, 1, 1, 1)), ((2, 9, 13, 17), (3, 2, 17, 40), 2, (0, 2, 1, 0))],
)
def test_convs_fuse_bias_and_activation(data, weights, stride, padding):
    arrays = x, w, bias = halves(data, weights, weights[-1:])
    func = function(
        lambda x, w, b: topi.nn.relu(topi.nn.conv2d_nhwc(x, w, stride, padding, 1, "float16") + b), *arrays
    )
    ran = check(func, arrays, np.maximum(conv_nhwc(x, w, stride, padding) + bias, 0))
    floats.assert_tight_qfloat_loops(ran.assembly)


def test_an_nchw_conv_is_vectorised_along_its_filters():
    x, w = halves((1, 7, 7, 16), (3, 3, 16, 32))
    arrays = x.transpose(0, 3, 1, 2).copy(), w.transpose(3, 2, 0, 1).copy()
    func = function(lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1), *arrays)
    ran = check(func, arrays, conv_nhwc(x, w, 1, (1, 1, 1, 1)).transpose(0, 3, 1, 2))
    floats.assert_tight_qfloat_loops(ran.assembly)


@pytest.mark.parametrize("seed", range(8))
def test_random_convs(seed):
    rng = np.random.default_rng(seed)
    n, stride, dilation, y, x = rng.integers(1, 4, 5).tolist()
    (h, w), (i, o), padding = (rng.integers(*one).tolist() for one in [(7, 12, 2), (2, 70, 2), (0, 3, 4)])
    arrays = halves((n, h, w, i), (y, x, i, o))
    func = function(
        lambda x, w: topi.nn.conv2d_nhwc(x, w, stride, tuple(padding), dilation, "float32"), *arrays
    )
    check_on_host(func, arrays, conv_nhwc(*arrays, stride, padding, dilation))


@pytest.mark.parametrize(
    ("compute", "shapes", "formula"),
    [
        (topi.nn.dense, [(7, 33), (50, 33)], "mk,nk->mn"),
        (topi.nn.batch_matmul, [(3, 5, 16), (3, 40, 16)], "bmk,bnk->bmn"),
        (lambda a, b: topi.nn.matmul(topi.transpose(a), b), [(9, 6), (9, 33)], "km,kn->mn"),
        (topi.nn.matmul, [(40, 12), (12, 1)], "mk,kn->mn"),
        (topi.nn.matmul, [(4, 1), (1, 35)], "mk,kn->mn"),
        (lambda a, b: topi.nn.conv2d_nhwc(a, b, 1, 0, 1), [(1, 3, 3, 8), (3, 3, 8, 5)], "nyxi,yxio->no"),
    ],
)
def test_other_forms_of_product(compute, shapes, formula):
    arrays = halves(*shapes)
    func = function(compute, *arrays)
    expected = np.einsum(formula, *(one.astype("float32") for one in arrays))
    check_on_host(func, arrays, expected.reshape([int(n) for n in func.params[-1].shape]))


def test_sums_pass_the_range_of_float16():
    a, b = np.full((2, 64), 300, "float16"), np.full((64, 32), 300, "float16")
    b[32:] *= -1
    check_on_host(function(topi.nn.matmul, a, b), (a, b), np.zeros((2, 32)))


def test_every_plan_is_right():
    func, arrays, expected = floats.matmul(3, 5, 40)
    for sch in FloatProduct().apply(func, sl.target("hexagon-v68"), tunable=True):
        floats.assert_rounded_once(on_host(sch.mod["main"], arrays, expected), expected)


def test_apply_default_schedule_makes_the_tiles_parallel():
    with sl.target("hexagon-v68"):
        mod = dl.ApplyDefaultSchedule(*sl.hexagon_rules())(
            tvm.IRModule({"main": floats.matmul(32, 8, 64)[0]})
        )
    sch = tvm.s_tir.Schedule(mod)
    assert sch.get(sch.get_loops("sum_update")[0]).kind == tvm.tirx.ForKind.PARALLEL


@pytest.mark.parametrize(
    ("compute", "shapes", "dtype", "reason"),
    [
        (topi.nn.matmul, [(4, 8), (8, 32)], "float32", "not both float16"),
        (lambda a, b: topi.sum(a + b, 1), [(4, 8), (4, 8)], "float16", "not a sum of products"),
        (
            lambda a, b: topi.nn.depthwise_conv2d_nhwc(a, b, 1, 1, 1),
            [(1, 8, 8, 32), (3, 3, 32, 1)],
            "float16",
            "depthwise",
        ),
    ],
)
def test_it_says_why_it_declines(compute, shapes, dtype, reason):
    inputs = [te.placeholder(shape, dtype) for shape in shapes]
    func = te.create_prim_func([*inputs, compute(*inputs)])
    assert reason in decide(func, sl.hexagon_rules(), sl.target("hexagon-v68")).declined["float_product"]
