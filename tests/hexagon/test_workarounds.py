"""Each lowering pass that covers a fault of TVM's gives the right result, and TVM still needs it."""

import numpy as np
import pytest
from tvm import s_tir, te, tirx, topi

import snaplight as sl
from snaplight.hexagon import pipeline
from tests.graph.nets import Net
from tests.hexagon.support import integers, run
from tests.support import assert_close, prim_func, random


def test_a_reversed_index_keeps_its_offset(monkeypatch):
    x, array = te.placeholder((4, 16)), random((4, 16))
    func = prim_func(x, te.compute((500,), lambda i: x[(499 - i) // 48 % 4, (499 - i) % 16]))
    expected = np.tile(array, (3, 3)).ravel()[499::-1]
    assert np.array_equal(run(func, array).output, expected)
    monkeypatch.setattr(pipeline, "hide_offset_divisions", lambda body: body)
    assert not np.array_equal(run(func, array).output, expected)


def test_a_remainder_keeps_its_offset():
    x, array = te.placeholder((8,)), random((8,))
    func = prim_func(x, te.compute((8,), lambda i: x[((i + 1) % 8 + 1) % 8]))
    assert_close(run(func, array).output, np.roll(array, -2))


def test_a_vector_loop_that_gathers_stays_scalar():
    x, array = te.placeholder((2, 5, 16), "int8"), integers((2, 5, 16), "int8")
    sch = s_tir.Schedule(prim_func(x, te.compute((128,), lambda i: x[i // 80, i % 5, i % 16])))
    sch.vectorize(*sch.get_loops("compute"))
    ran, places = run(sch.mod["main"], array), np.arange(128)
    assert_close(ran.output, array[places // 80, places % 5, places % 16])
    assert "vmem" not in ran.assembly


def test_a_temporary_of_one_odd_vector(monkeypatch):
    net, array = Net(), integers((10, 1, 1, 1), "int8")
    func = net.model(net.ConvInteger(net.given(array), np.full((1, 1, 1, 1), 2, "int8"), np.int8(127)))
    assert_close(run(func, array).output, 2 * (array.astype("int32") - 127))
    monkeypatch.setattr(pipeline, "keep_scalar_elements", lambda func: func)
    with pytest.raises(sl.ModelError, match="int32x10"):
        run(func, array)


@pytest.mark.parametrize("length", [20, 64 + 31])
def test_a_float16_maximum_of_under_half_a_vector(length):
    x, array = te.placeholder((length,), "float16"), random((length,), "float16")
    ran = run(prim_func(x, topi.nn.relu(x)), array)
    assert "scalar" in ran.kernels[0].stand_in  # so the chip's own code has float vectors
    assert_close(ran.output, np.maximum(array, 0))


def test_a_chain_of_tanh_grows_linearly():
    x, array = te.placeholder((9,)), random((9,))
    y, expected = x, array
    for _ in range(30):
        y, expected = topi.tanh(y * tirx.const(1.25)), np.tanh(expected * np.float32(1.25))
    assert_close(run(prim_func(x, y), array).output, expected)
