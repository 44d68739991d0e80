"""Inputs that break other engines, where the tests of one part do not already run them."""

import numpy as np
from tvm import topi

from tests.graph.nets import Net, reference, rules
from tests.graph.test_winograd import STEPS, force
from tests.hexagon import floats
from tests.hexagon.support import integers, run


def test_winograd_is_right_on_149x149x32(monkeypatch):
    force(monkeypatch, 4)
    net = Net()
    assert rules(net.check(net.conv(net.input(1, 32, 149, 149), 32), tolerance=1e-4)) == STEPS


def test_a_float16_hvx_conv_of_three_channels_starts_from_zero_on_dirty_memory():
    x, w = floats.halves((1, 14, 6, 3), (3, 3, 3, 64))
    ran = run(floats.function(lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 0, 1, "float16"), x, w), x, w)
    assert rules(ran) == ["float_product"]
    floats.assert_rounded_once(ran.output, floats.conv_nhwc(x, w, 1, (0, 0, 0, 0)))


def test_a_models_integer_hvx_conv_of_three_channels_starts_from_zero_on_dirty_memory():
    net, x = Net(), integers((1, 3, 14, 6), "uint8")
    y = net.ConvInteger(net.given(x), integers((64, 3, 3, 3), "uint8"), np.uint8(3), np.uint8(128))
    ran = run(net.model(y), x)
    assert "vrmpy" in rules(ran)
    np.testing.assert_array_equal(ran.output, reference(net.model(y), net.feeds)[0])
