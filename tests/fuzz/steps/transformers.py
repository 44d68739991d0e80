"""Matmuls, norms, attention and the other steps of transformers, as exporters write them."""

import math

import numpy as np
from onnx import TensorProto

from tests.fuzz.graphs import require
from tests.fuzz.steps.pointwise import activated

CONTRIB = "com.microsoft"
EPSILON = 1e-2  # large enough that a row of equal values is well-conditioned, and that leaving it out shows


def _tokens(g):
    return g.pick(3) if g.chance(0.6) else g.pick(1, 2, 3, 4)


def _swapped(g, x):
    return g.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _projected(g, x, features):
    depth = x.fixed(-1)
    if g.chance(0.25):
        weights = _swapped(g, g.weights([features, depth], depth, axis=0))
    else:
        weights = g.weights([depth, features], depth, axis=1)
    y = g.MatMul(x, weights)
    if g.chance():
        return y
    return g.Add(g.quantized(y), g.weights([features])) if g.is_quantized else g.Add(y, g.floats(features))


def linear(g):
    x = _tokens(g)
    y = _projected(g, x, x.fixed(-1) if g.chance(0.3) else g.extent())
    y = activated(g, y) if g.chance(0.3) else y
    return g.Add(x, y) if y.shape == x.shape and g.chance(0.7) else y


def siblings(g):
    x, features = _tokens(g), g.extent()
    if g.chance():
        return [_projected(g, x, g.choice(features, g.extent())) for _ in range(g.between(2, 3))]
    return g.Mul(activated(g, _projected(g, x, features)), _projected(g, x, features))


def gemm(g):
    x, features, flips = g.pick(2), g.extent(), (g.chance(0.3), g.chance())
    depth = x.fixed(0 if flips[0] else 1)
    weights = g.weights([depth, features][:: -1 if flips[1] else 1], depth, axis=int(not flips[1]))
    factors = {} if g.is_quantized or g.chance() else {"alpha": 0.5, "beta": -2.0}
    bias = g.bias(features, x, weights) if g.chance(0.7) else None
    return g.Gemm(x, weights, bias, transA=int(flips[0]), transB=int(flips[1]), **factors)


def matmul(g):
    """Of any transposition and batch, with a constant, an input or the same value on either side."""
    x = g.pick(1, 2, 3, 4)
    x = _swapped(g, x) if x.rank > 1 and g.chance(0.3) else x
    if x.rank > 1 and g.chance(0.2):
        return g.Mul(g.MatMul(x, _swapped(g, x)), 1 / x.arrays[0].shape[-1])
    is_left, is_flipped = g.chance(0.7), g.chance(0.4)
    depth = x.shape[-1 if is_left or x.rank == 1 else -2]
    batch = [extent if g.chance(0.7) else 1 for extent in x.shape[:-2]]
    batch = g.choice(batch, batch, batch, [], [2, *batch])
    shape = [
        *batch,
        *[depth, g.choice(*g.sizes[0], g.extent(), g.extent())][:: 1 if is_left != is_flipped else -1],
    ]
    shape = [depth] if g.chance(0.1) else shape
    is_constant = all(isinstance(extent, int) for extent in shape) and g.chance(0.3)
    other = g.weights(shape) if is_constant else g.input(shape)
    other = _swapped(g, other) if is_flipped and other.rank > 1 else other
    y = g.MatMul(x, other) if is_left else g.MatMul(other, x)
    return y if g.is_quantized else g.Mul(y, g.sizes[0].get(depth, depth) ** -0.5)


