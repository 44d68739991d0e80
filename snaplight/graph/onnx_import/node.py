"""One ONNX node on its way into Relax, and the stock ways to get its value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax, te
from tvm.relax.frontend.onnx.onnx_frontend import _get_convert_map, onnx_input

from snaplight.graph.onnx_import.dtypes import check_dtype
from snaplight.graph.onnx_import.sizes import Size, Unsettled, from_tir, is_fixed, to_tir
from snaplight.graph.tensors import array_of

CONTRIB = "com.microsoft"  # the domain of onnxruntime's own operators
TVM_CONVERTERS = _get_convert_map()


def constant(array: np.ndarray) -> relax.Expr:
    check_dtype(array.dtype.name)
    # Given the array itself, relax.const would narrow 64-bit types or make one more copy.
    return relax.const(tvm.runtime.tensor(np.asarray(array)))


def is_constant(value: relax.Expr) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def shape_of(value: relax.Expr) -> tuple[Any, ...]:
    """Each extent is an integer or a `Size`."""
    return tuple(map(from_tir, value.ty.shape))


def dtype_of(value: relax.Expr) -> str:
    return str(value.ty.dtype.dtype)


def type_of(value: relax.Expr | None) -> onnx.TypeProto:
    if not isinstance(getattr(value, "ty", None), relax.TensorType):
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else str(extent) for extent in shape_of(value)]
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(value)))
    return onnx.helper.make_tensor_type_proto(element, shape)


def shape_expr(shape: Sequence[Any]) -> relax.Expr:
    return relax.ShapeExpr(list(map(to_tir, shape)))


@dataclass
class Known:
    """The tensors that are computed from sizes alone."""

    arrays: dict[relax.Expr, np.ndarray] = field(default_factory=dict)  # of numbers and `Size`s
    doubts: dict[relax.Expr, str] = field(default_factory=dict)  # why the others have no such array
    tensors: dict[tuple[object, ...], relax.Expr] = field(default_factory=dict)  # those of `Node.once`


@dataclass(frozen=True)
class Node:
    """An operator with its converted inputs. An optional input that was left out reads as None."""

    op: str
    inputs: list[Any]
    attrs: dict[str, Any]
    outputs: int
    opset: int
    builder: relax.BlockBuilder
    known: Known

    def input(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def array(self, index: int) -> np.ndarray | None:
        """An input that is known at compile time. It holds `Size`s if its dtype is `object`."""
        value = self.input(index)
        return array_of(value) if is_constant(value) else self.known.arrays.get(value)

    def values(self, index: int) -> list[Any]:
        """The elements of an input that must be known at compile time; none if it was left out."""
        if (value := self.input(index)) is None:
            return []
        if value in self.known.doubts:
            raise Unsettled(f"input {index} is not known at compile time: {self.known.doubts[value]}")
        if (array := self.array(index)) is None:
            raise ValueError(f"input {index} must be a constant")
        return array.ravel().tolist()

    def axis(self, default: int, rank: int | None = None) -> int:
        """The attribute `axis`, counted from the start. It is one of the first input's, or of `rank` axes."""
        return checked_axis(self.attrs.get("axis", default), rank or len(shape_of(self.input(0))))

    def axes(self) -> list[int]:
        """They were an attribute in older opsets, and are the second input in newer ones."""
        return list(self.attrs.get("axes") or self.values(1))

    def text(self, name: str, default: str) -> str:
        return self.attrs[name].decode() if name in self.attrs else default

    def only_with(self, **usual: Any) -> None:
        """Refuses other values of these attributes."""
        for name, value in usual.items():
            if self.attrs.get(name, value) != value:
                raise ValueError(f"this value of {name!r} is not supported")

    def require_inputs(self) -> None:
        """Those that ONNX does not mark as optional."""
        if onnx.defs.has(self.op, self.opset):
            for index, formal in enumerate(onnx.defs.get_schema(self.op, self.opset).inputs):
                if formal.option == formal.option.Single and self.input(index) is None:
                    raise ValueError(f"its input {formal.name!r} is missing")

    def only_inputs(self, count: int) -> None:
        """Refuses the optional inputs after these."""
        for index, value in enumerate(self.inputs[count:], count):
            if value is not None:
                raise ValueError(f"input {index} is not supported")

    def with_attrs(self, **attrs: Any) -> "Node":
        return replace(self, attrs=self.attrs | attrs)

    def with_inputs(self, *inputs: Any) -> "Node":
        return replace(self, inputs=list(inputs))

    def emit(self, value: relax.Expr) -> relax.Expr:
        """The value with its type, and bound to a variable so that it is computed once."""
        value = self.builder.normalize(value)
        return value if isinstance(value, relax.Var) or is_constant(value) else self.builder.emit(value)

    def once(self, key: tuple[object, ...], make: Callable[[], relax.Expr]) -> relax.Expr:
        """What `make` gives, shared by all nodes that ask with this key."""
        if key not in self.known.tensors:
            self.known.tensors[key] = self.emit(make())
        return self.known.tensors[key]

    def compute(self, name: str, shape: Sequence[Any], element: Callable[..., Any], *operands: Any) -> Any:
        """The tensor whose element at the indices `at` is `element(at, *operands)`.

        Tensors and sizes, in lists too, must come as operands: the function has its own variables for them.
        """

        def define(extents: list[Any], *own: Any) -> te.Tensor:
            return te.compute(extents, lambda *at: element(at, *own), name)

        def passed(operand: Any) -> Any:
            if isinstance(operand, list | tuple):
                return list(map(passed, operand))
            if isinstance(operand, Size):
                return to_tir(operand)
            return self.emit(operand) if isinstance(operand, relax.Expr) else operand

        extents = list(map(to_tir, shape))
        return self.builder.emit_te(define, extents, *map(passed, operands), primfunc_name_hint=name)

    def convert_with_tvm(self) -> relax.Expr:
        converter = TVM_CONVERTERS[self.op.removeprefix(f"{CONTRIB}.")].get_converter(self.opset)
        attrs = self.attrs | {"tvm_custom": {"name": self.op, "num_outputs": self.outputs}}
        try:
            return self.builder.normalize(converter(self.builder, onnx_input(self.inputs), attrs, [{}, {}]))
        except (AttributeError, TypeError):  # It has taken a symbolic size for an integer.
            self.require_fixed()
            raise

    def require_fixed(self) -> None:
        for value in self.inputs:
            if isinstance(getattr(value, "ty", None), relax.TensorType) and not is_fixed(shape_of(value)):
                raise Unsettled(f"it needs a fixed shape, not {list(shape_of(value))}")

    def proto(self) -> onnx.NodeProto:
        inputs = ["" if value is None else f"in{index}" for index, value in enumerate(self.inputs)]
        return onnx.helper.make_node(self.op, inputs, [f"out{n}" for n in range(self.outputs)], **self.attrs)

    def try_to_evaluate(self) -> list[np.ndarray] | None:
        try:
            return self.evaluate()
        except MemoryError:
            raise
        except Exception:  # The reference lacks many forms of operators, and fails on them in any way.
            return None

    def evaluate(self) -> list[np.ndarray]:
        """The outputs of a node whose inputs are all constants, from ONNX's reference implementation."""
        node = self.proto()
        feeds = {name: one.value.numpy() for name, one in zip(node.input, self.inputs, strict=True) if name}
        # The evaluator ignores the opset of a bare node, so it gets a function.
        function = onnx.helper.make_function(
            "", "", list(feeds), node.output, [node], [onnx.helper.make_opsetid("", self.opset)]
        )
        with np.errstate(all="ignore"):
            return [np.asarray(y) for y in ReferenceEvaluator(function).run(None, feeds, attributes={})]


Converter = Callable[[Node], relax.Expr]


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank
