"""The three kinds of model, ONNX, Relax and PrimFunc, behind one interface."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx
import tvm
from tvm import ir, relax, tirx

from snaplight.analysis.accesses import overwritten_params, written_params
from snaplight.analysis.expressions import dtype_of, is_constant, is_static, shape_of
from snaplight.errors import ModelError
from snaplight.graph.onnx_import import import_onnx, onnx_inputs, read_onnx
from snaplight.graph.region import tensor_dtype
from snaplight.graph.shapes import Shape, fix_shapes

Shapes = Mapping[str, Sequence[int]]
AnyModel: TypeAlias = str | os.PathLike | onnx.ModelProto | tvm.IRModule | relax.Function | tirx.PrimFunc


@dataclass(frozen=True)
class OnnxSource:
    model: onnx.ModelProto

    @property
    def inputs(self) -> dict[str, tuple[Shape, str]]:
        return onnx_inputs(self.model)

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.model.graph.output]

    def with_shapes(self, shapes: Shapes) -> tvm.IRModule:
        return import_onnx(self.model, shapes)


@dataclass(frozen=True)
class RelaxSource:
    mod: tvm.IRModule  # its entry is "main"
    outputs: None = None  # they have no names

    @property
    def inputs(self) -> dict[str, tuple[Shape, str]]:
        return {
            name: (_shape(_extents(param)), tensor_dtype(param.ty)) for name, param in self._params.items()
        }

    def with_shapes(self, shapes: Shapes) -> tvm.IRModule:
        values = _symbols({name: _extents(param) for name, param in self._params.items()}, shapes)
        return relax.transform.BindSymbolicVars(values, "main")(self.mod) if values else self.mod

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

    def with_shapes(self, shapes: Shapes) -> tirx.PrimFunc:
        return with_values(
            self.func, _symbols({name: self.buffers[name].shape for name in self.inputs}, shapes)
        )


Source = OnnxSource | RelaxSource | PrimFuncSource


def source_of(model: AnyModel) -> Source:
    if isinstance(model, str | os.PathLike | onnx.ModelProto):
        return OnnxSource(read_onnx(model))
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
    mod = model.clone()
    for name, func in entries.items():
        mod[name] = func.without_attr("global_symbol")  # so that it is inlined if called, and else dropped
    mod["main"] = entry.with_attr("global_symbol", "main")
    return RelaxSource(mod)


def with_values(func: tirx.PrimFunc, values: Mapping[ir.Var, float]) -> tirx.PrimFunc:
    """The function with symbolic extents and scalar parameters fixed, for the tensors of a launch plan."""
    func = _specialized(func, values)
    # Those tensors are compact, which fixes any strides and offsets that the function leaves open.
    wanted = []
    for param in filter(tirx.is_buffer_var, func.params):
        if not is_static(param):
            raise ModelError(f"the shape of parameter {param.name!r} does not follow from the inputs' shapes")
        wanted.append((param, param.elem_offset, 0))
        shape = shape_of(param)
        wanted += [(param, one, math.prod(shape[n + 1 :])) for n, one in enumerate(param.strides)]
    for param, given, compact in wanted:
        if not isinstance(given, ir.Var) and not is_constant(given, compact):
            raise ModelError(
                f"parameter {param.name!r} has strides or an offset, and a launch plan's tensors are compact"
            )
    return _specialized(func, {given: compact for _, given, compact in wanted if isinstance(given, ir.Var)})


def _specialized(func: tirx.PrimFunc, values: Mapping[ir.Var, float]) -> tirx.PrimFunc:
    """Only `specialize` reaches the variables in buffers' types, and it takes only parameters."""
    if not values:
        return func
    params = list(dict.fromkeys([*func.params, *values]))
    constants = {var: tirx.const(value, dtype_of(var)) for var, value in values.items()}
    return tirx.PrimFunc(params, func.body, func.ret_type, func.attrs).specialize(constants)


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
    return tuple(one.value if isinstance(one, tirx.IntImm) else str(one) for one in extents)


def _symbols(extents: Mapping[str, Sequence[ir.Expr]], shapes: Shapes) -> dict[ir.Var, int]:
    fixed = fix_shapes({name: _shape(one) for name, one in extents.items()}, shapes)
    pairs = (pair for name, one in extents.items() for pair in zip(one, fixed[name], strict=True))
    return {extent: value for extent, value in pairs if isinstance(extent, ir.Var)}
