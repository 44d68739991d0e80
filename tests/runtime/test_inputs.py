import numpy as np
import pytest

from snaplight.errors import InputError
from snaplight.runtime.inputs import ordered_inputs
from snaplight.runtime.plan import Port

PORTS = Port("x", (2, 3), "float16", 0), Port("n", (), "int64", 1)
X = np.arange(6, dtype="float16").reshape(2, 3)


@pytest.mark.parametrize(
    "x",
    [
        X,
        X.astype("float64"),
        X.astype(">f2"),
        X.astype(">f4"),
        X.tolist(),
        np.asfortranarray(X),
        X.repeat(2, axis=1)[:, ::2],
    ],
)
@pytest.mark.parametrize("n", [7, np.array(7, ">i8")])
def test_inputs_come_back_in_port_order_and_ready_to_upload(x, n):
    got_x, got_n = ordered_inputs(PORTS, {"n": n, "x": x})
    np.testing.assert_array_equal(got_x, X, strict=True)
    np.testing.assert_array_equal(got_n, np.array(7, "int64"), strict=True)
    assert got_x.flags.c_contiguous


@pytest.mark.filterwarnings("error")
def test_narrowing_keeps_values_that_were_not_finite():
    x = np.array([[np.inf, -np.inf, np.nan], [65504, 1e-30, 0]])
    got, _ = ordered_inputs(PORTS, {"x": x, "n": 0})
    np.testing.assert_array_equal(got, [[np.inf, -np.inf, np.nan], [65504, 0, 0]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "given, message",
    [
        ({"x": X}, "missing input 'n'"),
        ({"x": X, "m": 0}, "no input 'm'; its inputs are 'x', 'n'"),
        ({"x": X.T, "n": 0}, "'x' has shape (3, 2), but the model takes (2, 3)"),
        ({"x": X, "n": [0]}, "'n' has shape (1,), but the model takes ()"),
        ({"x": X.astype("uint8"), "n": 0}, "'x' has dtype uint8, but the model takes float16"),
        ({"x": X, "n": 0.5}, "'n' has dtype float64, but the model takes int64"),
        ({"x": None, "n": 0}, "'x' has dtype object"),
        ({"x": [[1.0], []], "n": 0}, "'x' is not an array"),
        ({"x": np.full((2, 3), -7e4), "n": 0}, "'x' holds -70000, which is too large for float16"),
        ([X, 0], "must be a mapping from name to array, not list"),
    ],
)
def test_a_bad_input_is_named_in_one_line(given, message):
    with pytest.raises(InputError) as raised:
        ordered_inputs(PORTS, given)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)
