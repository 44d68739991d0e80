"""Walks a module's `main`, and adds its calls of kernels to a launch plan."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import tvm
from tvm import ir, relax, te, tirx

from snaplight.analysis.expressions import is_call
from snaplight.errors import ModelError
from snaplight.graph.caches import CACHE, is_packed_call
from snaplight.graph.conditions import size_names
from snaplight.graph.formulas import NoFormula, formula_of
from snaplight.graph.launches import PlanBuilder, Tensor
from snaplight.graph.tensors import array_of, dimensions_of, tensor_dtype
from snaplight.runtime.formulas import Extent, combine
from snaplight.runtime.replay import Progress

_VIEW = "vm.builtin.reshape"  # which TVM puts around its scans


class Interpreter:
    """`cached` has the positions of the parameters that stand for caches. They only name a size."""

    def __init__(self, builder: PlanBuilder, mod: tvm.IRModule, cached: Collection[int]) -> None:
        self._builder, self._mod, self._main = builder, mod, mod["main"]
        self._values = size_names(self._main)
        self.inputs: dict[int, Tensor] = {}  # by the parameter's position
        self.caches: dict[int, Tensor] = {}
        for position, param in enumerate(self._main.params):
            if position not in cached:
                self._values[param] = self.inputs[position] = self._new_tensor(param.ty, param.name)

    def outputs(self, progress: Progress | None) -> list[Tensor]:
        bindings = [binding for block in self._main.body.blocks for binding in block.bindings]
        for done, binding in enumerate(bindings, 1):
            self._values[binding.var] = value = self._evaluate(binding.value)
            if isinstance(binding, relax.MatchCast):
                self._match(binding.ty, value)
            if progress:
                progress(done, len(bindings))
        return self._leaves(self._evaluate(self._main.body.body), self._main.body.body.ty)

    def _evaluate(self, expr: ir.Expr) -> Any:
        if isinstance(expr, ir.GenericConst) and expr not in self._values:
            array = array_of(expr)
            self._values[expr] = self._builder.tensor(array.shape, array.dtype.name, array)
        if expr in self._values:
            return self._values[expr]
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return expr.value
        if isinstance(expr, ir.Tuple | relax.ShapeExpr):
            return tuple(map(self._evaluate, expr.fields if isinstance(expr, ir.Tuple) else expr.values))
        if isinstance(expr, ir.TupleGetItem):
            return self._evaluate(expr.tuple_value)[expr.index]
        if is_call(expr, "call_tir") or is_call(expr, "call_tir_inplace"):
            return self._call(expr)
        if is_packed_call(expr, _VIEW):
            return replace(self._evaluate(expr.args[1]), shape=self._evaluate(expr.args[2]))
        if is_packed_call(expr, CACHE):
            if (position := self._evaluate(expr.args[1])) not in self.caches:
                self.caches[position] = self._new_tensor(expr.ty, "a cache")
            return self.caches[position]
        try:
            return formula_of(expr, self._values)
        except NoFormula:
            what = getattr(expr.op, "name", expr.op) if isinstance(expr, ir.Call) else type(expr).__name__
            raise ModelError(f"{what} cannot be part of a launch plan, which holds only kernels") from None

    def _call(self, expr: ir.Call) -> Any:
        name, arguments = expr.args[0].name_hint, self._evaluate(expr.args[1])
        types = expr.ty.fields if isinstance(expr.ty, ir.TupleType) else [expr.ty]
        places = list(expr.attrs.inplace_indices) if is_call(expr, "call_tir_inplace") else [-1] * len(types)
        results = [
            arguments[n] if n >= 0 else self._new_tensor(ty, name)
            for n, ty in zip(places, types, strict=True)
        ]
        fresh = [result for n, result in zip(places, results, strict=True) if n < 0]
        self._builder.call(name, self._mod[name], [*arguments, *fresh])
        return tuple(results) if isinstance(expr.ty, ir.TupleType) else results[0]

    def _leaves(self, value: Any, ty: ir.Type) -> list[Tensor]:
        if isinstance(ty, ir.TupleType):
            return [leaf for pair in zip(value, ty.fields, strict=True) for leaf in self._leaves(*pair)]
        if isinstance(ty, ir.PrimType):  # a number leaves as a tensor of no axes
            number, result = tirx.Var("number", ty), self._builder.tensor((), str(ty.dtype))
            func = te.create_prim_func([number, te.compute((), lambda: number)])
            self._builder.call(f"return_{result.dtype}", func, [value, result])
            return [result]
        if not isinstance(value, Tensor):
            raise ModelError("the model returns something other than tensors and numbers")
        return [value]

    def _match(self, ty: ir.Type, value: Any) -> None:
        """A cast names the extents that are new, and has each run check the others."""
        real = value.shape if isinstance(value, Tensor) else value
        for wanted, extent in zip(dimensions_of(ty), real, strict=False):
            if isinstance(wanted, ir.Var):
                self._values.setdefault(wanted, extent)
            if (known := self._evaluate(wanted)) != extent:
                self._builder.require(combine("==", extent, known))

    def _new_tensor(self, ty: relax.TensorType, name: str) -> Tensor:
        if (shape := self._shape(ty)) is None:
            raise ModelError(f"the shape of {name} does not follow from the inputs', as a launch plan's must")
        return self._builder.tensor(shape, tensor_dtype(ty))

    def _shape(self, ty: ir.Type) -> list[Extent] | None:
        if not isinstance(shape := getattr(ty, "shape", None), relax.ShapeExpr):
            return None
        try:
            return [formula_of(extent, self._values) for extent in shape.values]
        except NoFormula:
            return None
