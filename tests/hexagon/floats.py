"""Float16 problems with their float32 answers, and a reader of their assembly."""

import re

import numpy as np
from tvm import te, topi

from tests.hexagon.support import run


def halves(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype("float16") for shape in shapes]


def function(compute, *arrays):
    inputs = [te.placeholder(one.shape, str(one.dtype), f"input{n}") for n, one in enumerate(arrays)]
    return te.create_prim_func([*inputs, compute(*inputs)])


def matmul(m, k, n):
    """The function, its inputs and its answer."""
    a, b = halves((m, k), (k, n))
    return function(topi.nn.matmul, a, b), (a, b), a.astype("float32") @ b.astype("float32")


def conv_nhwc(data, weights, stride, padding, dilation=1):
    top, left, bottom, right = padding
    padded = np.pad(data.astype("float32"), [(0, 0), (top, bottom), (left, right), (0, 0)])
    span = [(taps - 1) * dilation + 1 for taps in weights.shape[:2]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, (1, 2))
    windows = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    return np.einsum("nhwiyx,yxio->nhwo", windows, weights.astype("float32"), optimize=True)


def assert_rounded_once(actual, expected):
    """Sums in float16 would be several times further off."""
    np.testing.assert_allclose(actual, expected, rtol=2**-10, atol=2**-13)


def check(func, arrays, expected, **options):
    ran = run(func, *arrays, **options)
    assert ran.kernels[0].rule == "float_product"
    assert_rounded_once(ran.output, expected)
    return ran


def multiplying_loops(assembly):
    """The text of each innermost loop that multiplies float16 vectors into qfloat."""
    blocks = re.findall(r"^(\.LBB\w+):(.*?)(?=^\.L)", assembly, re.MULTILINE | re.DOTALL)
    ends = (
        re.search(rf"(?s).*?(:endloop0|jump\S* {re.escape(label)}\b.*?\}})", text) for label, text in blocks
    )
    return [end[0] for end in ends if end and re.search(r"qf32 = vmpy\(v\d+\.hf,v\d+\.hf\)", end[0])]


def assert_tight_qfloat_loops(assembly):
    loops = multiplying_loops(assembly)
    assert loops
    for loop in loops:
        multiplies = loop.count("vmpy(")
        assert not re.search(r"vmemu?\(r(29|30)|vmemu?\([^)]*\)\S* =", loop), "vectors spill"
        assert ".sf" not in loop, "sums leave qfloat"
        assert loop.count("vadd(") == 2 * multiplies
        # The adds alone take 2 packets. Weights that are used once are interleaved in the loop.
        assert loop.count("{") <= (6 if "vunpack" in loop else 2.5) * multiplies
