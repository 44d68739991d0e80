"""The fused operators of transformers give onnxruntime's numbers, for fixed and for symbolic sizes."""

import ml_dtypes
import numpy as np
import pytest
from tvm import relax
from tvm_ffi import structural_walk

import snaplight as sl
from snaplight.errors import ModelError
from snaplight.graph.onnx_import import import_onnx
from snaplight.graph.tensors import array_of
from tests.graph.nets import reference
from tests.graph.onnx_texts import RNG, check, parse, random_feeds, weight
from tests.support import assert_close, run

STEPS = {"n": 6, "past": 9}
PAST = "float[b, 2, past, 8] pk, float[b, 2, past, 8] pv"
TABLES = {"cos": weight(16, 4), "sin": weight(16, 4)}


def integers(low, high, *shape, dtype="int64"):
    return RNG.integers(low, high, shape).astype(dtype)


def constants_of(module):
    found = []
    structural_walk(module["main"].body, (relax.Call, found.append))
    arguments = [one for call in found for arg in call.args for one in getattr(arg, "fields", [arg])]
    return [array_of(one) for one in arguments if type(one).__name__ == "GenericConst"]


def assert_not_expanded(module, size):
    largest = max(constants_of(module), key=lambda array: array.size)
    assert (largest.size, largest.itemsize) == (size, 1)


