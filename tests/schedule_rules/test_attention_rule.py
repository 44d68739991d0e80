"""The attention and normalisation rules, on TOPI's functions in a user's own module."""

import numpy as np
import pytest
from tvm import te, topi

import snaplight as sl
from snaplight.schedule_rules.adreno import Attention, Normalization
from tests.graph.nets import assert_silent_under_oclgrind, rules
from tests.schedule_rules.language import attended, attention, softmax, with_plans
from tests.support import assert_close, prim_func, random, random_inputs, run, scheduled


@pytest.mark.parametrize(
    "case",
    [(2, 9, 13, 8, "float32", False), (3, 21, 70, 20, "float16", True), (3, 1, 130, 6, "float32", False)],
    ids=str,
)
def test_attention_under_several_plans(case):
    for func in with_plans(Attention(), attention(*case), 4):
        model = sl.compile(func)
        arrays = random_inputs(model)
        assert_close(run(model, *arrays)[0], attended(*arrays, causal=case[-1]))
        assert len(model.kernels) == 1


def test_one_causal_schedule_serves_any_lengths():
    queries, keys = te.var("queries", "int32"), te.var("keys", "int32")
    model = sl.compile(
        scheduled(attention(2, queries, keys, 8, causal=True)), bounds={"queries": 300, "keys": 400}
    )
    for n, m in ((1, 1), (5, 77), (290, 333)):
        arrays = random((2, n, 8)), random((2, m, 8), seed=1), random((2, m, 8), seed=2)
        assert_close(run(model, *arrays)[0], attended(*arrays, causal=True))


def test_float16_scores_may_pass_65504():
    model = sl.compile(attention(1, 4, 9, 64, "float16"))
    q, k, v = random_inputs(model)
    arrays = np.abs(q) * 90, np.abs(k) * 90, v
    assert_close(run(model, *arrays)[0], attended(*arrays))


def test_attention_without_local_memory():
    model = sl.compile(attention(2, 5, 9, 8), target=sl.target(max_shared_memory_per_block=0))
    arrays = random_inputs(model)
    assert_close(run(model, *arrays)[0], attended(*arrays))
    assert (rules(model), model.plan.kernels[0].local_bytes) == (["attention"], 0)


@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 37), 1), ((1, 3000), 1), ((30, 8), 0), ((3, 10, 4), 1)], ids=str
)
def test_softmax_under_several_plans(shape, axis):
    x, array = te.placeholder(shape), random(shape) * 20
    for func in with_plans(Normalization(), prim_func(x, topi.nn.softmax(x, axis)), 3):
        assert_close(run(model := sl.compile(func), array)[0], softmax(array, axis))
        assert len(model.kernels) == 1


def test_a_float16_rms_norm_squares_in_float32_for_any_number_of_rows():
    x, scale = te.placeholder((1, te.var("n", "int64"), 96), "float16"), te.placeholder((96,), "float16")
    model = sl.compile(prim_func(x, scale, topi.nn.rms_norm(x, scale, [2], 1e-5)), bounds={"n": 40})
    for rows in (1, 37):
        x, scale = random((1, rows, 96), "float16") * 9000, random((96,), "float16")
        wide = x.astype("float64")
        assert_close(run(model, x, scale)[0], wide / np.sqrt((wide**2).mean(-1, keepdims=True)) * scale)
    assert rules(model) == ["normalization"]


def test_a_layer_norm_of_values_far_from_zero():
    x, scale, shift = te.placeholder((3, 50)), te.placeholder((50,)), te.placeholder((50,))
    model = sl.compile(prim_func(x, scale, shift, topi.nn.layer_norm(x, scale, shift, [1], 1e-5)))
    x, scale, shift = random_inputs(model)
    wide = (x + 1000).astype("float64")
    expected = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True) * scale + shift
    assert_close(run(model, x + 1000, scale, shift)[0], expected, 1e-3)


def shared_rows():
    x = te.placeholder((3, 37))
    for func in with_plans(Normalization(), prim_func(x, topi.nn.softmax(x)), 2):
        assert_close(run(sl.compile(func), random((3, 37)), device="oclgrind")[0], softmax(random((3, 37))))
    for func in with_plans(Attention(), attention(2, 5, 45, 6, causal=True), 4):
        arrays = random_inputs(model := sl.compile(func))
        assert_close(run(model, *arrays, device="oclgrind")[0], attended(*arrays, causal=True))


def test_work_items_that_share_a_row_do_not_race(pytestconfig, monkeypatch):
    assert_silent_under_oclgrind(shared_rows, pytestconfig, monkeypatch)
