"""Helpers that many tests share."""

from __future__ import annotations

import numpy as np
import tvm
from tvm import relax, te, tirx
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


def conv2d(x, w, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1)):
    """NCHW by OIHW, in float64. `padding` is top, left, bottom, right, and the shapes give the groups."""
    x = np.pad(x.astype("float64"), [(0, 0), (0, 0), padding[::2], padding[1::2]])
    spans = [(taps - 1) * step + 1 for taps, step in zip(w.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    groups = x.shape[1] // w.shape[1]
    windows = windows.reshape(len(x), groups, -1, *windows.shape[2:])
    y = np.einsum("ngchwyx,gocyx->ngohw", windows, w.reshape(groups, -1, *w.shape[1:]))
    return y.reshape(len(x), -1, *y.shape[3:])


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


def relax_module(build, dataflow=True, **inputs):
    """A module whose `main` returns `build(*inputs)`. An input is a Relax type, or a float32 shape."""
    params = [
        relax.Var(name, ty if isinstance(ty, tvm.ir.Type) else relax.TensorType(ty, "float32"))
        for name, ty in inputs.items()
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        if dataflow:
            with builder.dataflow():
                result = builder.emit_output(build(*params))
        else:
            result = build(*params)
        builder.emit_func_output(result)
    return builder.get()
