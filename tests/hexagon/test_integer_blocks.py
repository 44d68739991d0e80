"""Integer operators on the 8-bit activation blocks of TVM's runtime."""

import numpy as np
import pytest
from tvm import te, topi

import snaplight as sl
from snaplight.graph import quantized
from snaplight.graph.quantized import Quantization, Window
from snaplight.hexagon.blocks import from_blocks, to_blocks
from snaplight.hexagon.layouts import ACTIVATIONS_8BIT, BLOCK_BYTES, blockize
from snaplight.hexagon.operands import TableOperand
from snaplight.hexagon.tensors import Storage
from tests.hexagon import integers as reference
from tests.hexagon.support import integers, run

FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def check(rule, define, expected, activations, *others):
    """The activations' padding is dirty, and the result's must be its fill."""
    arrays = [*(blockize(one, 77) for one in activations), *others]
    params = [te.placeholder(one.shape, str(one.dtype), f"in{n}") for n, one in enumerate(arrays)]
    plain = [from_blocks(param, one.shape) for param, one in zip(params, activations, strict=False)]
    result = to_blocks(define(*plain, *params[len(plain) :]), 5)
    ran = run(te.create_prim_func([*params, result]), *arrays)
    (kernel,) = ran.kernels
    assert kernel.rule == "blocks" and str(kernel.plan).startswith(rule) and not kernel.stand_in
    np.testing.assert_array_equal(ran.output, blockize(expected, 5))
    return ran


@pytest.mark.parametrize(
    ("shape", "dtype", "features", "stride", "groups", "limit"),
    [
        ((1, 32, 32, 64), "uint8", 64, 1, 1, 1.4),
        ((2, 11, 9, 35), "int8", 34, 2, 1, None),
        ((1, 5, 3, 3), "uint8", 2, 1, 1, None),
        ((1, 9, 17, 136), "uint8", 136, 1, 136, None),
    ],
)
def test_convs(shape, dtype, features, stride, groups, limit):
    x, w = integers(shape, dtype), integers((3, 3, shape[3] // groups, features), "int8")
    window, output = Window([3, 3], [stride] * 2, [1] * 4, [1, 1]), Quantization(1, 20, dtype)
    sums = reference.conv(x.transpose(FIRST), w.transpose(3, 2, 0, 1), 9, 0, window, groups)
    ratios = reference.ratios_for(np.random.default_rng(0), sums, features)

    def define(x, w, table):
        sums = quantized.conv(topi.transpose(x, FIRST), topi.transpose(w, (3, 2, 0, 1)), 9, 0, window, groups)
        return topi.transpose(quantized.rescale(sums, table, output), LAST)

    expected = reference.rescale(sums, ratios, output).transpose(LAST)
    ran = check("window" if groups > 1 else "vrmpy", define, expected, [x], w, quantized.fixed_point(ratios))
    assert "vrmpy" in ran.assembly
    assert not limit or ran.packets < limit * sums.size * 9 * shape[3] / 256


def test_a_pool():
    x, window = integers((1, 17, 9, 96), "int8"), Window([3, 3], [2, 2], [1] * 4, [1, 1])
    expected = reference.max_pool(x.transpose(FIRST), window).transpose(LAST)
    check(
        "window",
        lambda x: topi.transpose(quantized.max_pool(topi.transpose(x, FIRST), window), LAST),
        expected,
        [x],
    )


def test_an_add():
    a, b = (integers((1, 10, 16, 40), "uint8", n) for n in (0, 1))
    check("elementwise", topi.add, a + b, [a, b])


def test_a_conv_follows_a_pointer_table():
    shape, offsets = (1, 9, 7, 40), [5 * BLOCK_BYTES, None, 0, 3 * BLOCK_BYTES]
    data = Storage(6 * BLOCK_BYTES).allocate(offsets, shape, "int8", ACTIVATIONS_8BIT)
    data.copy_from(integers(shape, "int8"))
    x, weights = TableOperand("x", data), integers((1, 1, shape[3], 33), "int8")
    w = te.placeholder(weights.shape, "int8", "w")
    sums = topi.nn.conv2d_nhwc(x.tensor, w, 1, 0, 1, "int32")
    model = sl.compile(te.create_prim_func([*x.params, w, sums]), target="hexagon-v68")
    (output,) = model.run(x.inputs(data) | {"w": weights}, tables=x.tables)
    assert model.kernels[0].rule == "blocks" and "vrmpy" in model.plan.kernels[0].source
    np.testing.assert_array_equal(output, reference.matmul(data.numpy(), weights[0, 0]))


def test_another_order_is_not_taken_for_blocks():
    shape, blocks = (1, 8, 8, 32), te.placeholder((1, BLOCK_BYTES), "uint8", "x")
    swapped = te.compute(shape, lambda n, h, w, c: blocks[ACTIVATIONS_8BIT.locate(shape, n, w, h, c)])
    x = integers(shape, "uint8")
    ran = run(te.create_prim_func([blocks, topi.add(swapped, swapped)]), blockize(x))
    assert ran.kernels[0].rule != "blocks"
    np.testing.assert_array_equal(ran.output, (x + x).swapaxes(1, 2))


def test_other_tensors_are_refused():
    with pytest.raises(sl.InputError, match="blocks, not"):
        from_blocks(te.placeholder((1, BLOCK_BYTES), "uint8"), (1, 9, 8, 32))
    with pytest.raises(sl.InputError, match="int8 or uint8"):
        to_blocks(te.placeholder((1, 8, 8, 32), "int32"))
