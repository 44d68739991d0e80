import numpy as np
import pytest
from tvm import te, topi

import snaplight as sl
from snaplight.hexagon.layouts import ACTIVATIONS_16BIT, BLOCK_BYTES, WeightLayout
from snaplight.hexagon.operands import TableOperand
from snaplight.hexagon.pointers import pointer_tables
from snaplight.hexagon.tensors import RowMajor, Storage
from tests.hexagon import floats


def scattered(array, layout, seed=0, null=()):
    """Blocks in a random order, with NaNs between them and past the tensor's edges."""
    weights = isinstance(layout, WeightLayout)
    sizes = layout.chunk_sizes if weights else [1024] * layout.physical_shape(array.shape)[0]
    offsets, end = [None] * len(sizes), 0
    for block in np.random.default_rng(seed).permutation(len(sizes)):
        offsets[block] = None if block in null else end + BLOCK_BYTES
        end += BLOCK_BYTES + 2 * sizes[block]
    tensor = Storage(end).allocate(offsets, array.shape, "float16", layout)
    tensor.copy_from(np.ones_like(array))
    unused = tensor.storage.data.view("float16") == 0
    tensor.copy_from(array).storage.data.view("float16")[unused] = np.nan
    return tensor


def conv(data, weights, stride, padding):
    x, w = TableOperand("x", data), TableOperand("w", weights)
    out = topi.nn.conv2d_nhwc(x.tensor, w.tensor, stride, padding, 1, "float16")
    model = sl.compile(te.create_prim_func([*x.params, *w.params, out]), target="hexagon-v68")
    assert model.kernels[0].rule == "float_product"
    floats.assert_tight_qfloat_loops(model.plan.kernels[0].source)
    return lambda data, weights: model.run(x.inputs(data) | w.inputs(weights), tables=x.tables | w.tables)[0]


@pytest.mark.parametrize(
    ("data", "weights", "stride", "padding"),
    [
        ((2, 9, 7, 35), (3, 3, 35, 40), 1, (1, 1, 1, 1)),
        ((1, 17, 14, 20), (9, 6, 20, 33), 2, (0, 3, 2, 0)),
    ],
)
def test_a_conv_follows_its_tables(data, weights, stride, padding):
    x, w = floats.halves(data, weights)
    tensors = [(scattered(x, ACTIVATIONS_16BIT, n), scattered(w, WeightLayout(weights), n)) for n in (0, 1)]
    run = conv(*tensors[0], stride, padding)
    for pair in tensors:
        floats.assert_rounded_once(run(*pair), floats.conv_nhwc(x, w, stride, padding))


def test_null_rows_read_as_zero():
    x, w = floats.halves((1, 24, 8, 32), (3, 3, 32, 32))
    tensors = scattered(x, ACTIVATIONS_16BIT, null=(2, 3)), scattered(w, WeightLayout(w.shape))
    x[:, 8:16] = 0
    floats.assert_rounded_once(conv(*tensors, 1, 0)(*tensors), floats.conv_nhwc(x, w, 1, (0, 0, 0, 0)))


def test_the_default_schedule_follows_a_table_too():
    (x,) = floats.halves((1, 3, 5, 70))
    operand = TableOperand("x", tensor := scattered(x, ACTIVATIONS_16BIT))
    model = sl.compile(te.create_prim_func([*operand.params, topi.nn.relu(operand.tensor)]), "hexagon-v66")
    np.testing.assert_array_equal(
        model.run(operand.inputs(tensor), tables=operand.tables)[0], np.maximum(x, 0)
    )
    with pytest.raises(sl.InputError, match="tables"):
        model.run(operand.inputs(tensor), tables={"x": "elsewhere"})


def test_a_functions_tables_are_found():
    operand = TableOperand("x", scattered(*floats.halves((1, 3, 5, 7)), ACTIVATIONS_16BIT))
    func = te.create_prim_func([*operand.params, topi.nn.relu(operand.tensor)])
    assert [one.name for one in pointer_tables(func)] == list(operand.tables)


def test_other_tensors_are_refused():
    small, large = (scattered(one, ACTIVATIONS_16BIT) for one in floats.halves((1, 2, 2, 2), (1, 2, 2, 3)))
    with pytest.raises(sl.InputError, match="takes float16"):
        TableOperand("x", small).inputs(large)
    with pytest.raises(sl.InputError, match="must be"):
        TableOperand("x", Storage(BLOCK_BYTES).allocate([0], (4,), "float16", RowMajor(4)))
