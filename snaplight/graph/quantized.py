"""Integer operators as TE definitions, in the model's own layout (batch, channels, positions...).

Call them through `emit`. `conv` and `matmul` give int32 sums, and `rescale` brings those
to 8 bits; fusion joins the two. Rounding is in fixed point, half up, and within one step of float rounding.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from tvm import ir, relax, te, tirx

from snaplight.analysis.expressions import Expr, all_of, cast, dtype_of, index

# A zero point is a number, or a tensor of one element or of one for each row or output channel.
Zero: TypeAlias = int | te.Tensor

FRACTION_BITS = 15  # of a multiplier: HVX multiplies 32 by 16 bits in one instruction
SATURATING_STEPS = 1024  # a result this far from zero is clamped, whatever the zero point
LOW_BITS = 7  # HVX multiplies bytes by bytes, so a sum's multipliers are split at this bit
LEAST_SUM_BITS = 11  # of a sum's fraction: rounding two multipliers then costs an eighth of a step
MOST_RATIO = 2.0**40  # of two scales in a sum, which must fit 64 bits


@dataclass(frozen=True)
class Quantization:
    """A real number is `scale * (integer - zero)`. A result is also clamped to the integers `clamp`."""

    scale: float
    zero: int
    dtype: str
    clamp: tuple[int, int] | None = None

    def saturate(self, value: Expr) -> Expr:
        limits = np.iinfo(self.dtype)
        low, high = self.clamp or (limits.min, limits.max)
        return cast(tirx.max(tirx.min(value, min(high, limits.max)), max(low, limits.min)), self.dtype)


@dataclass(frozen=True)
class Window:
    """How a filter slides. `padding` has all the starts and then all the ends, as in ONNX."""

    size: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[int]
    dilations: Sequence[int]
    ceil_mode: bool = False

    def outputs(self, inputs: Sequence[int]) -> list[int]:
        counts = []
        for n, extent in enumerate(inputs):
            before, after, stride = self.padding[n], self.padding[n + len(inputs)], self.strides[n]
            room = extent + before + after - (self.size[n] - 1) * self.dilations[n] - 1
            count = room // stride + 1
            # A last, partial window counts only if it starts before the end of the input.
            counts.append(count + (self.ceil_mode and room % stride > 0 and count * stride < extent + before))
        return counts

    def taps(self) -> list[Any]:
        return [te.reduce_axis((0, extent), f"tap{n}") for n, extent in enumerate(self.size)]

    def positions(self, pixels: Sequence[Expr], taps: Sequence[Expr]) -> list[Expr]:
        """In the padded input."""
        moves = zip(pixels, self.strides, taps, self.dilations, strict=True)
        return [pixel * stride + tap * dilation for pixel, stride, tap, dilation in moves]

    def padded(self, data: te.Tensor, fill: Expr) -> te.Tensor:
        inputs = _positions(data)
        last = self.positions([n - 1 for n in self.outputs(inputs)], [n - 1 for n in self.size])
        if not any(self.padding) and all(at < n for at, n in zip(last, inputs, strict=True)):
            return data

        def element(*at: Expr) -> Expr:
            inner = [position - before for position, before in zip(at[2:], self.padding, strict=False)]
            inside = all_of(tirx.all(one >= 0, one < n) for one, n in zip(inner, inputs, strict=True))
            return tirx.if_then_else(inside, data(*at[:2], *inner), cast(fill, dtype_of(data(*at))))

        return te.compute([*data.shape[:2], *(at + 1 for at in last)], element, "padded")


def emit(
    builder: relax.BlockBuilder, definition: Callable[..., te.Tensor], *args: Any, **named: Any
) -> ir.Var:
    """`builder.emit_te(definition, ...)`, which by itself refuses a `Window` or a `Quantization`."""
    return emit_as(builder, definition.__name__, definition, *args, **named)


def emit_as(
    builder: relax.BlockBuilder, name: str, definition: Callable[..., te.Tensor], /, *args: Any, **named: Any
) -> ir.Var:
    """As `emit`, with a name for the kernel."""
    given: dict[Any, Any] = dict(enumerate(args)) | named
    tensors = {key: value for key, value in given.items() if isinstance(value, ir.Expr)}

    def define(*placeholders: te.Tensor) -> te.Tensor:
        own = given | dict(zip(tensors, placeholders, strict=True))
        return definition(*(own[n] for n in range(len(args))), **{key: own[key] for key in named})

    return builder.emit_te(define, *tensors.values(), primfunc_name_hint=name)


def fixed_point(scales: float | np.ndarray) -> np.ndarray:
    """The int32 table that `rescale` takes for these ratios of scales, with one column for each.

    Its rows are multipliers and right shifts. Ratios of a half or more add rows of bounds and left shifts.
    """
    ratios = np.clip(np.asarray(scales, "float64").reshape(-1), -SATURATING_STEPS, SATURATING_STEPS)
    fractions, exponents = np.frexp(ratios)
    multipliers = np.minimum(np.rint(fractions * 2**FRACTION_BITS), 2**FRACTION_BITS - 1)
    shifts = np.where(ratios != 0, -1 - exponents, 0)
    rows = [np.where(shifts > 31, 0, multipliers), np.clip(shifts, 0, 31)]
    if (shifts < 0).any():
        rows += [np.where(shifts < 0, 2 * SATURATING_STEPS, 2**31 - 1), np.maximum(-shifts, 0)]
    return np.array(rows).astype("int32")


def conv(
    data: te.Tensor,
    weight: te.Tensor,
    data_zero: Zero,
    weight_zero: Zero,
    window: Window,
    groups: int = 1,
) -> te.Tensor:
    """The int32 sums. `weight` is (output channels, input channels of a group, taps...)."""
    features, channels, *_ = _shape(weight)
    padded = window.padded(data, _zero(data_zero, 0))
    channel, taps = te.reduce_axis((0, channels), "channel"), window.taps()

    def element(*at: Expr) -> Expr:
        batch, feature, *pixels = at
        first = feature // (features // groups) * channels if groups > 1 else 0
        value = _centred(padded(batch, first + channel, *window.positions(pixels, taps)), data_zero, 0)
        product = value * _centred(weight(feature, channel, *taps), weight_zero, feature)
        return te.sum(product, [channel, *taps])

    return te.compute([data.shape[0], features, *window.outputs(_positions(data))], element, "conv")


def matmul(
    a: te.Tensor, b: te.Tensor, a_zero: Zero = 0, b_zero: Zero = 0, transpose_b: bool = False
) -> te.Tensor:
    """The int32 sums, for operands of rank 2 or more. Batch axes broadcast."""
    batch = _joint_shape(_shape(a)[:-2], _shape(b)[:-2])
    k = te.reduce_axis((0, _shape(a)[-1]), "k")

    def element(*at: Expr) -> Expr:
        *outer, row, column = at
        left = _broadcast(a, [*outer, row, k])
        right = _broadcast(b, [*outer, column, k] if transpose_b else [*outer, k, column])
        return te.sum(_centred(left, a_zero, row) * _centred(right, b_zero, column), k)

    return te.compute([*batch, a.shape[-2], b.shape[-2 if transpose_b else -1]], element, "matmul")


def rescale(
    sums: te.Tensor,
    ratio: float | te.Tensor,
    output: Quantization,
    bias: te.Tensor | None = None,
    axis: int = 1,
) -> te.Tensor:
    """`(sums + bias) * ratio + output.zero`, rounded and clamped. `output.scale` is not used.

    `ratio` is a number, or the table of `fixed_point`. Its columns and `bias` run along `axis`.
    """

    def column(at: Sequence[Expr]) -> list[Expr]:
        if not isinstance(ratio, te.Tensor):
            return _column(ratio)
        return [_broadcast(ratio, [row, at[axis]]) for row in range(_shape(ratio)[0])]

    if bias is None:
        return _rescaled(sums, column, output, "rescale")
    biased = te.compute(sums.shape, lambda *at: sums(*at) + _broadcast(bias, [at[axis]]), "biased")
    return _rescaled(biased, column, output, "rescale")


def requantize(data: te.Tensor, given: Quantization, output: Quantization) -> te.Tensor:
    return _weighted_sum([(data, given)], output)


def add(
    a: te.Tensor, b: te.Tensor, a_given: Quantization, b_given: Quantization, output: Quantization
) -> te.Tensor:
    """The operands broadcast. A negative scale subtracts."""
    return _weighted_sum([(a, a_given), (b, b_given)], output)


def multiply(
    a: te.Tensor, b: te.Tensor, a_given: Quantization, b_given: Quantization, output: Quantization
) -> te.Tensor:
    """The operands broadcast."""
    column = _column(a_given.scale * b_given.scale / output.scale)

    def element(*at: Expr) -> Expr:
        return _centred(_broadcast(a, at), a_given.zero, 0) * _centred(_broadcast(b, at), b_given.zero, 0)

    products = te.compute(_joint_shape(_shape(a), _shape(b)), element, "products")
    return _rescaled(products, lambda _: column, output, "multiply")


def lookup(data: te.Tensor, table: te.Tensor) -> te.Tensor:
    """`table` has 256 results, for the integers of the data's type in rising order."""
    lowest = int(np.iinfo(str(data.dtype)).min)
    return te.compute(data.shape, lambda *at: table(_centred(data(*at), lowest, 0)), "lookup")


