"""Launch plans lay an array's layers side by side in one 2-D image."""

import numpy as np
import pytest
from tvm import relax

import snaplight as sl
from snaplight.runtime.plan import Image
from tests.support import assert_close, conv2d, random, relax_module, run

SHAPE = (2, 24, 5, 7)
FIRST, SECOND = random((20, 24, 3, 3)), random((8, 20, 3, 3))


def two_convs(x):
    between = relax.op.nn.relu(relax.op.nn.conv2d(x, relax.const(FIRST), padding=1))
    return relax.op.nn.conv2d(between, relax.const(SECOND), padding=(2, 0, 1, 2))


def compiled(side):
    model = sl.compile(relax_module(two_convs, x=SHAPE), sl.target(texture_spatial_limit=side))
    return model, [memory for memory in model.plan.memories if isinstance(memory, Image)]


@pytest.mark.parametrize("device", [None, "oclgrind"])
@pytest.mark.parametrize(
    ("side", "input_image"), [(16384, (84, 5)), (83, (42, 10)), (48, (42, 10)), (40, (28, 15))]
)
def test_padding_between_layers_is_zero(side, input_image, device, capfd):
    model, images = compiled(side)
    assert not any(image.is_array for image in images)
    assert input_image in [(image.width, image.height) for image in images]
    assert all(max(image.width, image.height) <= side for image in images)
    x = random(SHAPE)
    between = np.maximum(conv2d(x, FIRST, padding=(1, 1, 1, 1)), 0)
    assert_close(*run(model, x, device=device), conv2d(between, SECOND, padding=(2, 0, 1, 2)))
    assert capfd.readouterr().err == ""


def test_padding_takes_no_branch():
    model, _ = compiled(16384)
    assert not any("condval" in kernel.source for kernel in model.plan.kernels)


def test_layers_that_do_not_fit_one_image_stay_arrays():
    model, images = compiled(8)
    assert images
    assert all(image.is_array for image in images)
    x = random(SHAPE)
    between = np.maximum(conv2d(x, FIRST, padding=(1, 1, 1, 1)), 0)
    assert_close(*run(model, x), conv2d(between, SECOND, padding=(2, 0, 1, 2)))


def test_padding_far_past_the_image_is_zero():
    weights, padding = random((8, 8, 1, 1)), (0, 0, 0, 65536)
    mod = relax_module(lambda x: relax.op.nn.conv2d(x, relax.const(weights), padding=padding), x=(1, 8, 1, 3))
    x = random((1, 8, 1, 3))
    assert_close(*run(sl.compile(mod), x), conv2d(x, weights, padding=padding))
