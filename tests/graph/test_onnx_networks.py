"""The exported networks import, and their seeded weights make a telling test."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tvm
from tvm import relax

from benchmarks.models import NAMES, load
from snaplight.graph.onnx_import import import_onnx

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 64, 96), np.float32)


def reference(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})


@pytest.mark.parametrize("name", NAMES)
def test_network_imports_as_plain_operators_with_the_right_shapes(name):
    model = load(name, (64, 96), batch=2)
    module = import_onnx(model, {})
    assert len(module.functions) == 1
    result = module["main"].ret_ty
    types = result.fields if isinstance(result, relax.TupleType) else [result]
    assert [tuple(map(int, ty.shape)) for ty in types] == [y.shape for y in reference(model, IMAGES)]


@pytest.mark.parametrize("name", NAMES)
def test_activations_stay_of_order_one_and_depend_on_the_input(name):
    model = load(name, (64, 96), batch=2)
    convs = [node for node in model.graph.node if node.op_type == "Conv"]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in convs)
    for y in reference(model, IMAGES):
        assert 0.1 < y.std() < 3
        assert np.abs(y[0] - y[1]).max() > 0.05 * np.abs(y).max()
    assert len({tensor.raw_data for tensor in model.graph.initializer}) == len(model.graph.initializer)


def test_the_detector_matches_onnxruntime():
    model, x = load("yolo", (32, 64)), IMAGES[:1, :, :32, :64].copy()
    built = tvm.compile(import_onnx(model, {}), tvm.target.Target({"kind": "llvm", "opt-level": 0}))
    outputs = relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(x))
    for ours, theirs in zip(outputs, reference(model, x), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-4 * np.abs(theirs).max())