def max_pool(data: te.Tensor, window: Window) -> te.Tensor:
    lowest = tirx.const(int(np.iinfo(str(data.dtype)).min), "int32")
    return _pool(data, window, lowest, te.max, "max_pool")


def average_pool(
    data: te.Tensor, window: Window, given: Quantization, output: Quantization, count_padding: bool = False
) -> te.Tensor:
    inputs = _positions(data)
    sums = _pool(data, window, _zero(given.zero, 0), lambda x, taps: te.sum(cast(x, "int32"), taps), "sums")

    def count(n: int, pixel: Any, indicator: Callable[[Any, Any], Any]) -> Any:
        """How many taps along axis `n` are divided by."""
        before, after = window.padding[n], window.padding[n + len(inputs)]
        start, end = (0, before + inputs[n] + after) if count_padding else (before, before + inputs[n])
        positions = (pixel * window.strides[n] + tap * window.dilations[n] for tap in range(window.size[n]))
        return sum(indicator(start <= one, one < end) for one in positions)

    counts = [
        {count(n, pixel, lambda a, b: a and b) for pixel in range(extent)}
        for n, extent in enumerate(window.outputs(inputs))
    ]
    divisors = sorted({max(math.prod(one), 1) for one in itertools.product(*counts)})
    table = fixed_point(given.scale / output.scale / np.array(divisors))

    def column_at(at: Sequence[Expr]) -> list[Expr]:
        column = [tirx.const(int(one), "int32") for one in table[:, 0]]
        for n, divisor in enumerate(divisors[1:], 1):
            own = (count(m, one, lambda a, b: cast(tirx.all(a, b), "int32")) for m, one in enumerate(at[2:]))
            test = tirx.EQ(functools.reduce(tirx.Mul, own), tirx.const(divisor, "int32"))
            column = [tirx.Select(test, int(new), old) for new, old in zip(table[:, n], column, strict=True)]
        return column

    centred = te.compute(sums.shape, lambda *at: sums(*at) - given.zero * math.prod(window.size), "centred")
    return _rescaled(centred, column_at, output, "average_pool")