def _wide_tokens(g):
    """And a number of features, mostly so that the weights are too many to be expanded at compile time."""
    x = _tokens(g)
    if g.chance(0.4):
        x = _projected(g, x, g.choice(32, 64, 96, 128, 72))
    return x, g.extent() + g.choice(0, 1, 1, 1) * g.choice(1, 4) * -(-256 // x.fixed(-1)) * 4


def packed_matmul(g):
    x, features = _wide_tokens(g)
    if g.chance(0.75):
        return _packed(g, x, features, g.choice(4, 4, 4, 8), g.choice(16, 32, 32, 64, 128))
    gate, up = (_packed(g, x, features, 4, 32) for _ in range(2))
    return g.Mul(gate, up)


def _packed(g, x, features, bits, block):
    depth = x.fixed(-1)
    blocks = -(-depth // block)
    data = g.rng.integers(0, 256, (features, blocks, block * bits // 8), "uint8")
    scales = g.rng.uniform(0.5, 1.5, features * blocks) * 3 / 2**bits / depth**0.5
    zeros = g.rng.integers(0, 256, features * -(-blocks * bits // 8), "uint8") if g.chance() else None
    bias = g.floats(features) if g.chance(0.2) else None
    sizes = {"K": depth, "N": features, "bits": bits, "block_size": block}
    y = g.MatMulNBits(x, data, scales, zeros, None, bias, domain=CONTRIB, **sizes)
    return activated(g, y) if g.chance(0.2) else y


def dequantized_matmul(g):
    """Only the weights are quantised: for each column, or in blocks down the columns."""
    (x, features), dtype = _wide_tokens(g), g.choice("int8", "uint8")
    depth, block = x.fixed(-1), g.choice(0, 4, 16, 32)
    shape = (-(-depth // block), features) if block else (features,)
    data = g.rng.integers(0, 256, (depth, features)).astype(dtype)
    zeros = (np.iinfo(dtype).min + 128 + g.rng.integers(-9, 10, shape) * g.choice(0, 1)).astype(dtype)
    scales = g.rng.uniform(0.5, 1.5, shape) / 74 / depth**0.5
    return g.MatMul(x, g.DequantizeLinear(data, scales, zeros, axis=0 if block else 1, block_size=block))


def layer_norm(g):
    x = _tokens(g)
    axis = -1 if g.chance(0.85) else -g.between(1, x.rank)
    shape = [x.fixed(one) for one in range(axis, 0)]
    scale, bias = g.floats(*shape, scale=0.3, mean=1), g.floats(*shape)
    if axis < -1 or g.chance():
        return g.LayerNormalization(x, scale, g.choice(bias, bias, None), axis=axis, epsilon=EPSILON)
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), EPSILON))
    return g.Add(g.Mul(g.Div(centred, deviation), scale), bias)


def rms_norm(g):
    x = _tokens(g)
    scale = g.floats(x.fixed(-1), scale=0.3, mean=1)
    if g.chance(0.4):
        return g.node(g.choice("RMSNormalization", "SimplifiedLayerNormalization"), x, scale, epsilon=EPSILON)
    root = g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0) if g.chance() else g.Mul(x, x), [-1]), EPSILON))
    return g.Mul(scale, g.Mul(x, g.Div(1.0, root)) if g.chance() else g.Div(x, root))


def skip_norm(g):
    x = g.pick(3)
    operands = x, g.input(x.shape), g.floats(x.fixed(-1), scale=0.3, mean=1)
    if g.chance():
        return g.SkipSimplifiedLayerNormalization(*operands, epsilon=EPSILON, domain=CONTRIB)
    biases = [g.floats(x.shape[-1]) for _ in range(g.between(1, 2))]
    return g.SkipLayerNormalization(*operands, *biases, epsilon=EPSILON, domain=CONTRIB)


def embedding(g):
    rows, (*shape, features) = g.extent(), g.new_shape(g.between(2, 3))
    require(isinstance(features, int))
    places = g.input(shape, g.choice("int64", "int32"), below=rows)
    if g.chance(0.6):
        return g.Gather(g.weights([rows, features]), places)
    bits, block, blocks = g.choice(4, 8), g.choice(16, 32), g.between(1, 4)
    data = g.rng.integers(0, 256, (rows + 32, blocks * block * bits // 8), "uint8")
    scales = g.rng.uniform(0.5, 1.5, (len(data), blocks)) * 3 / 2**bits
    return g.GatherBlockQuantized(data, places, scales, bits=bits, block_size=block, domain=CONTRIB)


def _positions(g, x, extent):
    """0, 1, 2... for one of the extents of `x`."""
    if isinstance(extent, int):
        return g.constant(np.arange(extent))
    require(x.shape.count(None) < 2)
    return g.Range(np.array(0), g.Squeeze(g.size_of(x, extent)), np.array(1))


def _rotated(g, x):
    """`x` is (batch, heads, positions, an even size)."""
    size, rows = x.fixed(-1), x.arrays[0].shape[2]
    require(size % 2 == 0)
    angles = np.outer(np.arange(rows), 100 ** -np.linspace(0, 1, size // 2))
    if g.chance(0.25):
        places = g.input([x.shape[0], x.shape[2]], "int64", below=rows)
        return g.RotaryEmbedding(x, np.cos(angles), np.sin(angles), places, interleaved=g.choice(0, 1))
    places = _positions(g, x, x.shape[2])
    cos, sin = (g.Gather(np.tile(wave(angles), 2), places) for wave in (np.cos, np.sin))
    low, high = (g.Slice(x, [start], [start + size // 2], [-1]) for start in (0, size // 2))
    return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(high), low, axis=-1), sin))


def rotary(g):
    return _rotated(g, g.pick(4))


def _masked(g, scores):
    """Every row keeps its first key."""
    rows, columns = scores.shape[-2:]
    kind = g.choice("none", "none", "added", "padding", "causal", "causal")
    if kind == "none":
        return scores
    if kind == "added":
        return g.Add(scores, g.input([n if g.chance() else 1 for n in scores.shape[:-1]] + [columns]))
    keys = _positions(g, scores, columns)
    if kind == "causal":
        kept = g.LessOrEqual(keys, g.Unsqueeze(_positions(g, scores, rows), [1]))
    else:
        given = g.input([scores.shape[0], *[1] * (scores.rank - 2), columns], "bool")
        kept = g.Or(given, g.Equal(keys, np.array(0)))
    if g.chance():
        return g.Where(kept, scores, g.choice(-math.inf, -1e4))
    if g.chance():
        return g.Add(scores, g.Where(kept, 0.0, -math.inf))
    return g.Add(scores, g.Mul(g.Sub(1.0, g.Cast(kept, to=TensorProto.FLOAT)), -1e4))


def _repeated(g, x, times):
    if times == 1:
        return x
    batch, heads, length, size = x.shape
    wide = g.Expand(g.Unsqueeze(x, [2]), [1, 1, times, 1, 1])
    return g.reshaped(wide, [batch, heads * times, length, size])


def _attended(g, q, k, v, masked=_masked):
    factor, early = q.fixed(-1) ** -0.5, g.chance(0.3)
    scores = g.MatMul(g.Mul(q, factor) if early else q, _swapped(g, k))
    scores = scores if early else g.Mul(scores, factor) if g.chance() else g.Div(scores, 1 / factor)
    scores = g.Mul(g.Tanh(g.Mul(scores, 0.25)), 4.0) if g.chance(0.1) else scores
    return g.MatMul(g.Softmax(masked(g, scores), axis=-1), v)


def bare_attention(g):
    q = g.pick(2, 3, 3, 4, 4)
    length = g.choice(*g.sizes[0], q.shape[-2], g.extent())
    sizes = q.shape[-1], g.choice(q.shape[-1], g.extent())
    return _attended(g, q, *(g.input([*q.shape[:-2], length, size]) for size in sizes))


def _heads(g, x, memory, groups, share, size):
    def heads(source, count):
        split = g.reshaped(_projected(g, source, count * size), [*source.shape[:2], count, size])
        return g.Transpose(split, perm=[0, 2, 1, 3])

    q, k, v = heads(x, groups * share), heads(memory, groups), heads(memory, groups)
    return (_rotated(g, q), _rotated(g, k), v) if size % 2 == 0 and g.chance() else (q, k, v)


def _joined(g, y):
    batch, heads, length, size = y.shape
    return g.reshaped(g.Transpose(y, perm=[0, 2, 1, 3]), [batch, length, heads * size])


def attention(g):
    """A layer's projections, its heads, which may share keys, and their joining."""
    x = g.pick(3)
    groups, share, size = g.between(1, 3), g.choice(1, 1, 2, 3), min(g.extent(), 64)
    memory = x if g.chance(0.8) else g.input([x.shape[0], g.choice(*g.sizes[0], g.extent()), g.extent()])

    if g.chance(0.1):
        q, k, v = (_projected(g, one, groups * size) for one in (x, memory, memory))
        is_causal = int(memory is x and g.chance())
        return g.MultiHeadAttention(q, k, v, num_heads=groups, unidirectional=is_causal, domain=CONTRIB)

    q, k, v = _heads(g, x, memory, groups, share, size)
    if g.chance(0.3):
        mask = g.input([q.shape[2], k.shape[2]], g.choice("bool", "float32")) if g.chance(0.3) else None
        y = g.Attention(q, k, v, mask, is_causal=int(memory is x and not mask and g.chance()))
    else:
        y = _attended(g, q, _repeated(g, k, share), _repeated(g, v, share))
    return _joined(g, y)


def _causal_after_the_past(g, scores):
    total, new = (g.size_of(scores, extent) for extent in scores.shape[:1:-1])
    queries = g.Add(_positions(g, scores, scores.shape[2]), g.Sub(total, new))
    return g.Where(g.LessOrEqual(_positions(g, scores, None), g.Unsqueeze(queries, [1])), scores, -math.inf)


def cached_attention(g):
    """A decoder's, whose keys and values stay on the device from run to run."""
    known = [one for one in g.results if one.rank == 3 and one.fixed_axes == [0, 2] and one.shape[1] == "n"]
    g.read.append(x := known[-1] if known else g.input([g.choice(1, 1, 2), "n", g.extent()]))
    groups, share, size = g.between(1, 3), g.choice(1, 1, 2, 3), min(g.extent(), 64)
    q, *new = _heads(g, x, x, groups, share, size)
    pasts = [g.past(one) for one in new]
    if g.chance(0.6):
        y, *presents = g.Attention(q, *new, None, *pasts, is_causal=int(g.chance(0.8)), outputs=3)
    else:
        presents = [g.Concat(*pair, axis=2) for pair in zip(pasts, new, strict=True)]
        y = _attended(g, q, *(_repeated(g, one, share) for one in presents), _causal_after_the_past)
    g.caches += zip(pasts, presents, strict=True)
    return _joined(g, y)
