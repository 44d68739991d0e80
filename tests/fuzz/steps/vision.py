"""Convs, pools and the other steps of image networks."""

import math

import numpy as np

from tests.fuzz.graphs import require
from tests.fuzz.steps.pointwise import activated

MOST_MULTIPLIES = 4_000_000


def _image(g):
    return g.pick(4) if g.chance(0.85) else g.pick(3, 4, 5)


def _window(g, x, taps=(1, 1, 2, 3, 3, 3, 5, 7)):
    """The attributes of a filter that fits at every size."""
    axes = x.rank - 2
    size = [g.choice(*taps)] * axes if g.chance(0.7) else [g.choice(*taps) for _ in range(axes)]
    strides = [g.choice(1, 1, 2)] * axes if g.chance(0.8) else [g.between(1, 3) for _ in size]
    dilations = [1] * axes if g.chance(0.85) else [g.between(1, 3) for _ in size]
    pads = [n // 2 for n in size * 2] if g.chance(0.6) else [g.between(0, n - 1) for n in size * 2]
    for n in range(axes):
        least = min(one.shape[n + 2] for one in x.arrays)
        require((size[n] - 1) * dilations[n] < least + pads[n] + pads[n + axes])
    return {"kernel_shape": size, "strides": strides, "pads": pads, "dilations": dilations}


def _convolved(g, x, features, group, window):
    shape = [features, x.fixed(1) // group, *window["kernel_shape"]]
    terms = math.prod(shape[1:])
    require(x.arrays[0].size // x.shape[1] * features * terms <= MOST_MULTIPLIES)
    is_input = g.chance(0.07) and terms < 200
    weights = g.input(shape) if is_input else g.weights(shape, terms, axis=0)
    y = g.Conv(x, weights, g.bias(features, x, weights) if g.chance(0.7) else None, group=group, **window)
    return activated(g, y) if g.chance(0.4) else y


def conv(g):
    x = _image(g)
    if x.rank == 4 and g.chance(0.15):
        return _convolved(g, x, g.extent(), 1, {"kernel_shape": [3, 3], "pads": [1] * 4})
    group = g.divisor(x.fixed(1)) if g.chance(0.25) else 1
    features = x.fixed(1) if g.chance(0.3) else group * -(-g.extent() // group)
    return _convolved(g, x, features, group, _window(g, x))


def depthwise(g):
    x = _image(g)
    y = _convolved(g, x, x.fixed(1) * g.choice(1, 1, 1, 1, 2, 3), x.shape[1], _window(g, x, (2, 3, 3, 3, 5)))
    if g.chance(0.7):
        return y
    return _convolved(g, g.quantized(y) if g.is_quantized else y, g.extent(), 1, _window(g, y, (1,)))


def conv_transpose(g):
    x = g.pick(4)
    size, strides = ([g.between(1, most) for _ in range(2)] for most in (4, 3))
    group = g.divisor(x.fixed(1)) if g.chance(0.2) else 1
    features = -(-g.extent() // group)
    require(x.arrays[0].size * features * math.prod(size) <= MOST_MULTIPLIES)
    return g.ConvTranspose(
        x,
        g.weights([x.fixed(1), features, *size], x.shape[1] // group),
        g.floats(features * group) if g.chance() else None,
        group=group,
        strides=strides,
        pads=[g.between(0, (n - 1) // 2) for n in size * 2],
        output_padding=[g.between(0, n - 1) for n in strides],
    )


def pool(g):
    x = _image(g)
    window = _window(g, x, (1, 2, 2, 3, 3, 5)) | {"ceil_mode": int(g.chance(0.2))}
    if g.chance():
        y = g.MaxPool(x, **window)
        return g.quantized(y, like=x) if x.integers and g.chance(0.7) else y
    require(max(window["dilations"]) == 1)  # or a window may hold only padding
    return g.AveragePool(x, **window, count_include_pad=g.choice(0, 1))


def global_pool(g):
    x = _image(g)
    y = g.node(g.choice("GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"), x)
    if g.chance():
        return y
    y = g.quantized(y) if g.is_quantized else y
    gate = g.Sigmoid(_convolved(g, y, x.fixed(1), 1, _window(g, y, (1,))))
    return g.Mul(x, g.quantized(gate) if g.is_quantized else gate)


def resize(g):
    x = g.pick(4)
    scales = g.constant(np.array([1, 1, *(g.choice(2, 2, 2, 1, 3, 0.5) for _ in range(2))]), verbatim=True)
    if g.chance():
        mode = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        mode = {"mode": "linear", "coordinate_transformation_mode": g.choice("half_pixel", "asymmetric")}
    y = g.Resize(x, None, scales, **mode)
    require(y.shape != x.shape)  # onnxruntime then copies, whatever the scales
    return y


def channel_norm(g):
    x = _image(g)
    scale, bias, mean = (g.floats(x.fixed(1)) for _ in range(3))
    return g.choice(
        lambda: g.BatchNormalization(x, scale, bias, mean, g.rng.uniform(0.5, 2, x.shape[1])),
        lambda: g.BatchNormalization(x, scale, bias, mean, g.rng.uniform(0.5, 2, x.shape[1])),
        lambda: g.InstanceNormalization(x, scale, bias, epsilon=1e-2),
    )()


def integer_product(g):
    """Exact int32 sums of bytes."""
    dtypes = g.choice("uint8", "int8"), g.choice("uint8", "int8")
    zeros = [np.array(g.choice(0, g.between(0, 127)), dtype) for dtype in dtypes]
    is_conv = g.chance()
    x = g.input(g.new_shape(4 if is_conv else g.between(2, 3)), dtypes[0])
    window = _window(g, x) if is_conv else {}
    shape = [g.extent(), x.fixed(1), *window["kernel_shape"]] if is_conv else [x.fixed(-1), g.extent()]
    require(x.arrays[0].size * math.prod(shape) // x.shape[1 if is_conv else -1] <= MOST_MULTIPLIES)
    weights = g.input(shape, dtypes[1]) if g.chance(0.3) else g.rng.integers(0, 256, shape).astype(dtypes[1])
    return g.node("ConvInteger" if is_conv else "MatMulInteger", x, weights, *zeros, **window)
