"""Element types are kept, or else refused in one line."""

import numpy as np
import pytest
from onnx import TensorProto

import snaplight as sl
from snaplight.errors import ModelError
from tests.graph.nets import Net


@pytest.mark.parametrize(
    ("elem_type", "name"),
    [(77, "77"), (TensorProto.COMPLEX64, "complex64"), (TensorProto.BFLOAT16, "bfloat16")],
)
def test_an_input_of_an_unsupported_type(elem_type, name):
    net = Net()
    model = net.model(net.Identity(net.input(2, 3)))
    model.graph.input[0].type.tensor_type.elem_type = elem_type
    with pytest.raises(ModelError, match=f"^input 'v0' has the element type {name}, which is not supported$"):
        sl.compile(model)


def test_one_hot_has_the_type_of_its_values():
    net = Net()
    model = net.check(
        net.OneHot(net.given(np.array([2, -1, 0])), np.int64(4), np.array([-1, 2.5], "float32"))
    )
    assert not any("double" in kernel.source for kernel in model.plan.kernels)


def test_a_power_of_integers_is_refused_with_its_node():
    net = Net()
    x = net.given(np.arange(4, dtype="int32"))
    with pytest.raises(ModelError, match=r"^cannot import Pow \(node 'v1'\): powers of integers"):
        net.compile(net.Pow(x, x))
