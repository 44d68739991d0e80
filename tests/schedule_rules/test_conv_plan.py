"""The conv planner's choices, and the float16 runs of the default mode."""

import numpy as np
import pytest
from tvm import relax, te, topi

import snaplight as sl
from benchmarks.layers import Layer
from benchmarks.scoring import score_plan
from snaplight.schedule_rules.adreno.conv_plan import plan_convolution
from snaplight.schedule_rules.adreno.conv_problem import ConvProblem, Travel
from snaplight.targets import CHIPS, Limits
from tests.support import conv2d, prim_func, random, relax_module, run


def best(size, slices, chip="740"):
    travel = Travel(size, 3, 1, 1)
    problem = ConvProblem.dense(1, slices, slices, travel, travel, "float16", "float16", 0)
    return plan_convolution(problem, CHIPS[chip], Limits.of(sl.target()))[0]


def test_only_a_layer_that_would_starve_the_gpu_splits_its_sum():
    assert best(size=7, slices=128).group.splits >= 8
    assert best(size=512, slices=8).group.splits == 1


def test_plans_depend_on_the_chip():
    assert len({best(size=20, slices=24, chip=chip).tile for chip in CHIPS}) > 1


@pytest.mark.parametrize("accumulate", ["float16", "float32"])
@pytest.mark.parametrize("text", ["48,80,36,3,1", "200,120,18,1,1", "3,40,96,5,2"])
def test_default_plans_share_reads_and_spill_nothing(text, accumulate):
    layer = Layer.parse(text)
    model = sl.compile(layer.to_onnx(), dtype="float16", accumulate=accumulate, fuse_conversions=False)
    (cost,) = (
        cost for cost, one in zip(score_plan(model.plan), model.kernels, strict=True) if not one.converts
    )
    blocks = np.prod(layer.output_shape) / 4 * -(-layer.in_channels // 4) * layer.filter**2
    assert cost.counts["texel"] / blocks < 2  # what a tile of four pixels and one slice reads
    assert not {"load", "private_load", "private_store"} & set(cost.counts)


@pytest.mark.parametrize("taps", [1, 3, 7])
def test_default_sums_round_about_as_little_as_float32_ones(taps):
    x, w = abs(random((1, 512, 8, 8), "float16")), random((16, 512, taps, taps), "float16") / np.float16(32)
    exact = conv2d(x, w)
    mod = relax_module(
        lambda x: relax.op.nn.conv2d(x, relax.const(w)), x=relax.TensorType(x.shape, "float16")
    )
    (result,) = run(sl.compile(mod), x)
    # Storing two inputs and a result in float16 costs three such roundings.
    rounding = np.sqrt(3) * np.std(exact.astype("float16") - exact)
    assert np.std(result - exact) < 2.5 * rounding


def test_default_sums_do_not_stall_where_float16_ones_would():
    x, w = np.ones((1, 4096, 3, 3), "float16"), np.full((4, 4096, 3, 3), 0.25, "float16")
    mod = relax_module(
        lambda x: relax.op.nn.conv2d(x, relax.const(w)), x=relax.TensorType(x.shape, "float16")
    )
    (result,) = run(sl.compile(mod, sl.target(max_num_threads=1)), x)
    np.testing.assert_array_equal(result, np.full((1, 4, 1, 1), 9216))


@pytest.mark.parametrize(
    ("shapes", "compute", "expected"),
    [
        ([(2, 40, 4)], lambda x: topi.sum(x * x, 1) / 40, 40000),
        ([(1, 2, 40, 1, 4)], lambda x: topi.sum(x * x, 2, keepdims=True) / 40, 40000),
        ([(8, 64), (64, 4)], lambda a, b: topi.matmul(a, b) / 1000, 2560),
    ],
)
def test_products_of_activations_do_not_overflow(shapes, compute, expected):
    inputs = [te.placeholder(shape, "float16") for shape in shapes]
    model = sl.compile(prim_func(*inputs, compute(*inputs)))
    (result,) = run(model, *(np.full(shape, 200, "float16") for shape in shapes))
    np.testing.assert_array_equal(result, expected)
