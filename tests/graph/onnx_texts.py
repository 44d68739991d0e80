"""ONNX graphs written as text, and checked against onnxruntime through a plain LLVM build."""

import numpy as np
import onnx
import onnx.parser
import tvm
from onnx import numpy_helper
from tvm import relax

from snaplight.graph.onnx_import import import_onnx, onnx_inputs
from tests.graph.nets import reference

RNG = np.random.default_rng(0)


def weight(*shape):
    return RNG.standard_normal(shape, np.float32)


def parse(text, opset=17, **weights):
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    for name, value in weights.items():
        array = np.asarray(value, "float32" if isinstance(value, list | float) and is_real(value) else None)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def is_real(value):
    return np.asarray(value).dtype.kind == "f"


def random_feeds(model, sizes):
    def extent(dim):
        return dim if isinstance(dim, int) else sum(sizes[name] for name in dim.split(" + "))

    return {
        name: weight(*map(extent, shape)).astype(dtype) for name, (shape, dtype) in onnx_inputs(model).items()
    }


def check(model, bounds=None, *sizes, feeds=None, instead=None, tolerance=1e-4):
    """The module, once it has given onnxruntime's outputs for each of `sizes`, in the order of `bounds`.

    Inputs are random but for `feeds`, which may be a function of the sizes. Only we get those in `instead`.
    """
    module = import_onnx(model, {}, bounds)
    # Optimising takes most of the time, and these kernels run a few times.
    built = tvm.compile(module, tvm.target.Target({"kind": "llvm", "opt-level": 0}))
    main = relax.VirtualMachine(built, tvm.cpu())["main"]
    for values in sizes or [()]:
        given = random_feeds(model, dict(zip(bounds or {}, values, strict=True)))
        given |= feeds(*values) if callable(feeds) else feeds or {}
        expected, result = (
            reference(model, given),
            main(*map(tvm.runtime.tensor, (given | (instead or {})).values())),
        )
        for ours, theirs in zip([result] if len(expected) == 1 else result, expected, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=tolerance, atol=tolerance, strict=True)
    return module