@pytest.mark.parametrize(
    ("bits", "depth", "block", "zeros"),
    [
        (2, 40, 16, "packed"),
        (4, 64, 32, None),
        (4, 40, 16, "packed"),
        (4, 96, 32, "float"),
        (8, 40, 16, "packed"),
        (8, 32, 128, None),
    ],
)
def test_matmul_n_bits(bits, depth, block, zeros):
    blocks = -(-depth // block)
    points = {
        "packed": integers(0, 256, 5, -(-blocks * bits // 8), dtype="uint8"),
        "float": 8 + weight(5, blocks),
    }
    text = f"""g (float[2, n, {depth}] x) => (y) {{
        y = com.microsoft.MatMulNBits<K = {depth}, N = 5, bits = {bits}, block_size = {block}>
            (x, w, scales, {"zeros" if zeros else '""'}, "", bias)
    }}"""
    packed = integers(0, 256, 5, blocks, block * bits // 8, dtype="uint8")
    model = parse(text, w=packed, scales=weight(5, blocks) / 99, zeros=points.get(zeros, 0), bias=weight(5))
    assert_not_expanded(check(model, {"n": 4}, (3,)), 5 * depth)


@pytest.mark.parametrize(
    ("dtype", "bits", "zeros"),
    [("uint8", 4, True), ("uint8", 8, False), ("int4", 4, True), ("uint4", 4, False)],
)
def test_gather_block_quantized(dtype, bits, zeros):
    def table(width):
        if dtype == "uint8":
            return integers(0, 256, 7, -(-width * bits // 8), dtype=dtype)
        return integers(0, 16, 7, width, dtype=getattr(ml_dtypes, dtype))

    text = f"""g (int64[1, n] at) => (y) {{
        y = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 16>
            (w, at, scales{", zeros" * zeros})
    }}"""
    model = parse(text, 21, w=table(48), scales=weight(7, 3), zeros=table(3))
    assert_not_expanded(check(model, {"n": 5}, (4,), feeds={"at": np.array([[6, 0, -2, 7]])}), 7 * 48)


@pytest.mark.parametrize(
    ("dtype", "attrs", "scales"),
    [
        (ml_dtypes.int4, "axis = 0, block_size = 8", (3, 6)),
        (ml_dtypes.uint4, "axis = 1, block_size = 4", (20, 2)),
        (np.int8, "axis = 1", (6,)),
        (np.uint8, "axis = 0", (20,)),
        (np.int8, "axis = 1", ()),
    ],
)
def test_weights_alone_stay_quantised(dtype, attrs, scales):
    text = f"""g (float[3, 20] x, int64[2] at) => (y, z, rows) {{
        real = DequantizeLinear<{attrs}>(w, scales, zeros)
        y = MatMul(x, real)
        z = Gemm<transB = 1>(y, real)
        rows = Gather(real, at)
    }}"""
    steps, zeros = integers(0, 16, 20, 6, dtype=dtype), integers(0, 16, *scales, dtype=dtype)
    model = parse(text, 21, w=steps, scales=np.asarray(weight(*scales) / 9), zeros=zeros)
    assert_not_expanded(check(model), 120)


def test_four_bit_types_are_refused_as_activations():
    text = "g (float[4] x) => (y) { q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero) }"
    with pytest.raises(ModelError, match=r"QuantizeLinear .*the element type int4 is not supported"):
        import_onnx(parse(text, 21, scale=0.1, zero=np.zeros((), ml_dtypes.int4)), {})


def test_norms():
    text = """g (float[2, n, 8] x, float[2, n, 8] skip) => (a, b, c, d, sum, e, total) {
        a = RMSNormalization<epsilon = 0.5>(x, scale)
        b = SimplifiedLayerNormalization(x, scale)
        c = com.microsoft.SkipLayerNormalization(x, skip, scale)
        d, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, skip, scale, bias)
        e, "", "", total = com.microsoft.SkipLayerNormalization(x, skip, scale, bias, scale)
    }"""
    script = check(parse(text, 23, scale=weight(8), bias=weight(8)), {"n": 4}, (3,)).script()
    assert (script.count("R.nn.rms_norm"), script.count("R.nn.layer_norm"), script.count("R.mean")) == (
        3,
        2,
        0,
    )


def test_embedding_with_its_norm():
    text = """g (int32[2, n] ids, int32[2, n] kinds, int32[2, n] mask) => (y, lengths) {
        y, lengths = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, two, scale, scale, mask)
    }"""
    model = parse(text, words=weight(9, 4), places=weight(5, 4), two=weight(2, 4), scale=weight(4))
    mask = np.int32([[1, 1, 0], [1, 1, 1]])
    check(
        model, {"n": 5}, (3,), feeds={"ids": integers(0, 9, 2, 3, dtype="int32"), "kinds": mask, "mask": mask}
    )


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings(interleaved):
    text = """g (float[2, n, 24] x, float[2, 3, n, 8] heads, int64[2, n] at) => (a, b, c, d, e) {
        a = RotaryEmbedding<num_heads = 3, WAY>(x, cos, sin, at)
        b = RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 8, WAY>(x, cos, sin, at)
        c = RotaryEmbedding<WAY>(heads, cos, sin, at)
        d = com.microsoft.RotaryEmbedding<WAY>(x, at, cos, sin)
        e = com.microsoft.RotaryEmbedding<WAY>(heads, first, cos, sin)
    }""".replace("WAY", f"interleaved = {interleaved}")
    check(parse(text, 23, first=[5], **TABLES), {"n": 4}, (3,), feeds={"at": integers(0, 16, 2, 3)})


GROUPED = (
    f"g (float[b, n, 32] q, float[b, n, 16] k, float[b, n, 16] v, {PAST}%s) => (y, keys, values) {{ %s }}"
)


def test_causal_attention_needs_no_mask_tensor():
    node = (
        'y, keys, values = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(q, k, v, "", pk, pv)'
    )
    module = check(parse(GROUPED % ("", node), 23), {"b": 2} | STEPS, (2, 5, 0), (1, 1, 9), (1, 3, 2))
    assert sorted(name.name_hint for name in module.functions) == ["causal_mask", "main"]


@pytest.mark.parametrize(("kind", "causal"), [("bool", 1), ("float", 0)])
def test_attention_with_a_mask_that_hides_a_whole_row(kind, causal):
    text = f"""g (float[2, 2, n, 8] q, float[2, 2, 5, 8] k, float[2, 2, 5, 4] v, {kind}[n, 5] mask) => (y) {{
        y = Attention<softcap = 2.0, scale = 0.7, is_causal = {causal}>(q, k, v, mask)
    }}"""
    shown = np.array([[0, 1, 1, 0, 1], [0] * 5, [1, 0, 1, 1, 0]], bool)
    mask = shown if kind == "bool" else np.where(shown, weight(3, 5), -np.inf)
    check(parse(text, 23), {"n": 4}, (3,), feeds={"mask": mask})


@pytest.mark.parametrize("mask", ["b", 'b, "past + n"'])
def test_multi_head_attention(mask):
    text = f"""g (float[b, n, 16] q, float[b, n, 16] k, float[b, n, 16] v, {PAST}, int32[{mask}] mask,
                  float[1, 2, n, "past + n"] added) => (y, keys, values) {{
        y, keys, values = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>
            (q, k, v, bias, mask, added, pk, pv)
    }}"""
    given = np.int32([5, 3] if mask == "b" else [[1, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    check(parse(text, bias=weight(48)), {"b": 2} | STEPS, (2, 3, 2), feeds={"mask": given})


def test_one_causal_query_sees_all_the_keys():
    text = """g (float[1, %d, 4] q, float[1, 3, 4] k) => (y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, k)
    }"""
    check(parse(text % 1))
    with pytest.raises(sl.ModelError, match="2 queries and 3 new keys"):
        sl.compile(parse(text % 2))


def test_attention_that_projects():
    text = """g (float[2, n, 6] x, int32[4] ends, float[2, 2, 2, past, 4] old) => (y, present, z) {
        y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, bias, "", old)
        z = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [6, 6, 12]>(x, w, bias, ends)
    }"""
    check(
        parse(text, w=weight(6, 24), bias=weight(24)), STEPS, (4, 2), feeds={"ends": np.int32([4, 3, 1, 0])}
    )


GROUP_QUERY = """
    shape = Shape<start = 1>(mask)
    total = Cast<to = 6>(shape)
    count = ReduceSum<keepdims = 0>(mask, one)
    less = Sub(count, one)
    lasts = Cast<to = 6>(less)
    all = Concat<axis = 2>(q, k, v)
    y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, %s>
        (%s, pk, pv, lasts, total%s)
"""


def group_query(attrs, operands="q, k, v", batch="b"):
    body = GROUP_QUERY % (attrs, operands, ", cos, sin" * ("do_rotary" in attrs))
    text = GROUPED % (', int64[b, "past + n"] mask', body)
    text = (
        text.replace("[b,", f"[{batch},")
        .replace(" 32]", " 64]")
        .replace(" 16]", " 32]")
        .replace(" 8]", " 16]")
    )
    return parse(text, one=[1], cos=weight(16, 8), sin=weight(16, 8))


@pytest.mark.parametrize(
    ("attrs", "operands"),
    [
        ("do_rotary = 1, softcap = 3.0", "q, k, v"),
        ("do_rotary = 1, rotary_interleaved = 1, local_window_size = 3", 'all, "", ""'),
    ],
)
def test_group_query_attention_appends_for_a_batch_of_one(attrs, operands):
    model = group_query(attrs, operands, batch=1)
    module = check(
        model, STEPS, (5, 0), (1, 7), (3, 4), feeds=lambda n, past: {"mask": np.ones((1, n + past), "int64")}
    )
    assert "present" not in [name.name_hint for name in module.functions]


def test_group_query_attention_gives_each_of_a_batch_its_own_length():
    mask = np.array([[1] * 6, [1, 1, 1, 0, 0, 0]])
    check(group_query("do_rotary = 1"), {"b": 2} | STEPS, (2, 1, 5), feeds={"mask": mask})


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", None), ("float16", 1e-2)])
def test_group_query_attention_keeps_its_caches_on_the_device(dtype, tolerance):
    model = group_query("do_rotary = 1", batch=1)
    compiled = sl.compile(model, dtype=dtype, bounds=STEPS, caches={"pk": "keys", "pv": "values"})
    keys = values = weight(1, 2, 0, 16)
    for count in (4, 1, 2):
        feeds = {name: weight(1, count, width) for name, width in (("q", 64), ("k", 32), ("v", 32))}
        feeds["mask"] = np.ones((1, keys.shape[2] + count), "int64")
        expected, keys, values = reference(model, feeds | {"pk": keys, "pv": values})
        assert_close(compiled.run(feeds)[0], expected, tolerance)


def test_a_quantised_decoder_layer_runs_on_the_device():
    text = """g (float[1, 3, 32] x, int64[1, 3] at, float[1, 2, 4, 8] pk, float[1, 2, 4, 8] pv) => (y, keys) {
        norm = RMSNormalization(x, scale)
        wide = com.microsoft.MatMulNBits<K = 32, N = 64, block_size = 16>(norm, w, scales)
        q, k, v = Split<axis = 2>(wide, widths)
        turned = RotaryEmbedding<num_heads = 4>(q, cos, sin, at)
        y, keys, values = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>
            (turned, k, v, "", pk, pv)
    }"""
    packed = integers(0, 256, 64, 2, 8, dtype="uint8")
    model = parse(
        text, 23, scale=weight(32), w=packed, scales=weight(64, 2) / 30, widths=[32, 16, 16], **TABLES
    )
    feeds = random_feeds(model, {}) | {"at": np.array([[4, 5, 6]])}
    for ours, theirs in zip(run(sl.compile(model), *feeds.values()), reference(model, feeds), strict=True):
        assert_close(ours, theirs)


def test_quick_gelu():
    text = """g (float[5] x) => (y, z) {
        y = com.microsoft.QuickGelu(x) z = com.microsoft.QuickGelu<alpha = 1.0>(x)
    }"""
    check(parse(text))
