"""Random TE functions that are nearly convs, matmuls, pools, norms and attention, with their numpy results.

A graph gives the rules only what its passes make. Users give them anything, and a rule that takes a near miss
for the real thing is wrong.
"""

import functools
import operator
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from tvm import te, tirx

MOST_POINTS = 300_000  # of one block
MOST_LENGTH = 32  # what a symbolic axis usually takes of those
_TE = SimpleNamespace(
    read=lambda tensor, indices: tensor.te(*indices),
    where=lambda test, value, other: tirx.if_then_else(test, value, tirx.const(other, value.ty.dtype)),
    cast=lambda value, dtype: value.astype(dtype),
    all=tirx.all,
    max=tirx.max,
    min=tirx.min,
    exp=tirx.exp,
    sqrt=tirx.sqrt,
)
_NUMPY = SimpleNamespace(
    read=lambda tensor, indices: tensor.array[tuple(map(np.mod, indices, tensor.array.shape))],
    where=np.where,
    cast=lambda value, _: value,
    all=lambda *tests: functools.reduce(np.logical_and, tests),
    max=np.maximum,
    min=np.minimum,
    exp=np.exp,
    sqrt=np.sqrt,
)


@dataclass(frozen=True, eq=False)
class Axis:
    """Also an index: a function of a point, with the extent that it spans."""

    extent: int
    size: object = None  # the extent in TIR, if it is symbolic
    formula: object = None

    def __call__(self, point):
        return self.formula(point) if self.formula else point[self]

    @property
    def declared(self):
        return self.extent if self.size is None else self.size


@dataclass(frozen=True, eq=False)
class Tensor:
    te: te.Tensor
    array: np.ndarray  # in float64, which holds the integers exactly
    axes: tuple

    def at(self, indices):
        return lambda ops, point: ops.read(self, [index(point) for index in indices])


