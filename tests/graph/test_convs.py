"""Convs of every kind, through the whole compiler."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op

import snaplight as sl
from tests.graph.nets import Net, assert_silent_under_oclgrind, assert_stays_in_textures, rules
from tests.support import assert_close, conv2d, random, relax_module, run

CHIPS = ["adreno-630", "adreno-650", "adreno-740", "adreno-830"]
LIMITS = [
    {},
    {},
    {"texture_spatial_limit": 8},
    {"texture_depth_limit": 1},
    {"texture_spatial_limit": 24, "texture_depth_limit": 2, "max_num_threads": 32},
]


@dataclass(frozen=True)
class RandomConv:
    data: tuple
    weight: tuple
    attributes: dict
    constant_weight: bool
    bias: bool
    residual: bool
    activation: str
    dtypes: tuple  # the model's, and the one asked for
    chip: str
    limits: dict

    def check(self, device=None):
        net = Net(self.dtypes[0])
        weight = net.random(*self.weight, scale=np.prod(self.weight[1:]) ** -0.5)
        operands = [weight if self.constant_weight else net.given(weight)]
        operands += [net.random(self.weight[0])] if self.bias else []
        y = net.Conv(net.input(*self.data), *operands, **self.attributes)
        y = net.node(self.activation, net.Add(y, net.input(*y.shape)) if self.residual else y)
        model = net.check(y, dtype=self.dtypes[1], target=sl.target(self.chip, **self.limits), device=device)
        assert "conv" in rules(model)


@st.composite
def random_convs(draw, dtypes, most):
    def pair(*choices):
        return [draw(st.sampled_from(choices)) for _ in range(2)]

    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 4, 6]))
    inputs, features = pair(*range(1, most + 1))
    if groups > 1 and draw(st.booleans()):
        inputs, features = 1, draw(st.sampled_from([1, 1, 2, 3]))
    taps, dilations, before, after = pair(3, 1, 2, 3, 5), pair(1, 1, 2, 3), pair(1, 0, 2), pair(1, 0, 3)
    least = [
        max(1, (n - 1) * d + 1 - a - b) for n, d, a, b in zip(taps, dilations, before, after, strict=True)
    ]
    size = [n + extra for n, extra in zip(least, pair(*range(most)), strict=True)]
    return RandomConv(
        (draw(st.sampled_from([1, 1, 2, 3])), groups * inputs, *size),
        (groups * features, inputs, *taps),
        {"group": groups, "strides": pair(1, 1, 2, 3), "dilations": dilations, "pads": before + after},
        *(draw(st.booleans()) for _ in range(3)),
        draw(st.sampled_from(["Identity", "Relu", "Sigmoid", "HardSwish"])),
        *(draw(st.sampled_from(choices)) for choices in (dtypes, CHIPS, LIMITS)),
    )


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@seeded(40)
@given(random_convs([("float32", None), ("float16", None), ("float32", "float16")], most=17))
def test_random_convs(conv):
    conv.check()


@seeded(12)
@given(random_convs([("float32", None)], most=6))
def check_random_convs_under_oclgrind(conv):
    conv.check("oclgrind")


def test_oclgrind_is_silent_on_random_convs(pytestconfig, monkeypatch):
    assert_silent_under_oclgrind(check_random_convs_under_oclgrind, pytestconfig, monkeypatch)


# channels, features, taps, groups
AWKWARD = {
    "2 groups, 12 to 24": (12, 24, 3, 2),
    "2 groups, 16 to 12": (16, 12, 3, 2),
    "2 groups, 60 to 60": (60, 60, 3, 2),
    "depthwise": (6, 6, 3, 6),
    "2 channels a group": (8, 8, 3, 4),
    "one channel, 3x1": (1, 4, (3, 1), 1),
    "one channel, 1x3": (1, 4, (1, 3), 1),
    **{f"{n} output channels": (4, n, 3, 1) for n in (1, 2, 3)},
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_channel_counts(name, device=None):
    net, (channels, *layer) = Net(), AWKWARD[name]
    # The second conv reads the first one's padding lanes, which would be NaN if they were left unset.
    y = net.conv(net.conv(net.input(1, channels, 3, 5), *layer), 4, 1)
    assert rules(net.check(y, device=device))[-1] == "conv"


def test_conv_concat_conv(device=None):
    net = Net()
    x = net.input(1, 4, 5, 6)
    model = net.check(net.conv(net.Concat(net.conv(x, 8), net.conv(x, 4, 1), axis=1), 8), device=device)
    assert rules(model) == ["default", "conv", "conv", "conv"]
    assert_stays_in_textures(model)


def test_accumulators_start_from_zero_on_dirty_memory(device=None):
    x, w = random((1, 14, 6, 3)), random((3, 3, 3, 64))
    mod = relax_module(lambda x: op.nn.conv2d(x, relax.const(w), **NHWC), x=x.shape)
    expected = conv2d(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)).transpose(0, 2, 3, 1)
    assert_close(run(sl.compile(mod), x, device=device)[0], expected)


def test_int8_conv(device=None):
    x, w = ((40 * random(shape)).astype("int8") for shape in [(1, 6, 5, 7), (5, 6, 3, 3)])
    mod = relax_module(
        lambda x: op.nn.conv2d(x, relax.const(w), padding=1, out_dtype="int32"),
        x=relax.TensorType(x.shape, "int8"),
    )
    (y,) = run(sl.compile(mod), x, device=device)
    assert_close(y, conv2d(x, w, padding=(1, 1, 1, 1)).astype("int32"))


def check_awkward_convs_under_oclgrind():
    for name in AWKWARD:
        test_awkward_channel_counts(name, "oclgrind")
    for check in (test_conv_concat_conv, test_accumulators_start_from_zero_on_dirty_memory, test_int8_conv):
        check("oclgrind")


def test_oclgrind_is_silent_on_awkward_convs(pytestconfig, monkeypatch):
    assert_silent_under_oclgrind(check_awkward_convs_under_oclgrind, pytestconfig, monkeypatch)


def test_float16_conv_bias_relu():
    net = Net("float16")
    assert rules(net.check(net.Relu(net.conv(net.input(1, 8, 6, 6), 8)))) == ["default", "conv"]


def test_symbolic_batch_height_and_width():
    net = Net()
    model = net.model(net.conv(net.input(1, 3, 4, 4), 5, bias=False))
    model.graph.output[0].ClearField("type")
    for axis, name in {0: "batch", 2: "height", 3: "width"}.items():
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    compiled, (weight,) = sl.compile(model), net.constants.values()
    for x in (random((2, 3, 5, 7)), random((1, 3, 9, 2))):
        assert_close(compiled.run({"v0": x})[0], conv2d(x, weight, padding=(1, 1, 1, 1)))


@pytest.mark.parametrize(
    ("data", "weight", "attributes"),
    [
        ((1, 8, 4, 5), (8, 4, 2, 2), {"strides": [2, 2]}),
        ((2, 5, 4, 3), (5, 3, 3, 4), {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]}),
        ((1, 4, 5, 4), (4, 6, 3, 2), {"strides": [2, 1], "dilations": [2, 3], "pads": [1, 1, 1, 1]}),
        ((1, 6, 3, 4), (6, 2, 4, 4), {"strides": [2, 2], "group": 2, "pads": [1, 1, 1, 1]}),
        ((1, 5, 3, 3), (5, 1, 1, 2), {"strides": [3, 3], "group": 5}),
        ((2, 6, 7), (6, 5, 4), {"strides": [3], "pads": [2, 1], "output_padding": [1]}),
    ],
    ids=["upsampling", "padded", "dilated", "groups", "depthwise with gaps", "1-D"],
)
def test_transposed_conv_after_a_conv(data, weight, attributes):
    net = Net()
    x = net.conv(net.input(*data), data[1])
    model = net.check(
        net.ConvTranspose(
            x, net.random(*weight), net.random(weight[1] * attributes.get("group", 1)), **attributes
        )
    )
    assert rules(model).count("conv") == 2
    assert_stays_in_textures(model)


def test_1d_and_3d_convs():
    for shape in [(2, 5, 19), (1, 5, 3, 4, 5)]:
        net = Net()
        x = net.conv(net.input(*shape), 6, strides=[2] * (len(shape) - 2))
        model = net.check(net.depthwise(net.Relu(x), dilations=[1] * (len(shape) - 2)))
        assert rules(model) == ["default", "conv", "conv"]
        assert_stays_in_textures(model)


NHWC = {"data_layout": "NHWC", "kernel_layout": "HWIO"}


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_relax_nhwc_convs(groups):
    x, first, second = random((2, 5, 7, 3)), random((3, 3, 3, 6)), random((3, 2, 6 // groups, 12))

    def build(x):
        x = op.nn.relu(op.nn.conv2d(x, relax.const(first), padding=1, **NHWC))
        return op.nn.conv2d(x, relax.const(second), strides=2, groups=groups, **NHWC)

    model = sl.compile(relax_module(build, x=x.shape))
    y = np.maximum(conv2d(x.transpose(0, 3, 1, 2), first.transpose(3, 2, 0, 1), padding=(1, 1, 1, 1)), 0)
    assert_close(run(model, x)[0], conv2d(y, second.transpose(3, 2, 0, 1), (2, 2)).transpose(0, 2, 3, 1))
    assert_stays_in_textures(model)


def test_a_grouped_conv_whose_output_has_another_layout():
    x, w = random((2, 4, 5, 7)), random((6, 2, 3, 3))
    mod = relax_module(lambda x: op.nn.conv2d(x, relax.const(w), groups=2, out_layout="NHWC"), x=x.shape)
    assert_close(run(sl.compile(mod), x)[0], np.moveaxis(conv2d(x, w), 1, 3))


def test_relax_nhwc_transposed_conv():
    x, w = random((2, 4, 5, 6)), random((2, 3, 6, 5))
    mod = relax_module(
        lambda x: op.nn.conv2d_transpose(x, relax.const(w), (2, 3), output_padding=(1, 0), **NHWC), x=x.shape
    )
    blocks = np.einsum("nhwi,yxio->nhywxo", x, w).reshape(2, 8, 15, 5)
    model = sl.compile(mod)
    assert_close(run(model, x)[0], np.pad(blocks, [(0, 0), (0, 1), (0, 0), (0, 0)]))
    assert rules(model)[1] == "conv"


def test_a_float16_conv_with_a_float32_output_reads_textures():
    x, w = random((1, 6, 5, 7), "float16"), random((5, 6, 3, 3), "float16")
    mod = relax_module(
        lambda x: op.nn.conv2d(x, relax.const(w), out_dtype="float32"), x=relax.TensorType(x.shape, "float16")
    )
    model = sl.compile(mod)
    assert_close(run(model, x)[0], conv2d(x, w), 4e-3)
    assert rules(model) == ["default", "conv"]


def test_an_nhwc_export_pays_nothing_for_its_transposes():
    net = Net()
    x = net.input(1, 6, 7, 3)
    for features in (6, 8):
        x = net.Transpose(net.conv(net.Transpose(x, perm=[0, 3, 1, 2]), features), perm=[0, 2, 3, 1])
        x = net.Relu(net.Add(x, net.random(features)))
    assert rules(net.check(x)) == ["default", "conv", "conv"]


@pytest.mark.parametrize("constant_weight", [True, False])
def test_relax_nchw4c_convs(constant_weight):
    x, w = random((1, 2, 5, 6, 4)), random((2, 8, 3, 3, 4))

    def build(x, given):
        for _ in range(2):
            weight = relax.const(w) if constant_weight else given
            x = op.nn.relu(op.nn.conv2d(x, weight, padding=1, data_layout="NCHW4c", kernel_layout="OIHW4o"))
        return x

    model = sl.compile(relax_module(build, x=x.shape, given=w.shape))
    y = np.moveaxis(x, 4, 2).reshape(1, 8, 5, 6)
    for _ in range(2):
        y = np.maximum(conv2d(y, np.moveaxis(w, 4, 1).reshape(8, 8, 3, 3), padding=(1, 1, 1, 1)), 0)
    assert_close(run(model, x, w)[0], np.moveaxis(y.reshape(1, 2, 4, 5, 6), 2, 4))
    assert rules(model).count("conv") == 2
    assert_stays_in_textures(model)
