"""The matmul rule on functions whose tensors are plain buffers."""

import numpy as np
import pytest
import tvm
from tvm import te, topi

import snaplight as sl
from benchmarks.scoring import score_plan
from snaplight.schedule_rules.adreno import Matmul
from tests.graph.nets import assert_silent_under_oclgrind, rules
from tests.schedule_rules.language import q4f16_matmul, q4f16_operands, with_plans
from tests.support import assert_close, prim_func, random, random_inputs, run, scheduled


def batched(rows, depth, columns, transposed=(False, False), dtype="float32"):
    a = te.placeholder((2, depth, rows) if transposed[0] else (2, rows, depth), dtype)
    b = te.placeholder((2, columns, depth) if transposed[1] else (2, depth, columns), dtype)
    return prim_func(a, b, topi.nn.batch_matmul(a, b, transpose_a=transposed[0], transpose_b=transposed[1]))


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("sizes", [(13, 24, 16), (5, 7, 9), (9, 12, 1)], ids=str)
def test_any_size_transposed_either_way(sizes, transposed):
    model = sl.compile(batched(*sizes, transposed))
    a, b = arrays = random_inputs(model)
    a, b = (one.swapaxes(1, 2) if swap else one for one, swap in zip((a, b), transposed, strict=True))
    assert_close(run(model, *arrays)[0], a @ b)
    assert rules(model) == ["matmul"]


def test_float16_activations_multiply_in_float32():
    a, b = np.full((2, 5, 8), 300, "float16"), np.tile(np.float16([[300], [-300]]), (2, 4, 6))
    assert not run(sl.compile(batched(5, 8, 6, dtype="float16")), a, b)[0].any()


@pytest.mark.parametrize("outputs", [2, 7, 8, 9])
def test_a_gemv_of_few_outputs_with_a_broadcast_epilogue(outputs):
    w, x, shift = te.placeholder((outputs, 512)), te.placeholder((512,)), te.placeholder((1,))
    k = te.reduce_axis((0, 512))
    model = sl.compile(
        prim_func(w, x, shift, te.compute((outputs,), lambda n: te.sum(w[n, k] * x[k], k)) + shift)
    )
    w, x, shift = arrays = random_inputs(model)
    assert_close(run(model, *arrays)[0], w @ x + shift)


def test_a_gemv_whose_result_is_broadcast_to_more_rows():
    w, x, rows = te.placeholder((8, 16)), te.placeholder((16,)), te.placeholder((3, 8))
    k = te.reduce_axis((0, 16))
    model = sl.compile(prim_func(w, x, rows, rows + te.compute((8,), lambda n: te.sum(w[n, k] * x[k], k))))
    w, x, rows = arrays = random_inputs(model)
    assert_close(run(model, *arrays)[0], w @ x + rows)


def test_a_2x2_matrix_times_a_vector_then_summed():
    w, x = te.placeholder((2, 2)), te.placeholder((2, 1))
    model = sl.compile(prim_func(w, x, topi.sum(topi.matmul(w, x))))
    w, x = arrays = random_inputs(model)
    assert_close(run(model, *arrays)[0], (w @ x).sum())


def check_q4f16(model, tokens, inputs, outputs, rows_are_outputs, device=None):
    *packed, weights = q4f16_operands(inputs, outputs, rows_are_outputs)
    x, residual = random((1, tokens, inputs), "float16"), random((1, tokens, outputs), "float16")
    assert_close(run(model, *packed, x, residual, device=device)[0], x @ weights + residual)


@pytest.mark.parametrize("rows_are_outputs", [True, False], ids=["q4f16_1", "q4f16_0"])
@pytest.mark.parametrize("tokens", [1, 11])
def test_fused_dequantisation_under_several_plans(tokens, rows_are_outputs):
    func = q4f16_matmul(tokens, 192, 22, rows_are_outputs, residual=True)
    for one in with_plans(Matmul(), func, 3):
        check_q4f16(model := sl.compile(one), tokens, 192, 22, rows_are_outputs)
        assert len(model.plan.memories) == len(func.params)  # no expanded weights


def test_one_schedule_serves_any_number_of_tokens():
    func = scheduled(q4f16_matmul(te.var("tokens", "int64"), 256, 24, residual=True))
    model = sl.compile(func, bounds={"tokens": 300})
    for tokens in (1, 2, 9, 261):
        check_q4f16(model, tokens, 256, 24, True)
    runs = [[all(one.global_size) for one in model.plan.at({"tokens": n}).launches] for n in (1, 261)]
    assert runs == [[True, False], [False, True]]  # a GEMV for few, and tiles for many
    tvm.compile(func, sl.target(), tir_pipeline=sl.TIR_PIPELINE)


def test_int4_prefill_costs_about_the_same_in_both_orders_of_weights():
    one, other = (
        score_plan(sl.compile(q4f16_matmul(64, 1024, 1024, rows)).plan)[0] for rows in (True, False)
    )
    assert one.microseconds < 1.5 * other.microseconds


def symbolic_ragged_matmul():
    a, b = te.placeholder((te.var("n", "int64"), 12), name="a"), te.placeholder((12, 7), name="b")
    model = sl.compile(scheduled(prim_func(a, b, topi.matmul(a, b))))
    a, b = random((3, 12)), random((12, 7))
    assert_close(model.run({"a": a, "b": b}, "oclgrind")[0], a @ b)


def test_tiles_that_overhang_stay_within_their_buffers(pytestconfig, monkeypatch):
    assert_silent_under_oclgrind(symbolic_ragged_matmul, pytestconfig, monkeypatch)


def test_a_symbolic_vocabulary():
    func = scheduled(q4f16_matmul(2, 64, te.var("vocabulary", "int64"), residual=True))
    model = sl.compile(func, bounds={"vocabulary": 700})
    for outputs in (3, 699):
        check_q4f16(model, 2, 64, outputs, True)