def global_average_pool(data: te.Tensor, given: Quantization, output: Quantization) -> te.Tensor:
    size = _positions(data)
    return average_pool(
        data, Window(size, [1] * len(size), [0, 0] * len(size), [1] * len(size)), given, output
    )


def _pool(data: te.Tensor, window: Window, fill: Expr, fold: Callable[..., Expr], name: str) -> te.Tensor:
    padded, taps = window.padded(data, fill), window.taps()
    shape = [*data.shape[:2], *window.outputs(_positions(data))]
    return te.compute(shape, lambda *at: fold(padded(*at[:2], *window.positions(at[2:], taps)), taps), name)


def _rescaled(
    totals: te.Tensor, column: Callable[[Sequence[Expr]], list[Expr]], output: Quantization, name: str
) -> te.Tensor:
    """`total * multiplier / 2 ** (16 + shift)`, rounded. Only the last bit is kept until the rounding.

    The totals are a tensor, or TVM's simplifier would spread the 64-bit product over their terms.
    """

    def bounded(*at: Expr) -> Expr:
        _, _, bound, shift = column(at)
        return tirx.max(tirx.min(totals(*at), bound), -bound) << shift

    is_boosted = len(column([index(0)] * len(totals.shape))) > 2
    factors = te.compute(totals.shape, bounded, "bounded") if is_boosted else totals

    def element(*at: Expr) -> Expr:
        multiplier, shift, *_ = column(at)
        product = cast(factors(*at), "int64") * cast(cast(multiplier, "int16"), "int64")
        halves = cast(product >> tirx.const(FRACTION_BITS, "int64"), "int32") >> shift
        return output.saturate((halves + (2 * output.zero + 1)) >> 1)

    return te.compute(totals.shape, element, name)


