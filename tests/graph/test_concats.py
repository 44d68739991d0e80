"""Concats, whose parts are written in place."""

import pytest

import snaplight as sl
from tests.graph.nets import Net, assert_stays_in_textures, rules


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def x(net):
    return net.input(2, 4, 3, 5)


@pytest.mark.parametrize(("axis", "channels"), [(0, 6), (1, 8), (2, 6), (3, 5)])
def test_parts_are_written_in_place_along_any_axis(net, x, axis, channels):
    parts = [net.Relu(net.conv(x, channels, 1)) for _ in range(3)]
    model = net.check(net.conv(net.Concat(*parts, axis=axis), 4))
    assert rules(model) == ["default", *["conv"] * 4]
    assert_stays_in_textures(model)


@pytest.mark.parametrize("channels", [(3, 5), (4, 8, 3), (1, 2, 3, 1, 2, 3)], ids=str)
def test_ragged_parts(net, x, channels):
    net.check(net.conv(net.Concat(*(net.conv(x, n, 1) for n in channels), axis=1), 4))


def test_repeated_parts(net, x):
    y = net.conv(x, 4, 1)
    net.check(net.conv(net.Concat(y, y, net.Relu(y), y, axis=1), 4))


def test_nested_concats_whose_parts_have_other_readers(net, x):
    y = net.conv(x, 4, 1)
    for _ in range(3):
        y = net.Concat(y, net.conv(y, 4), axis=1)
    assert_stays_in_textures(net.check(net.conv(y, 4, 1)))


def test_a_split_that_is_joined_again_costs_nothing(net, x):
    first, second = net.Split(net.conv(x, 8, 1), [4, 4], axis=1, outputs=2)
    model = net.check(net.conv(net.Concat(first, second, net.conv(second, 4), axis=1), 4, 1))
    assert rules(model) == ["default", "conv", "conv", "conv"]


def test_sliced_parts_in_another_order(net, x):
    first, second, third = net.Split(net.conv(x, 9, 1), [4, 4, 1], axis=1, outputs=3)
    net.check(net.conv(net.Concat(second, first, third, axis=1), 4, 1))


def test_inputs_and_constants_as_parts(net, x):
    net.check(net.conv(net.Concat(x, net.conv(x, 4, 1), net.random(2, 3, 3, 5), axis=1), 4))


def test_the_concat_and_a_part_as_outputs(net, x):
    part = net.conv(x, 4, 1)
    whole = net.Concat(part, net.conv(part, 3, 1), axis=1)
    net.check(whole, part, net.Relu(whole))


@pytest.mark.parametrize("channels", [4, 3], ids=["aligned", "ragged"])
def test_150_inputs(net, channels):
    parts = [net.input(1, channels, 2, 2) for _ in range(150)]
    model = net.check(net.conv(net.Concat(*parts, axis=1), 4, 1))
    assert (
        max(len(launch.arguments) for launch in model.plan.launches) <= sl.target().attrs["max_function_args"]
    )
