"""Steps that move elements of any type."""

import functools

import numpy as np

from tests.fuzz.graphs import require


def move(*ranks):
    """Makes a step of a function of one value. Quantised results mostly keep their source's scale."""

    def decorate(function):
        @functools.wraps(function)
        def step(g):
            x = g.pick(*ranks, floats=False)
            require(x.rank > 0)
            y = function(g, x)
            return g.quantized(y, like=x) if x.integers and not isinstance(y, list) and g.chance(0.7) else y

        return step

    return decorate


def _fixed_axis(g, x):
    require(x.fixed_axes)
    return g.choice(*x.fixed_axes)


@move()
def transpose(g, x):
    return g.Transpose(x, perm=g.random.sample(range(x.rank), x.rank))


@move()
def reshape(g, x):
    return g.choice(
        lambda: g.regrouped(x, g.between(1, 5)),
        lambda: g.regrouped(g.regrouped(x, g.between(1, 3)), g.between(2, 5)),
        lambda: g.Flatten(x, axis=g.between(0, x.rank)),
        lambda: g.Unsqueeze(x, [g.between(0, x.rank)]),
    )()


@move()
def slice_(g, x):
    axes, ranges = g.random.sample(range(x.rank), g.between(1, min(x.rank, 2))), []
    for extent in (x.shape[axis] for axis in axes):
        if isinstance(extent, int):
            first, last = sorted(g.between(0, extent - 1) for _ in range(2))
            first = g.choice(first, first, 0, first // 4 * 4)
            ranges.append(
                (last, first - extent - 1, -1) if g.chance(0.15) else (first, last + 1, g.choice(1, 1, 2))
            )
        else:
            ranges.append(g.choice((-1, 2**62, 1), (0, 1, 1), (0, 2**62, 2)))
    starts, ends, strides = map(list, zip(*ranges, strict=True))
    return g.Slice(x, starts, ends, axes, strides)


@move()
def split(g, x):
    axis = _fixed_axis(g, x)
    count = g.between(2, min(x.shape[axis], 3))
    cuts = [0, *sorted(g.random.sample(range(1, x.shape[axis]), count - 1)), x.shape[axis]]
    return g.Split(x, np.diff(cuts), axis=axis, outputs=count)


@move()
def concat(g, x):
    axis, parts = g.choice(g.between(0, x.rank - 1), min(1, x.rank - 1), x.rank - 1), [x]

    def others(value):
        return value.dtype, value.rank, value.shape[:axis], value.shape[axis + 1 :]

    for _ in range(g.choice(1, 1, 1, 2, 3, 6)):
        if g.chance(0.6):
            parts.append(g.choice(x, *(one for one in g.results if others(one) == others(x))))
        else:
            extent = g.choice(*g.sizes[0], g.extent(), g.extent())
            parts.append(g.input([*x.shape[:axis], extent, *x.shape[axis + 1 :]], x.dtype))
    g.read += parts
    return g.Concat(*g.random.sample(parts, len(parts)), axis=axis)


@move()
def pad(g, x):
    mode = g.choice("constant", "constant", "constant", "edge", "reflect")
    most = [min(extent - 1, 3) if isinstance(extent, int) else 0 for extent in x.shape]
    pads = [g.between(0, n if mode == "reflect" else 3) * g.chance(0.4) for n in most * 2]
    return g.Pad(x, pads, g.choice(None, 1.5) if x.dtype == "float32" else None, mode=mode)


@move()
def repeat(g, x):
    if g.chance():
        return g.Tile(x, [g.choice(1, 1, 2, 3) for _ in x.shape])
    return g.Expand(x, [g.choice(1, 3), *(g.between(1, 5) if extent == 1 else 1 for extent in x.shape)][-5:])


@move()
def gather(g, x):
    axis = _fixed_axis(g, x)
    shape, extent = [g.between(1, 6) for _ in range(g.between(0, 2 if x.rank < 5 else 1))], x.shape[axis]
    if g.chance():
        return g.Gather(x, g.rng.integers(-extent, extent, shape), axis=axis)
    if g.chance(0.7):
        return g.Gather(x, g.input(shape, g.choice("int32", "int64"), below=extent), axis=axis)
    return g.GatherElements(x, g.input(x.shape, "int64", below=extent), axis=axis)


@move(4)
def shuffle(g, x):
    if g.chance():
        block = g.choice(2, 2, 3)
        return g.choice(
            lambda: g.DepthToSpace(x, blocksize=block, mode=g.choice("DCR", "CRD")),
            lambda: g.SpaceToDepth(x, blocksize=block),
        )()
    groups = g.divisor(x.fixed(1))
    grouped = g.reshaped(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    return g.reshaped(g.Transpose(grouped, perm=[0, 2, 1, 3, 4]), x.shape)


@move(2, 3, 4)
def triangle(g, x):
    return g.Trilu(x, np.array(g.between(-2, 2)), upper=g.choice(0, 1))