def _weighted_sum(terms: Sequence[tuple[te.Tensor, Quantization]], output: Quantization) -> te.Tensor:
    ratios = _bounded_ratios([given.scale / output.scale for _, given in terms])
    shift, dtype = _sum_format(sum(map(abs, ratios)))
    multipliers = [round(ratio * 2**shift) for ratio in ratios]
    offset = (2 * output.zero + 1) << (shift - 1)
    offset -= sum(one * given.zero for one, (_, given) in zip(multipliers, terms, strict=True))

    def element(*at: Expr) -> Expr:
        products = (
            cast(_broadcast(tensor, at), dtype) * tirx.const(multiplier, dtype)
            for (tensor, _), multiplier in zip(terms, multipliers, strict=True)
        )
        return output.saturate((functools.reduce(tirx.Add, products) + tirx.const(offset, dtype)) >> shift)

    return te.compute(_joint_shape(*(_shape(tensor) for tensor, _ in terms)), element, "weighted_sum")


def _bounded_ratios(ratios: Sequence[float]) -> list[float]:
    """Smaller ones that saturate the same sums. Two huge ones shrink together, as their terms may cancel."""
    most = SATURATING_STEPS if len(ratios) == 1 else MOST_RATIO
    excess = max(1, min(map(abs, ratios)) * SATURATING_STEPS / MOST_RATIO)
    return [min(max(ratio / excess, -most), most) for ratio in ratios]


def _sum_format(gain: float) -> tuple[int, str]:
    """The fraction bits and the type of a sum of bytes whose ratios add up to `gain`."""
    spare = math.floor(math.log2(125 / (1 + gain)))
    # With the first, the sum's upper part fits 16 bits. With the second, all of it fits 32.
    for shift in (LOW_BITS + spare, 15 + spare):
        if shift >= LEAST_SUM_BITS:
            return shift, "int32"
    return LEAST_SUM_BITS, "int64"


def _column(ratio: float) -> list[Expr]:
    return [tirx.const(int(one), "int32") for one in fixed_point(ratio)[:, 0]]


def _zero(zero: Zero, position: Expr | int) -> Expr:
    if not isinstance(zero, te.Tensor):
        return tirx.const(int(zero), "int32")
    return cast(zero(*(0 if _is_one(extent) else position for extent in _shape(zero))), "int32")


def _centred(value: Expr, zero: Zero, position: Expr | int) -> Expr:
    return cast(value, "int32") - _zero(zero, position)


def _broadcast(tensor: te.Tensor, at: Sequence[Expr | int]) -> Expr:
    shape = _shape(tensor)
    own = at[len(at) - len(shape) :]
    return tensor(*(0 if _is_one(extent) else position for position, extent in zip(own, shape, strict=True)))


def _joint_shape(*shapes: Sequence[Any]) -> list[Any]:
    """What they broadcast to. Of two symbolic extents, the first stands for both."""
    columns = list(itertools.zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]
    np.broadcast_shapes(
        *([one if isinstance(one, int) else 1 for one in shape] for shape in shapes)
    )  # a check
    return [next((one for one in column if not _is_one(one)), 1) for column in columns]


def _is_one(extent: Any) -> bool:
    return isinstance(extent, int) and extent == 1


def _positions(data: te.Tensor) -> list[int]:
    if not all(isinstance(extent, int) for extent in _shape(data)[2:]):
        raise ValueError("an integer conv or pool needs positions of a fixed size")
    return _shape(data)[2:]


def _shape(tensor: te.Tensor) -> list[Any]:
    """An extent is an integer, or an expression if it is symbolic."""
    return [extent.value if isinstance(extent, tirx.IntImm) else extent for extent in tensor.shape]
