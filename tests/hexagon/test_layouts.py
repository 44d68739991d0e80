import itertools

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import snaplight as sl
from snaplight.hexagon import layouts
from tests.hexagon.support import counting


@pytest.mark.parametrize(
    ("dtype", "width", "bits"),
    [
        ("uint8", 8, lambda h, w, c: h << 8 | w << 5 | c),
        ("uint16", 4, lambda h, w, c: h << 7 | (w >> 1) << 6 | c << 1 | w & 1),
    ],
)
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 8, 8, 32), (2, 9, 11, 35)])
def test_blocks_have_the_runtimes_bits_and_order(dtype, width, bits, shape):
    array = counting(shape, dtype)
    corners = itertools.product(
        *(range(0, size, step) for size, step in zip(shape, (1, 8, width, 32), strict=True))
    )
    blocks = layouts.blockize(array)
    for block, (n, h, w, c) in zip(blocks, corners, strict=True):
        part, expected = array[n, h : h + 8, w : w + width, c : c + 32], np.zeros_like(block)
        expected[bits(*np.indices(part.shape))] = part
        assert block.nbytes == 2048
        np.testing.assert_array_equal(block, expected)
    np.testing.assert_array_equal(layouts.deblockize(blocks, shape), array)


@pytest.mark.parametrize(
    ("shape", "rows", "columns"),
    [
        ((1, 1, 1, 1), [0, 1], [0, 1]),
        ((3, 3, 40, 70), [0, 3], [0, 3]),
        ((5, 5, 33, 32), [0, 5], [0, 1, 5]),
        ((8, 8, 3, 33), [0, 8], [0, 4, 8]),
        ((17, 10, 34, 35), [0, 8, 16, 17], [0, 2, 6, 10]),
    ],
)
def test_chunks_have_the_runtimes_bits_and_order(shape, rows, columns):
    weights = counting(shape, "uint16")
    channels = range(0, shape[2], 32), range(0, shape[3], 32)
    table = list(itertools.product(itertools.pairwise(rows), itertools.pairwise(columns), *channels))
    assert layouts.chunk_count(shape) == len(table)
    for number, (chunk, (ys, xs, i0, o0)) in enumerate(zip(layouts.chunkify(weights), table, strict=True)):
        part = weights[slice(*ys), slice(*xs), i0 : i0 + 32, o0 : o0 + 32]
        (y, x, i, o), (height, width) = np.indices(part.shape), part.shape[:2]
        offsets = (y * width + width - 1 - x) << 10 | (i >> 1) << 6 | o << 1 | i & 1
        expected = np.zeros(height * width * 1024, "uint16")
        expected[offsets] = part
        np.testing.assert_array_equal(chunk, expected)
        found = layouts.WeightLayout(shape).locate(y + ys[0], x + xs[0], i + i0, o + o0)
        assert (found[0] == number).all() and (found[1] == offsets).all()


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_a_schedule_lays_out_as_blockize_does(dtype):
    shape, layout = (2, 9, 5, 33), layouts.activation_layout(dtype)
    source = te.placeholder(shape, dtype)
    sch = tvm.s_tir.Schedule(te.create_prim_func([source, te.compute(shape, lambda *i: source[i], "copy")]))
    sch.transform_layout("copy", ("write", 0), layout.index_map, pad_value=0)
    array = counting(shape, dtype)
    out = tvm.runtime.tensor(np.ones(layout.blocked_shape(shape), dtype))
    tvm.compile(sch.mod, "llvm")(tvm.runtime.tensor(array), out)
    np.testing.assert_array_equal(out.numpy().ravel(), layouts.blockize(array).ravel())


def test_the_weight_map_takes_tir_expressions():
    layout = layouts.WeightLayout((9, 6, 40, 40))
    index_map = tirx.IndexMap.from_func(layout.index_map)
    for at in [(0, 0, 0, 0), (8, 1, 39, 3), (7, 2, 5, 33), (8, 5, 39, 39)]:
        assert int(index_map.map_indices(at)[0]) == layout.index_map(*at)[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda: layouts.blockize(np.zeros((1, 2, 3, 4), "float32")),
        lambda: layouts.blockize(np.zeros((2, 3, 4), "uint8")),
        lambda: layouts.deblockize(np.zeros((1, 2048), "uint8"), (1, 9, 8, 32)),
        lambda: layouts.chunkify(np.zeros((1, 1, 4, 4), "int8")),
        lambda: layouts.chunk_count((3, 0, 4, 4)),
    ],
)
def test_what_has_no_such_layout_is_refused(call):
    with pytest.raises(sl.InputError):
        call()
