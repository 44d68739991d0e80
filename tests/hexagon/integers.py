"""numpy references for the integer operators, written from their definitions."""

import itertools

import numpy as np

from snaplight.graph import quantized


def taps_of(x, window, fill):
    """For each tap, the input that every output reads. `x` is (batch, channels, positions...)."""
    rank, outputs = x.ndim - 2, window.outputs(x.shape[2:])
    padding = [(window.padding[n], window.padding[n + rank] + window.strides[n]) for n in range(rank)]
    x = np.pad(x.astype("int64"), [(0, 0), (0, 0), *padding], constant_values=fill)
    for tap in itertools.product(*map(range, window.size)):
        moves = zip(tap, window.dilations, window.strides, outputs, strict=True)
        yield tap, x[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in moves))]


def conv(x, w, x_zero, w_zero, window, groups=1):
    w = w.astype("int64") - np.reshape(w_zero, [-1] + [1] * (w.ndim - 1))
    w = w.reshape(groups, -1, *w.shape[1:])
    total = 0
    for tap, inputs in taps_of(x, window, x_zero):
        grouped = (inputs - x_zero).reshape(len(x), groups, w.shape[2], -1)
        total = total + (w[(..., *tap)] @ grouped).reshape(len(x), -1, *inputs.shape[2:])
    return total.astype("int32")


def matmul(a, b, a_zero=0, b_zero=0):
    return ((a.astype("int64") - a_zero) @ (b.astype("int64") - b_zero)).astype("int32")


def max_pool(x, window):
    return np.max([inputs for _, inputs in taps_of(x, window, np.iinfo(x.dtype).min)], axis=0).astype(x.dtype)


def clamped(values, output):
    limits = np.iinfo(output.dtype)
    return np.clip(values, *(output.clamp or (limits.min, limits.max))).astype(output.dtype)


def rescale(sums, ratios, output, bias=0, axis=1):
    """One rounding, half up, of the product with a 15-bit multiplier."""
    shape = [-1 if n == axis % sums.ndim else 1 for n in range(sums.ndim)]
    multiplier, shift, *boost = (row.reshape(shape).astype("int64") for row in quantized.fixed_point(ratios))
    bits = 16 + shift - (boost[1] if boost else 0)
    product = (sums.astype("int64") + np.reshape(bias, shape)) * multiplier
    return clamped(((product + (1 << (bits - 1))) >> bits) + output.zero, output)


def steps_from(actual, real, output):
    """How far a result is from the float rounding of `real`, which is in steps of the output."""
    return np.abs(actual.astype("int32") - clamped(np.rint(real) + output.zero, output)).max()


def ratios_for(rng, sums, count):
    """Scales that bring these sums to about the range of a byte."""
    return rng.uniform(0.3, 1, count) * 100 / max(np.abs(sums).max(), 1)
