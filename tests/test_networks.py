"""Whole networks, as torch exports them."""

import pytest

import snaplight as sl
from benchmarks.models import NAMES, load
from tests.graph.nets import reference
from tests.support import assert_close, random, run

SIDE = 64


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 2e-2)])
@pytest.mark.parametrize("name", NAMES)
def test_network_matches_onnxruntime(name, dtype, tolerance):
    network, x = load(name, SIDE), random((1, 3, SIDE, SIDE))
    outputs = run(sl.compile(network, dtype=dtype), x)
    for ours, theirs in zip(outputs, reference(network, {"x": x}), strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize(
    ("dtype", "accumulate"), [("float32", "float32"), ("float16", "float32"), ("float16", "float16")]
)
def test_resnet18_takes_at_most_28_launches(dtype, accumulate):
    assert len(sl.compile(load("resnet18"), dtype=dtype, accumulate=accumulate).plan.launches) <= 28
