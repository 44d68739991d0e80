"""Winograd's method, forced on shapes where the planner would not pick it."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import snaplight as sl
from snaplight.graph import winograd
from snaplight.runtime.plan import Image
from tests.graph.nets import Net, assert_silent_under_oclgrind, assert_stays_in_textures, rules
from tests.support import assert_close, conv2d, random, relax_module, run

STEPS = ["default", "transform", "conv", "transform"]


def force(monkeypatch, *sides):
    monkeypatch.setattr(winograd, "LEAST_SAVING_MICROSECONDS", -1e12)
    monkeypatch.setattr(winograd, "POINTS", {side: winograd.POINTS[side] for side in sides})


@pytest.fixture(params=[2, 4], ids=["2x2", "4x4"])
def forced(request, monkeypatch):
    force(monkeypatch, request.param)


@pytest.mark.parametrize(
    ("shape", "features", "pads"),
    [((1, 8, 13, 11), 8, [1] * 4), ((3, 5, 7, 5), 7, [0, 2, 1, 0]), ((1, 3, 3, 17), 1, [0] * 4)],
    ids=["prime sizes", "batch and ragged channels", "one row"],
)
def test_tiles_that_overhang(forced, shape, features, pads, device=None):
    net = Net()
    y = net.conv(net.input(*shape), features, pads=pads)
    model = net.check(net.Relu(net.Add(y, net.input(*y.shape))), device=device)
    assert rules(model) == STEPS
    assert_stays_in_textures(model)


def check_under_oclgrind():
    for side in list(winograd.POINTS):
        with pytest.MonkeyPatch.context() as monkeypatch:
            force(monkeypatch, side)
            test_tiles_that_overhang(None, (2, 5, 7, 5), 6, [1] * 4, "oclgrind")


def test_oclgrind_is_silent(pytestconfig, monkeypatch):
    assert_silent_under_oclgrind(check_under_oclgrind, pytestconfig, monkeypatch)


def test_float16_error(forced):
    net = Net()
    y = net.conv(net.input(1, 64, 11, 13), 16)
    assert rules(net.check(y, dtype="float16", tolerance=5e-3)) == STEPS


def test_nhwc(forced):
    x, w = random((2, 7, 9, 6)), random((3, 3, 6, 5))
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    model = sl.compile(
        relax_module(lambda x: op.nn.conv2d(x, relax.const(w), (1, 1), 1, **layouts), x=x.shape)
    )
    expected = conv2d(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), padding=(1, 1, 1, 1))
    assert_close(run(model, x)[0], np.moveaxis(expected, 1, 3))
    assert rules(model) == STEPS


@pytest.mark.parametrize(
    "layer", [{"strides": [2, 2]}, {"dilations": [2, 2]}, {"group": 2}, {"taps": (3, 1)}], ids=str
)
def test_other_convs_stay_direct(monkeypatch, layer):
    force(monkeypatch, 2, 4)
    net = Net()
    assert "transform" not in rules(net.compile(net.conv(net.input(1, 8, 9, 9), 8, **layer)))


@pytest.mark.parametrize(("channels", "side"), [(32, 149), (256, 640)])
def test_images_fit_and_staging_is_bounded(forced, channels, side):
    net = Net()
    x = net.given(np.broadcast_to(np.float32(0), (1, channels, side, side)))
    model = net.compile(net.conv(x, channels), dtype="float16")
    assert_stays_in_textures(model)
    images = [one for one in model.plan.memories if isinstance(one, Image)]
    assert all(max(one.width, one.height) <= 16384 and one.depth <= 2048 for one in images)
    packed_input = channels * side**2 * 2
    assert sum(one.nbytes for one in images) <= packed_input + winograd.MOST_STAGING_BYTES
