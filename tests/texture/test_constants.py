"""Constants reach kernels with all their bits."""

import re

import numpy as np
import pytest
from tvm import te, tirx

import snaplight as sl
from snaplight.texture import pipeline
from tests.support import prim_func, run

MISTYPED = re.compile(r"INFINITY|2147483648|\dU?LL")


def added_to_zero(value, dtype):
    x = te.placeholder((2, 3, 4), dtype)
    model = sl.compile(prim_func(x, te.compute(x.shape, lambda *at: x[at] + tirx.const(value, dtype))))
    return run(model, np.zeros((2, 3, 4), dtype))[0]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("value", [1228.2912, -np.pi, 1 / 3, np.inf, np.nan])
def test_constants_are_exact(value, dtype):
    np.testing.assert_array_equal(added_to_zero(value, dtype), np.array(value, dtype))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-np.inf, "float16"), (-(2**31), "int32"), (-(2**63), "int64"), (5, "uint64"), (2**63, "uint64")],
)
def test_constants_keep_their_type(monkeypatch, value, dtype):
    """`select` has one form for each type, and OpenCL C has no `long long`."""
    x, data = te.placeholder((3,), dtype), np.array([0, 1, 2], dtype)

    def element(i):
        own = tirx.Var("own", dtype)
        return tirx.Let(own, x[i], tirx.Select(own > tirx.const(0, dtype), own, tirx.const(value, dtype)))

    func = prim_func(x, te.compute(x.shape, element))
    model = sl.compile(func)
    np.testing.assert_array_equal(run(model, data)[0], np.array([value, 1, 2], dtype))
    assert "select(" in model.plan.kernels[0].source
    assert not MISTYPED.search(model.plan.kernels[0].source)
    monkeypatch.setattr(pipeline, "with_exact_constants", lambda body: body)
    assert MISTYPED.search(sl.compile(func).plan.kernels[0].source)


def test_tvm_still_rounds_constants(monkeypatch):
    assert (added_to_zero(12582912.0, "float32") == 12582912).all()
    monkeypatch.setattr(pipeline, "with_exact_constants", lambda body: body)
    assert (added_to_zero(12582912.0, "float32") == 12582910).all()
