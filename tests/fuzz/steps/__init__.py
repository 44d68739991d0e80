"""The steps that each kind of graph is made of. One that is listed twice is drawn twice as often."""

from tests.fuzz.steps import moves as m
from tests.fuzz.steps import pointwise as p
from tests.fuzz.steps import reductions as r
from tests.fuzz.steps import transformers as t
from tests.fuzz.steps import vision as v

_COMMON = (p.activation, p.binary, p.binary, m.transpose, m.reshape, m.slice_, m.concat, m.split, r.reduce)
_GENERAL = (p.function, p.variadic, p.where, m.pad, m.repeat, m.gather, m.triangle, r.softmax, r.reduce)
_EXACT = (p.rounding, p.integers, p.integers, r.search, v.integer_product)
_IMAGES = (*[v.conv] * 5, *[v.depthwise, v.pool] * 2, v.global_pool, v.resize, m.pad, m.shuffle)
_PRODUCTS = (t.linear, t.gemm, t.matmul)
_TOKENS = (
    *(t.linear, t.matmul, t.siblings, t.packed_matmul, t.layer_norm, t.rms_norm, t.attention) * 2,
    *(
        t.gemm,
        t.dequantized_matmul,
        t.skip_norm,
        t.embedding,
        t.rotary,
        t.bare_attention,
        t.bare_attention,
        r.softmax,
    ),
)
_VISION = (*_IMAGES, v.conv_transpose, v.channel_norm)

_KINDS = {
    "vision": (*_COMMON, *_VISION, t.gemm),
    "transformer": (*_COMMON, *_TOKENS),
    "decoder": (*[t.cached_attention] * 4, t.linear, t.siblings, t.packed_matmul, t.rms_norm, p.binary),
    "mixed": (*_COMMON, *_GENERAL, *_EXACT, *dict.fromkeys(_VISION + _TOKENS), v.conv, v.conv),
    "plain": (*_COMMON, *_GENERAL, *_EXACT),
    "quantized": (*_COMMON, *_IMAGES, *_PRODUCTS, p.binary, p.activation, p.where, r.softmax, m.gather),
    "integer": (p.integers, p.integers, p.integers, v.integer_product, m.transpose, m.slice_, m.concat),
}
KINDS = {kind: [step.__name__ for step in steps] for kind, steps in _KINDS.items()}
STEPS = {step.__name__: step for steps in _KINDS.values() for step in steps}
