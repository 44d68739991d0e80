"""Quantising float32 with integer instructions."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.hexagon.support import run


@pytest.mark.parametrize(
    ("scale", "zero"),
    [(0.0187, np.uint8(114)), (0.25, np.int8(-128)), (3e-20, np.int8(5)), (7e9, np.uint8(255))],
)
def test_a_float_input_is_quantised_in_vectors(scale, zero):
    rng, scale, limits = np.random.default_rng(0), np.float32(scale), np.iinfo(zero.dtype)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 3e38, -3e38], "float32")
    any_bits = rng.integers(0, 2**32, 2000, "uint32").view("float32")
    steps = np.concatenate([np.arange(-600, 600) / 2, rng.uniform(-300, 300, 5000)]).astype("float32")
    x = np.concatenate([special, any_bits, steps * scale])
    graph = helper.make_graph(
        [helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["y"])],
        "quantize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", helper.np_dtype_to_tensor_dtype(zero.dtype), x.shape)],
        [numpy_helper.from_array(np.array(one), name) for name, one in (("scale", scale), ("zero", zero))],
    )
    ran = run(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), x)
    assert [(one.rule, one.stand_in) for one in ran.kernels] == [("elementwise", "")]
    assert ran.packets < x.size / 2

    with np.errstate(all="ignore"):
        real = np.nan_to_num(x / scale, nan=-np.inf).clip(-999, 999)
    errors = np.abs(ran.output - (np.rint(real) + int(zero)).clip(limits.min, limits.max))
    may_differ = (np.abs(real % 1 - 0.5) < 1e-4) & (scale != 0.25)  # a power of two keeps ties exact
    assert (errors <= may_differ).all()
