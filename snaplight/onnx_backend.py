"""Snaplight behind ONNX's standard backend interface, which ONNX's own tests drive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from snaplight.errors import DeviceError, InputError
from snaplight.graph.onnx_import import onnx_inputs, read_onnx
from snaplight.graph.onnx_import.shaping import shaping_inputs
from snaplight.model import Model, compile

DEVICE = "CPU"  # where the arrays are. The kernels run on Snaplight's default device.


class PreparedModel(base.BackendRep):
    """Kernels need their shapes, so a run compiles again if an input that decides a shape has changed."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = read_onnx(model), options
        self._names = list(onnx_inputs(self._model))
        self._shaping = [name for name in self._names if name in shaping_inputs(self._model.graph)]
        self._constants: list[onnx.TensorProto] = []
        self._compiled: Model | None = None if self._shaping else compile(self._model, **options)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[np.ndarray, ...]:
        arrays = self._named(inputs)
        constants = [numpy_helper.from_array(np.asarray(arrays.pop(name)), name) for name in self._shaping]
        if self._compiled is None or constants != self._constants:
            fixed = onnx.ModelProto()
            fixed.CopyFrom(self._model)
            fixed.graph.initializer.extend(constants)
            self._compiled, self._constants = compile(fixed, **self._options), constants
        outputs = base.namedtupledict("Outputs", [output.name for output in self._model.graph.output])
        return outputs(*self._compiled.run(arrays, **kwargs))

    def _named(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(given) != len(self._names):
                raise InputError(f"the model has {len(self._names)} inputs, not {len(given)}")
            inputs = dict(zip(self._names, given, strict=True))
        for name in self._shaping:
            if name not in inputs:
                raise InputError(f"input {name!r} is missing")
        return dict(inputs)


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = DEVICE, **options: Any) -> PreparedModel:
        """The options are those of `snaplight.compile`."""
        if not cls.supports_device(device):
            raise DeviceError(f"the ONNX backend has the device {DEVICE!r}, not {device!r}")
        return PreparedModel(model, options)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = DEVICE, outputs_info: Any = None, **options: Any
    ) -> tuple[np.ndarray, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid("", options.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == DEVICE


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
