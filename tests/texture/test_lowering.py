"""Lowering: right numbers for awkward accesses, and clear refusals."""

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import ir, te, tirx, topi
from tvm.script import tirx as T

import snaplight as sl
from snaplight.analysis.expressions import rewrite
from snaplight.texture import TEXTURE_SCOPES, pipeline
from snaplight.texture.scopes import GLOBAL, TEXTURE
from tests.support import assert_close, prim_func, random, run, scheduled, with_scopes

STEPS = st.tuples(st.integers(1, 3), st.integers(0, 5), st.sampled_from(["//", "%"]), st.integers(2, 6))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([GLOBAL, TEXTURE]),
    st.lists(st.tuples(st.integers(0, 2), st.lists(STEPS, max_size=3)), min_size=3, max_size=3),
)
def test_any_index_arithmetic(scope, recipes):
    shape = (6, 8, 4)

    def indices(*at):
        for extent, (axis, steps) in zip(shape, recipes, strict=True):
            value = at[axis]
            for scale, offset, operator, divisor in steps:
                value = value * scale + offset
                value = value // divisor if operator == "//" else value % divisor
            yield value % extent

    x = te.placeholder(shape, name="x")
    y = te.compute(shape, lambda *at: x[tuple(indices(*at))])
    model, array = sl.compile(scheduled(prim_func(x, y, scopes=[scope, scope]))), random(shape)
    assert_close(run(model, array)[0], array[tuple(indices(*np.indices(shape)))])


@pytest.mark.parametrize("scope", TEXTURE_SCOPES)
@pytest.mark.parametrize("fill", [0.0, -1.0])
def test_padding_on_every_axis(scope, fill):
    """The border gives only zeros, and only along the outermost axis of each side."""
    x, array = te.placeholder((2, 3, 2, 3, 4), name="x"), random((2, 3, 2, 3, 4))
    y = topi.nn.pad(x, (1, 2, 1, 1, 1), (1, 1, 2, 1, 0), fill)
    expected = np.pad(array, [(1, 1), (2, 1), (1, 2), (1, 1), (1, 0)], constant_values=fill)
    assert_close(run(sl.compile(scheduled(prim_func(x, y, scopes=[scope]))), array)[0], expected)


def test_a_mask_inside_the_image_is_kept():
    x, array = te.placeholder((5, 6, 4), name="x"), random((5, 6, 4))
    y = te.compute(
        x.shape, lambda i, j, k: tirx.if_then_else(tirx.all(i >= 2, j < 4), x[i - 1, j + 1, k], 0.0)
    )
    expected = np.zeros_like(array)
    expected[2:, :4] = array[1:4, 1:5]
    assert_close(run(sl.compile(prim_func(x, y)), array)[0], expected)


def test_a_lane_chosen_at_run_time_costs_one_read():
    x, array = te.placeholder((5, 6, 4), name="x"), random((5, 6, 4))
    model = sl.compile(prim_func(x, topi.transpose(x)))
    assert model.plan.kernels[0].source.count("READ_IMAGEF(x") == 1
    assert_close(run(model, array, device="oclgrind")[0], array.T)


@T.prim_func(s_tir=True)
def chase(x: T.Buffer((1, 8, 4), "float32"), y: T.Buffer((3,), "float32")):
    for _ in T.thread_binding(1, "threadIdx.x"):
        at = T.alloc_buffer((1,), "int32", scope="local")
        at[0] = 0
        for step in T.unroll(3):
            y[step] = x[0, at[0], 0]
            at[0] = T.Cast("int32", y[step])


def test_a_read_follows_a_coordinate_that_changes():
    x = np.zeros((1, 8, 4), "float32")
    x[0, :, 0] = [5, 0, 7, 0, 0, 2, 0, 0]
    assert_close(run(sl.compile(with_scopes(chase, [TEXTURE])), x)[0], [5, 2, 7])


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [
        ((2, 3, 4), "int8", "not int8"),
        ((2, 3, 5), "float32", "4 lanes"),
        ((3, 4), "float32", "at least 3 axes"),
        ((2, 16385, 4), "float32", "side over 16384"),
        ((2, 3, te.var("n")), "float32", "symbolic"),
    ],
    ids=str,
)
def test_a_scope_that_cannot_hold_its_tensor_is_refused(shape, dtype, cause):
    x = te.placeholder(shape, dtype, "x")
    func = scheduled(prim_func(x, x + x, scopes=[TEXTURE]))
    with pytest.raises(sl.LoweringError, match=f"'x' cannot be a texture: .*{cause}"):
        tvm.compile(func, sl.target(), tir_pipeline=sl.TIR_PIPELINE)


def test_a_function_without_a_schedule_is_refused():
    x = te.placeholder((2, 3, 4), name="x")
    with pytest.raises(sl.LoweringError, match="'T_add' is written on the host"):
        tvm.compile(prim_func(x, x + x), sl.target(), tir_pipeline=sl.TIR_PIPELINE)


def test_a_scalar_texture_store_is_refused(monkeypatch):
    lower = pipeline.lower_textures

    def store_one_lane(call):
        if call.op.name != "tirx.texture2d_store":
            return call
        return ir.Call(call.op, [*call.args[:-1], tirx.const(1, "float32")], ret_ty=call.ty)

    monkeypatch.setattr(
        pipeline, "lower_textures", lambda body: rewrite(lower(body), ir.Call, store_one_lane)
    )
    x = te.placeholder((2, 3, 4), name="x")
    func = scheduled(prim_func(x, x + x, scopes=[TEXTURE, TEXTURE]))
    for build in (sl.compile, lambda func: tvm.compile(func, sl.target(), tir_pipeline=sl.TIR_PIPELINE)):
        with pytest.raises(sl.LoweringError, match="stores a float32 to a texture instead of a whole texel"):
            build(func)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_functions_that_tvm_has_no_opencl_rule_for(dtype):
    names = ("tan", "acos", "asin", "atan", "asinh", "atanh", "log1p")
    x, array = te.placeholder((2, 3, 4), dtype), np.linspace(-0.9, 0.9, 24, dtype=dtype).reshape(2, 3, 4)
    y = te.compute(
        x.shape, lambda *at: sum((getattr(tirx, name)(x[at]) for name in names), tirx.acosh(x[at] + 2))
    )
    wide = array.astype("float64")
    expected = sum(getattr(np, name)(wide) for name in names) + np.acosh(wide + 2)
    assert_close(run(sl.compile(prim_func(x, y)), array)[0], expected)


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8"])
@pytest.mark.parametrize("shape", [(13,), (3, 4)], ids=str)
def test_floor_division_of_narrow_integers(dtype, shape):
    x, y = te.placeholder(shape, dtype), te.placeholder(shape, dtype)
    z = te.compute(shape, lambda *at: tirx.Select(x[at] < y[at], x[at] // y[at], x[at] % y[at]))
    a, b = (np.resize(values, shape).astype(dtype) for values in ([-7, 9, 100, -128, 0], [3, -4, 7]))
    assert_close(run(sl.compile(prim_func(x, y, z)), a, b)[0], np.where(a < b, a // b, a % b))
