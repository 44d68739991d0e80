"""Each lowering pass that covers a fault of TVM's gives the right result, and TVM still needs it."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi

import snaplight as sl
from snaplight.hexagon import pipeline
from tests.hexagon.support import run
from tests.support import assert_close, prim_func, random

ODD_TEMPORARY = """
@T.prim_func(s_tir=True)
def main(a: T.Buffer((15,), "float32"), out: T.Buffer((15,), "float32")):
    twice = T.sblock_alloc_buffer((15,))
    for i in T.vectorized(15):
        with T.sblock("twice"):
            x = T.axis.spatial(15, i)
            twice[x] = a[x] + a[x]
    for i in T.vectorized(15):
        with T.sblock("thrice"):
            x = T.axis.spatial(15, i)
            out[x] = twice[x] + a[x]
"""


def test_a_reversed_index_keeps_its_offset(monkeypatch):
    x, array = te.placeholder((4, 16)), random((4, 16))
    func = prim_func(x, te.compute((500,), lambda i: x[(499 - i) // 48 % 4, (499 - i) % 16]))
    expected = np.tile(array, (3, 3)).ravel()[499::-1]
    assert np.array_equal(run(func, array).output, expected)
    monkeypatch.setattr(pipeline, "hide_divisions", lambda body: body)
    assert not np.array_equal(run(func, array).output, expected)


def test_a_temporary_of_one_odd_vector(monkeypatch):
    func, array = tvm.script.from_source(ODD_TEMPORARY), random((15,))
    assert_close(run(func, array).output, 3 * array)
    monkeypatch.setattr(pipeline, "keep_scalar_elements", lambda func: func)
    with pytest.raises(sl.ModelError, match="float32x15"):
        run(func, array)


def test_a_chain_of_tanh_grows_linearly():
    x, array = te.placeholder((9,)), random((9,))
    y, expected = x, array
    for _ in range(30):
        y, expected = topi.tanh(y * tirx.const(1.25)), np.tanh(expected * np.float32(1.25))
    assert_close(run(prim_func(x, y), array).output, expected)
