"""Functions as language-model compilers hand them to dlight, with numpy's answers."""

import numpy as np
from tvm import te, tirx, topi

import snaplight as sl
from tests.support import prim_func, random

GROUP = 32


def q4f16_matmul(tokens, inputs, outputs, rows_are_outputs=True, residual=False):
    """MLC-LLM's fused dequantise and matmul: q4f16_1 has a row of words an output, and q4f16_0 a column."""

    def ordered(output, position):
        return (output, position) if rows_are_outputs else (position, output)

    words = te.placeholder(ordered(outputs, inputs // 8), "uint32", "words")
    scales = te.placeholder(ordered(outputs, inputs // GROUP), "float16", "scales")
    x = te.placeholder((1, tokens, inputs), "float16", "x")

    def nibble(*at):
        n, k = ordered(*at)
        return (
            (words[ordered(n, k // 8)] >> (k % 8 * 4).astype("uint32")) & tirx.const(15, "uint32")
        ).astype("float16")

    def weight(*at):
        n, k = ordered(*at)
        return (nibbles[at] - tirx.const(7, "float16")) * scales[ordered(n, k // GROUP)]

    nibbles = te.compute(ordered(outputs, inputs), nibble)
    weights = te.compute(nibbles.shape, weight)
    k = te.reduce_axis((0, inputs))
    y = te.compute((1, tokens, outputs), lambda b, t, n: te.sum(x[b, t, k] * weights[ordered(n, k)], k))
    if not residual:
        return prim_func(words, scales, x, y)
    other = te.placeholder(y.shape, "float16", "residual")
    return prim_func(words, scales, x, other, topi.add(y, other))


def q4f16_operands(inputs, outputs, rows_are_outputs=True):
    """Words, scales, and the weights that they stand for as (inputs, outputs)."""
    words = np.random.default_rng(0).integers(0, 2**32, (outputs, inputs // 8), np.uint32)
    scales = random((outputs, inputs // GROUP), "float16") / 16
    nibbles = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(outputs, inputs)
    weights = (nibbles - 7.0) * scales.astype("float64").repeat(GROUP, 1)
    return (words, scales, weights.T) if rows_are_outputs else (words.T.copy(), scales.T.copy(), weights.T)


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def attention(heads, queries, keys, depth, dtype="float32", causal=False):
    """Of tensors shaped (heads, positions, depth). With `causal`, the queries are the last positions."""
    q, k, v = (te.placeholder((heads, n, depth), dtype) for n in (queries, keys, keys))
    scores = topi.nn.batch_matmul(q, k) * tirx.const(depth**-0.5, dtype)
    if causal:
        given, never = scores, tirx.const(-np.inf, dtype)
        scores = te.compute(
            given.shape, lambda h, i, j: tirx.if_then_else(j <= i + (keys - queries), given[h, i, j], never)
        )
    return prim_func(q, k, v, topi.nn.batch_matmul(topi.nn.softmax(scores), v, transpose_b=False))


def attended(q, k, v, causal=False):
    scores = q.astype("float64") @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    visible = np.tri(*scores.shape[-2:], k.shape[-2] - q.shape[-2], bool) | (not causal)
    return softmax(np.where(visible, scores, -np.inf)) @ v


def with_plans(rule, func, count, target="adreno-740"):
    """The function as scheduled by `count` plans from all along the rule's list."""
    matched = rule.match(func)
    plans = rule.plan(matched, sl.target(target))
    for number in np.unique(np.linspace(0, len(plans) - 1, count).astype(int)):
        yield rule.schedule(matched, plans[number]).mod["main"]
