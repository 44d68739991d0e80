"""Constants reach kernels with all their bits."""

import numpy as np
import pytest
from tvm import te, tirx

import snaplight as sl
from snaplight.texture import pipeline
from tests.support import prim_func, run


def added_to_zero(value, dtype):
    x = te.placeholder((2, 3, 4), dtype)
    model = sl.compile(prim_func(x, te.compute(x.shape, lambda *at: x[at] + tirx.const(value, dtype))))
    return run(model, np.zeros((2, 3, 4), dtype))[0]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("value", [1228.2912, -np.pi, 1 / 3, np.inf, np.nan])
def test_constants_are_exact(value, dtype):
    np.testing.assert_array_equal(added_to_zero(value, dtype), np.array(value, dtype))


def test_tvm_still_rounds_constants(monkeypatch):
    assert (added_to_zero(12582912.0, "float32") == 12582912).all()
    monkeypatch.setattr(pipeline, "with_exact_constants", lambda body: body)
    assert (added_to_zero(12582912.0, "float32") == 12582910).all()