class Function:
    """A value is a function of the operations, TE's or numpy's, and of a point."""

    def __init__(self, seed, dtype, largest, length=None):
        """`length` is that of one symbolic axis. The function is the same whatever it is."""
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.dtype, self.largest, self.length = dtype, largest, length
        self.inputs, self.tensors, self.room = [], [], MOST_POINTS
        self.oddity = self.choice(0.3, 0.6, 1)
        later = (self.pointwise, self.reduced, self.multiplied, self.normalized, self.attended)
        first, *steps = self.choice(
            *[[self.product]] * 5,
            *[[self.filtered]] * 2,
            [self.plain, self.choice(self.pointwise, self.reduced)],
            [self.plain, self.choice(self.normalized, self.attended)],
            [self.plain, self.normalized, self.multiplied],
            [self.scores, self.attended],
            [self.scores, self.attended],
            [self.choice(self.product, self.plain), *self.random.choices(later, k=self.between(1, 3))],
        )
        result = first()
        for step in steps + [self.pointwise] * self.choice(0, 1, 1, 2):
            result = step(result)
        self.outputs = [one for one in self.tensors if one is result or self.is_odd(0.1)]
        self.func = te.create_prim_func([one.te for one in self.inputs + self.outputs])

    def chance(self, share=0.5):
        return self.random.random() < share

    def is_odd(self, share):
        return self.chance(share * self.oddity)

    def choice(self, *options):
        return self.random.choice(options)

    def between(self, least, most):
        return self.random.randint(least, most)

    def axis(self, *extents):
        extent = self.choice(
            *extents or (1, 4, 8, 16, 32, *(self.between(2, most) for most in (9, 40, 40, 150)))
        )
        extent = max(1, min(extent, self.largest, self.room))
        self.room //= extent
        return Axis(extent)

    def axes(self, count):
        axes = [self.axis() for _ in range(count)]
        if self.length is not None and axes and not self.inputs:
            self.room //= MOST_LENGTH
            axes[self.random.randrange(count)] = symbolic = Axis(self.length, te.var("n", "int64"))
            self.input([symbolic])  # others may have only `n + 2`
        return axes

    def input(self, axes, dtype=None, least=-3, most=3):
        dtype = dtype or self.dtype
        array = self.rng.integers(least, most + 1, [axis.extent for axis in axes])
        array = array if "int" in dtype else array / 4
        placeholder = te.placeholder([axis.declared for axis in axes], dtype, f"x{len(self.inputs)}")
        self.inputs.append(Tensor(placeholder, array.astype("float64"), _fresh(axes)))
        return self.inputs[-1]

    def compute(self, axes, value, fold=None, over=()):
        def element(*indices):
            summed = [te.reduce_axis((0, axis.declared)) for axis in over]
            term = value(
                _TE, dict(zip([*axes, *over], [*indices, *(one.var for one in summed)], strict=True))
            )
            return getattr(te, fold)(term, summed) if over else term

        extents = [axis.extent for axis in (*axes, *over)]
        point = dict(zip([*axes, *over], np.indices(extents, sparse=True), strict=True))
        array = np.broadcast_to(value(_NUMPY, point), extents)
        array = getattr(np, fold)(array, tuple(range(len(axes), len(extents)))) if over else array
        made = te.compute([axis.declared for axis in axes], element, f"y{len(self.tensors)}")
        self.tensors.append(Tensor(made, np.asarray(array), _fresh(axes)))
        return self.tensors[-1]

    def muddled(self, indices):
        """Mostly the same indices, or else some that reach the same points in another way."""
        indices = list(indices)
        if self.is_odd(0.15):
            self.random.shuffle(indices)
        fixed = [n for n, index in enumerate(indices) if index.size is None]
        if not fixed or not self.is_odd(0.35):
            return indices
        one, step = indices[n := self.choice(*fixed)], self.choice(2, 3, 4, 4, 8)
        last, other = one.extent - 1, indices[self.choice(*fixed)]
        indices[n : n + 1] = self.choice(
            [_index(one.extent, lambda at: last - one(at))],
            [_index(one.extent + step, lambda at: one(at) + step // 2)],
            [_index(one.extent * step, lambda at: one(at) * step)],
            [_index(one.extent, lambda at: (one(at) + step) % one.extent)],
            [_index(last // step + 1, lambda at: one(at) // step)],
            [_index(step, lambda at: one(at) % step)],
            [_index(last // step + 1, lambda at: one(at) // step), _index(step, lambda at: one(at) % step)],
            [_index(one.extent + other.extent, lambda at: one(at) + other(at))],
            [_index(one.extent + other.extent, lambda at: last - one(at) + other(at))],
            [_index(step, lambda _: step - 1), one],
            [one, one],
        )
        if len(indices) > 1 and indices[-2].size is None and indices[-1].size is None and self.chance(0.3):
            *indices, high, low = indices
            indices.append(_index(high.extent * low.extent, lambda at: high(at) * low.extent + low(at)))
        return indices

    def operand(self, indices, margins=()):
        """A new input's value at the indices. Those that have a margin reach that far into padding."""
        indices = list(indices) if margins else self.muddled(indices)
        own, margins = _fresh(indices), [dict(margins).get(index, 0) for index in indices]
        inner = [
            _index(one.extent - 2 * n, lambda at, one=one, n=n: one(at) - n) if n else one
            for one, n in zip(own, margins, strict=True)
        ]
        value, fill = self.decoded(inner), self.choice(0, 0, 0, 1)

        def padded(ops, at):
            tests = [ops.all(one(at) >= 0, one(at) < one.extent) for one in inner if one not in own]
            return ops.where(ops.all(*tests), value(ops, at), fill) if tests else value(ops, at)

        if self.chance(0.7 if any(margins) else 0.1):
            return self.compute(own, padded).at(indices)
        return lambda ops, at: padded(ops, {a: b(at) for a, b in zip(own, indices, strict=True)})

    def decoded(self, indices):
        dtype, zero = self.dtype, self.choice(0, 0, 2)
        if self.chance(0.85 if dtype == "int32" else 0.1):
            narrow = self.choice(("int8", -128, 127), ("uint8", 0, 255)) if dtype == "int32" else ("int8",)
            integers = self.input(indices, *narrow).at(indices)
            if dtype == "int32":
                return lambda ops, at: ops.cast(integers(ops, at), dtype) - zero
            scale = self.broadcast(indices)
            return lambda ops, at: (ops.cast(integers(ops, at), dtype) - zero) * scale(ops, at)
        if indices and indices[0].size is None and self.chance(0.05):
            rows = self.input(indices[:1], "int32", 0, 4).at(indices[:1])
            table = self.input([Axis(5), *indices[1:]])
            return lambda ops, at: ops.read(
                table, [rows(ops, at).astype("int32"), *(one(at) for one in indices[1:])]
            )
        return self.input(indices).at(indices)

    def broadcast(self, axes):
        share = self.choice(0.3, 0.6, 1)
        indices = self.muddled(axis for axis in axes if self.chance(share))
        return self.input(indices).at(indices)

    def masked(self, value, axes, other=0):
        if len(axes) < 2 or not self.is_odd(0.15):
            return value
        (one, two), slack = self.random.sample(axes, 2), self.between(0, 2)
        return lambda ops, at: ops.where(one(at) <= two(at) + slack, value(ops, at), other)

    def plain(self):
        return self.input(self.axes(self.between(1, 4)))

    def scores(self):
        depth, keys = self.axis(4, 8, 16, 6), self.axis()
        *heads, queries = self.axes(self.between(1, 3))
        query, key = self.operand([*heads, queries, depth]), self.operand([*heads, keys, depth])
        return self.compute(
            [*heads, queries, keys], lambda ops, at: query(ops, at) * key(ops, at), "sum", [depth]
        )

    def windows(self, pixels, taps):
        """The indices that slide, and how far some of them reach into padding."""
        windows, margins = pixels[len(taps) :], {}
        for pixel, tap in zip(pixels, taps, strict=False):
            windows.append(window := _window(pixel, tap, self.choice(1, 1, 2, 3), self.choice(1, 1, 1, 2)))
            if self.chance() and pixel.size is None:
                margins[window] = min(self.between(1, 2), (window.extent - 1) // 2)
        return windows, margins

    def filtered(self):
        """A depthwise conv or a pool."""
        taps = [self.axis(1, 2, 3, 3, 5) for _ in range(self.between(1, 2))]
        before, after = self.choice(([self.axis()], []), ([], [self.axis()]), ([self.axis()], [self.axis(4)]))
        pixels = self.axes(len(taps))
        (windows, margins), axes = self.windows(pixels, taps), [*before, *pixels, *after]
        data = self.operand([*before, *windows, *after], margins)
        if self.chance(0.4):
            return self.compute(axes, self.masked(data, axes + taps), self.choice("sum", "max", "min"), taps)
        weight = self.operand([*before, *taps, *after])
        return self.compute(axes, lambda ops, at: data(ops, at) * weight(ops, at), "sum", taps)

    def product(self):
        lane, part = ([self.axis(4)] if self.chance(share) else [] for share in (0.6, 0.4))
        taps = [self.axis(1, 2, 3, 3, 5) for _ in range(self.choice(0, 0, 1, 2, 2))]
        channels, slices = ([self.axis()] if self.chance(0.85) else [] for _ in range(2))
        pixels = self.axes(len(taps) or self.between(0, 2))
        batch = [self.axis(1, 1, 2, 3)] if self.chance(0.6) else []
        windows, margins = self.windows(pixels, taps)
        axes = [*batch, *slices, *pixels, *lane] if lane or self.chance() else [*batch, *pixels, *slices]
        over = [*channels, *taps, *part]
        data = self.choice(
            [*batch, *channels, *windows, *part],
            [*batch, *channels, *windows, *part],
            [*batch, *windows, *channels, *part],
            [*batch, *slices, *channels, *windows, *part, *lane],
        )
        weights = self.choice(
            [*slices, *channels, *part, *taps, *lane],
            [*slices, *channels, *taps, *part, *lane],
            [*batch, *channels, *part, *taps, *slices, *lane],
        )
        for indices in (data, weights):
            if axes + over and self.is_odd(0.1):
                indices.insert(0, self.choice(*axes, *over))
            if indices and self.is_odd(0.1) and (dropped := self.choice(*indices)).size is None:
                indices.remove(dropped)
        first = self.operand(data, margins)
        second = self.operand(weights)
        combine, fold = self.choice(
            *[(operator.mul, "sum")] * 8, (operator.add, "max"), (operator.mul, "min")
        )
        term = self.masked(lambda ops, at: combine(first(ops, at), second(ops, at)), axes + over)
        return self.compute(axes, term, fold, over)

    def pointwise(self, x):
        indices, axes = list(x.axes), list(x.axes)
        fixed = [n for n, axis in enumerate(axes) if axis.size is None]
        if fixed and self.is_odd(0.25):
            extent = axes[n := self.choice(*fixed)].extent
            one, two = Axis(extent), Axis(2)
            half, longer = Axis(-(-extent // 2)), Axis(extent + 1)
            axes[n : n + 1], formula = self.choice(
                ([one], lambda at: extent - 1 - at[one]),
                ([half], lambda at: at[half] * 2),
                ([half], lambda at: at[half]),
                ([half, two], lambda at: (at[half] * 2 + at[two]) % extent),
                ([longer], lambda at: at[longer] % extent),
                ([one, two], lambda at: at[one]),
                ([], lambda _: extent // 2),
            )
            indices[n] = _index(extent, formula)
        if self.is_odd(0.2):
            self.random.shuffle(axes)
        own, other, limit = x.at(indices), self.broadcast(axes), self.choice(0, 1)
        value = self.choice(
            lambda ops, at: own(ops, at) + other(ops, at),
            lambda ops, at: own(ops, at) * other(ops, at),
            lambda ops, at: ops.max(own(ops, at) + other(ops, at), limit),
            lambda ops, at: ops.min(own(ops, at), other(ops, at)),
        )
        return self.compute(axes, self.masked(value, axes))

    def parted(self, x):
        """Some of its axes, most often the last alone, and the others."""
        over = list(x.axes[-1:]) if not self.is_odd(0.4) else [axis for axis in x.axes if self.chance()]
        return over, [axis for axis in x.axes if axis not in over]

    def reduced(self, x):
        over, rows = self.parted(x)
        return self.compute(rows, x.at(x.axes), self.choice("sum", "sum", "max", "min"), over)

    def multiplied(self, x, parts=None):
        (over, rows), feature = parts or self.parted(x), Axis(self.choice(1, 3, 4, 8, 16))
        shared = rows[: self.choice(0, -1, -1, self.between(0, len(rows)))]
        own, other = x.at(x.axes), self.operand([*shared, *over, feature])
        return self.compute([*rows, feature], lambda ops, at: own(ops, at) * other(ops, at), "sum", over)

    def statistic(self, value, fold, over, rows):
        """Now and then it is another row's."""
        fixed = [axis for axis in rows if axis.size is None]
        turned = self.choice(*fixed) if fixed and self.is_odd(0.1) else None
        indices = [
            _index(one.extent, lambda at: turned.extent - 1 - at[turned]) if one is turned else one
            for one in rows
        ]
        return self.compute(rows, value, fold, over).at(indices)

    def normalized(self, x):
        (over, rows), own = self.parted(x), x.at(x.axes)
        if self.dtype == "int32" or self.chance():
            peak = self.statistic(own, self.choice("max", "min"), over, rows)
            return self.compute(x.axes, lambda ops, at: own(ops, at) - peak(ops, at))
        energy = self.statistic(lambda ops, at: own(ops, at) * own(ops, at), "sum", over, rows)
        return self.compute(x.axes, lambda ops, at: own(ops, at) / ops.sqrt(energy(ops, at) + 1))

    def attended(self, x):
        if self.dtype == "int32":
            return self.multiplied(x)
        over, rows = parts = self.parted(x)
        own = self.masked(x.at(x.axes), list(x.axes), -8)
        peak = self.compute(rows, own, "max", over).at(rows)
        powers = self.compute(x.axes, lambda ops, at: ops.exp(own(ops, at) - peak(ops, at))).at(x.axes)
        mass = self.statistic(powers, "sum", over, rows)
        weights = self.compute(x.axes, lambda ops, at: powers(ops, at) / mass(ops, at))
        parts = [[weights.axes[x.axes.index(axis)] for axis in part] for part in parts]
        return self.multiplied(weights, parts) if self.chance(0.7) else weights


def _index(extent, formula):
    return Axis(extent, None, formula)


def _fresh(indices):
    return tuple(Axis(index.extent, index.size) for index in indices)


def _window(pixel, tap, stride, dilation):
    stride = stride if pixel.size is None else 1
    reach = (tap.extent - 1) * dilation
    size = None if pixel.size is None else pixel.size + reach
    return Axis(
        (pixel.extent - 1) * stride + reach + 1, size, lambda at: at[pixel] * stride + at[tap] * dilation
    )
