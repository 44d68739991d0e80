"""The three kinds of model, ONNX, Relax and PrimFunc, behind one interface."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx
import tvm
from tvm import ir, relax, tirx
from tvm.sym import Analyzer

from snaplight.analysis.accesses import overwritten_params, written_params
from snaplight.analysis.building import specialized
from snaplight.analysis.expressions import cast, dtype_of, find, index, variables
from snaplight.analysis.extents import BOUNDS
from snaplight.errors import ModelError
from snaplight.graph.onnx_import import import_onnx, onnx_inputs, read_onnx
from snaplight.graph.shapes import Bounds, Derived, Shape, Shapes, bound_shapes
from snaplight.graph.tensors import tensor_dtype

MOST_OPERATORS = 100_000  # which take minutes to compile

AnyModel: TypeAlias = str | os.PathLike | onnx.ModelProto | tvm.IRModule | relax.Function | tirx.PrimFunc


@dataclass(frozen=True)
class OnnxSource:
    model: onnx.ModelProto
    attributes: None = None

    @property
    def inputs(self) -> dict[str, tuple[Shape, str]]:
        return onnx_inputs(self.model)

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.model.graph.output]

    def with_shapes(self, shapes: Shapes, bounds: Bounds) -> tvm.IRModule:
        return import_onnx(self.model, shapes, bounds)


@dataclass(frozen=True)
class RelaxSource:
    mod: tvm.IRModule  # its entry is "main"
    outputs: None = None  # they have no names

    @property
    def inputs(self) -> dict[str, tuple[Shape, str]]:
        return {
            name: (_shape(_extents(param)), tensor_dtype(param.ty)) for name, param in self._params.items()
        }

    @property
    def attributes(self) -> ir.DictAttrs:
        return self.mod["main"].attrs

    def with_shapes(self, shapes: Shapes, bounds: Bounds) -> tvm.IRModule:
        symbols = _symbols({name: _extents(param) for name, param in self._params.items()}, shapes, bounds)
        sizes = {size: tirx.Var(size, "int64") for size in bounds}
        values = {var: sizes[value] if isinstance(value, str) else value for var, value in symbols.items()}
        mod = relax.transform.BindSymbolicVars(values, "main")(self.mod) if values else self.mod.clone()
        if bounds:
            mod["main"] = mod["main"].with_attr(BOUNDS, dict(bounds))
        return mod

    @property
    def _params(self) -> dict[str, ir.Var]:
        return _named(self.mod["main"].params)


@dataclass(frozen=True)
class PrimFuncSource:
    """A buffer is an input unless it is written before it is read, and an output if it is written."""

    func: tirx.PrimFunc

    @property
    def inputs(self) -> dict[str, tuple[Shape, str]]:
        overwritten = set(overwritten_params(self.func))
        return {
            name: (_shape(buffer.shape), dtype_of(buffer))
            for name, buffer in self.buffers.items()
            if buffer not in overwritten
        }

    @property
    def outputs(self) -> list[str]:
        written = set(written_params(self.func))
        return [name for name, buffer in self.buffers.items() if buffer in written]

    @property
    def buffers(self) -> dict[str, ir.Var]:
        return _named(list(filter(tirx.is_buffer_var, self.func.params)))

    @property
    def attributes(self) -> ir.DictAttrs:
        return self.func.attrs

    def symbols(self, shapes: Shapes, bounds: Bounds) -> dict[ir.Var, int | str]:
        """The value of each variable of the inputs' shapes, or the name of its size."""
        return _symbols({name: self.buffers[name].shape for name in self.inputs}, shapes, bounds)

    def with_shapes(self, shapes: Shapes, bounds: Bounds) -> tirx.PrimFunc:
        symbols = self.symbols(shapes, bounds)
        return with_values(self.func, {var: n for var, n in symbols.items() if isinstance(n, int)}, symbols)


Source = OnnxSource | RelaxSource | PrimFuncSource


