"""Means and norms whose stock forms overflow or cancel."""

import numpy as np
import pytest
from tvm import relax, te, tirx
from tvm.relax import op

import snaplight as sl
from tests.support import assert_close, random, relax_module

pytestmark = pytest.mark.parametrize("target", ["adreno-740", "hexagon-v68"])


def test_float16_means_of_more_elements_than_float16_can_count(target):
    def build(x):
        return relax.Tuple([op.mean(x), op.nn.adaptive_avg_pool2d(x, 1), op.variance(x)])

    x = random((1, 1, 260, 260), "float16") + 3
    model = sl.compile(relax_module(build, x=relax.TensorType(x.shape, "float16")), target)
    wide = x.astype("float64")
    assert_close(np.hstack([one.ravel() for one in model.run({"x": x})]), [wide.mean()] * 2 + [wide.var()])


def test_a_group_norm_of_a_small_spread_about_a_large_mean(target):
    x, scale, shift = random((2, 5, 6)) + 1000, random((6,)), random((6,), seed=1)
    mod = relax_module(
        lambda x: op.nn.group_norm(x, *map(relax.const, (scale, shift)), 2, -1, [1]), x=x.shape
    )
    groups = x.astype("float64").reshape(2, 5, 2, 3)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    assert_close(sl.compile(mod, target).run({"x": x})[0], normal.reshape(x.shape) * scale + shift, 1e-3)


def test_a_minimum_keeps_a_large_start_of_the_users_own(target):
    def capped(x):
        k = te.reduce_axis((0, 5))
        least = te.comm_reducer(lambda a, b: tirx.min(a, b), lambda dtype: tirx.const(1e5, dtype))
        return te.compute((2,), lambda row: least(x[row, k], k))

    mod = relax_module(lambda x: relax.BlockBuilder.current().emit_te(capped, x), x=(2, 5))
    (least,) = sl.compile(mod, target).run({"x": np.repeat(np.float32([[2e5], [7]]), 5, 1)})
    assert least.tolist() == [1e5, 7]
