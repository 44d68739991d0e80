"""One ONNX node on its way into Relax, and the two stock ways to get its value."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import _get_convert_map, onnx_input

TVM_CONVERTERS = _get_convert_map()


def constant(array: np.ndarray) -> relax.Expr:
    # Given the array itself, relax.const would narrow 64-bit types or make one more copy.
    return relax.const(tvm.runtime.tensor(np.asarray(array)))


def is_constant(value: relax.Expr) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def shape_of(value: relax.Expr) -> tuple[int, ...]:
    return tuple(map(int, value.ty.shape))


def dtype_of(value: relax.Expr) -> str:
    return str(value.ty.dtype.dtype)


@dataclass(frozen=True)
class Node:
    """An operator with its converted inputs. An optional input that was left out reads as None."""

    op: str
    inputs: list[Any]
    attrs: dict[str, Any]
    outputs: int
    opset: int
    builder: relax.BlockBuilder

    def input(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def values(self, index: int) -> list[Any]:
        """The elements of an input that must be known at compile time; none if it was left out."""
        value = self.input(index)
        if value is not None and not is_constant(value):
            raise ValueError(f"input {index} must be a constant")
        return [] if value is None else value.value.numpy().ravel().tolist()

    def text(self, name: str, default: str) -> str:
        return self.attrs[name].decode() if name in self.attrs else default

    def with_attrs(self, **attrs: Any) -> "Node":
        return replace(self, attrs=self.attrs | attrs)

    def with_inputs(self, *inputs: Any) -> "Node":
        return replace(self, inputs=list(inputs))

    def convert_with_tvm(self) -> relax.Expr:
        converter = TVM_CONVERTERS[self.op].get_converter(self.opset)
        attrs = self.attrs | {"tvm_custom": {"name": self.op, "num_outputs": self.outputs}}
        return self.builder.normalize(converter(self.builder, onnx_input(self.inputs), attrs, [{}, {}]))

    def try_to_evaluate(self) -> list[np.ndarray] | None:
        try:
            return self.evaluate()
        except (NotImplementedError, RuntimeError):  # The reference lacks some old versions of operators.
            return None

    def evaluate(self) -> list[np.ndarray]:
        """The outputs of a node whose inputs are all constants, from ONNX's reference implementation."""
        names = ["" if value is None else f"in{index}" for index, value in enumerate(self.inputs)]
        feeds = {name: value.value.numpy() for name, value in zip(names, self.inputs, strict=True) if name}
        outputs = [f"out{index}" for index in range(self.outputs)]
        node = onnx.helper.make_node(self.op, names, outputs, **self.attrs)
        # The evaluator ignores the opset of a bare node, so it gets a function.
        function = onnx.helper.make_function(
            "", "", list(feeds), outputs, [node], [onnx.helper.make_opsetid("", self.opset)]
        )
        with np.errstate(all="ignore"):
            return [np.asarray(y) for y in ReferenceEvaluator(function).run(None, feeds, attributes={})]
