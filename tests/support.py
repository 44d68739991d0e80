"""Helpers that many tests share."""

from __future__ import annotations

import numpy as np
import tvm
from tvm import te, tirx
from tvm.s_tir import dlight

import snaplight as sl
from snaplight.analysis.expressions import dtype_of, new_buffer, substitute
from snaplight.runtime.opencl import OpenCLRunner


def random(shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def random_inputs(model):
    return [random(port.shape, port.dtype, seed) for seed, port in enumerate(model.plan.inputs)]


def run(model, *arrays, device=None):
    """The outputs of a compiled model, on memory that starts as NaN."""
    return OpenCLRunner(model.plan, device, poison=True).run(arrays)


def assert_close(actual, expected, tolerance=None):
    """`tolerance` is a fraction of the largest expected value. Its default suits the dtype of `actual`."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = tolerance or (4e-3 if actual.dtype == np.float16 else 2e-5)
    largest = float(np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=False)


def prim_func(*tensors, scopes=()):
    """A function of TE tensors, whose first parameters have these scopes."""
    return with_scopes(te.create_prim_func(list(tensors)), scopes)


def with_scopes(func, scopes):
    scoped = {
        one: new_buffer(one.name, one.shape, dtype_of(one), scope)
        for one, scope in zip(func.params, scopes, strict=False)
    }
    params, body = substitute([func.params, func.body], scoped)
    return tirx.PrimFunc(list(params), body, func.ret_type, func.attrs)


def scheduled(func, rules=None, target="adreno-740"):
    """What plain dlight makes of a function, with Snaplight's rules by default."""
    with sl.target(target):
        rules = sl.adreno_rules() if rules is None else rules
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": func}))["main"]