def source_of(model: AnyModel) -> Source:
    if isinstance(model, str | os.PathLike | onnx.ModelProto):
        proto = read_onnx(model)
        _check_length(len(proto.graph.node) + sum(len(one.node) for one in proto.functions))
        return OnnxSource(proto)
    if isinstance(model, relax.Function | tirx.PrimFunc):
        model = tvm.IRModule({"main": model})
    if not isinstance(model, tvm.IRModule):
        raise ModelError(
            f"a model is an ONNX file or proto, an IRModule or a PrimFunc, not a {type(model).__name__}"
        )
    functions = {name.name_hint: func for name, func in model.functions_items()}
    entries = {
        name: func for name, func in functions.items() if isinstance(func, relax.Function)
    } or functions
    if "main" not in entries and len(entries) != 1:
        raise ModelError(f"the module has no function 'main', only {', '.join(entries) or 'none'}")
    entry = entries.get("main") or next(iter(entries.values()))
    if isinstance(entry, tirx.PrimFunc):
        return PrimFuncSource(entry)
    _check_length(len(find(list(entries.values()), relax.Binding)))
    mod = model.clone()
    for name, func in entries.items():
        mod[name] = func.without_attr("global_symbol")  # so that it is inlined if called, and else dropped
    mod["main"] = entry.with_attr("global_symbol", "main")
    return RelaxSource(mod)


def _check_length(operators: int) -> None:
    if operators > MOST_OPERATORS:
        raise ModelError(f"the model has {operators:,} operators, and the limit is {MOST_OPERATORS:,}")


def with_values(
    func: tirx.PrimFunc, values: Mapping[ir.Var, float], sizes: Collection[ir.Var] = ()
) -> tirx.PrimFunc:
    """The function with these extents and scalar parameters fixed. Its shapes may still use `sizes`."""
    func = specialized(func, {var: tirx.const(value, dtype_of(var)) for var, value in values.items()})
    # A launch plan's tensors are compact, which fixes any strides and offsets that the function leaves open.
    wanted, analyzer = [], Analyzer()
    for param in filter(tirx.is_buffer_var, func.params):
        if not variables(param.shape) <= set(sizes):
            raise ModelError(f"the shape of parameter {param.name!r} does not follow from the inputs' shapes")
        wanted.append((param, param.elem_offset, index(0)))
        for axis, stride in enumerate(param.strides):
            wanted.append(
                (param, stride, analyzer.simplify(math.prod(param.shape[axis + 1 :], start=index(1))))
            )
    opened = {}
    for param, given, compact in wanted:
        if isinstance(given, ir.Var) and given not in set(sizes):
            opened[given] = analyzer.simplify(cast(compact, dtype_of(given)))
        elif not analyzer.can_prove_equal(given, cast(compact, dtype_of(given))):
            raise ModelError(
                f"parameter {param.name!r} has strides or an offset, and a launch plan's tensors are compact"
            )
    return specialized(func, opened)


def _named(params: Sequence[ir.Var]) -> dict[str, ir.Var]:
    """TVM lets parameters share a name. Later ones get a suffix, as when it prints them."""
    named: dict[str, ir.Var] = {}
    for param in params:
        names = (f"{param.name}_{n}" if n else param.name for n in range(len(params)))
        named[next(name for name in names if name not in named)] = param
    return named


def _extents(param: ir.Var) -> Sequence[ir.Expr]:
    if not isinstance(param.ty, relax.TensorType) or not isinstance(param.ty.shape, relax.ShapeExpr):
        raise ModelError(f"parameter {param.name!r} is not a tensor with a declared shape")
    return param.ty.shape.values


def _shape(extents: Sequence[ir.Expr]) -> Shape:
    return tuple(
        one.value if isinstance(one, tirx.IntImm) else one.name if isinstance(one, ir.Var) else Derived(one)
        for one in extents
    )


def _symbols(
    extents: Mapping[str, Sequence[ir.Expr]], shapes: Shapes, bounds: Bounds
) -> dict[ir.Var, int | str]:
    known = bound_shapes({name: _shape(one) for name, one in extents.items()}, shapes, bounds)
    pairs = (pair for name, one in extents.items() for pair in zip(one, known[name], strict=True))
    return {extent: value for extent, value in pairs if isinstance(extent, ir.Var)}
