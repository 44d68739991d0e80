"""A Relax function's bounded symbolic sizes, as its kernels see them."""

from __future__ import annotations

from tvm import ir, relax, tirx

from snaplight.analysis.expressions import Expr, Var, cast, dtype_of, substitute
from snaplight.analysis.extents import BOUNDS, bounded_size, sizes_in
from snaplight.analysis.stages import Declined
from snaplight.graph.tensors import dimensions_of


class Sizes:
    """In a kernel, a size is an int32 parameter."""

    def __init__(self, func: relax.Function) -> None:
        self._bounds = {str(name): int(bound) for name, bound in func.attrs.get(BOUNDS, {}).items()}
        self._bounded: dict[Var, Expr] = {}
        self.arguments: dict[Var, Expr] = {}  # what the function passes for each parameter

    def bounded(self, length: Expr) -> Expr:
        """An expression of the function's sizes, as one of the parameters."""
        for size in sizes_in(length):
            if size.name not in self._bounds:
                raise Declined(f"{size.name} has no bound")
            if size not in self._bounded:
                own = tirx.Var(f"size{len(self._bounded)}", "int32")
                self._bounded[size] = bounded_size(own, self._bounds[size.name])
                self.arguments[own] = cast(size, "int32")
        return substitute(length, self._bounded)

    def of_call(self, func: tirx.PrimFunc, call: ir.Call) -> dict[Var, Expr]:
        """The value of each of a callee's scalar parameters and symbolic dimensions."""
        results = call.ty.fields if isinstance(call.ty, ir.TupleType) else [call.ty]
        given = [*(one if ir.is_prim_expr(one) else one.ty for one in call.args[1].fields), *results]
        values: dict[Var, Expr] = {}
        for param, argument in zip(func.params, given, strict=True):
            own, passed = (
                (param.shape, dimensions_of(argument)) if tirx.is_buffer_var(param) else ([param], [argument])
            )
            pairs = zip(own, passed, strict=False)
            values |= {
                var: cast(self.bounded(value), dtype_of(var))
                for var, value in pairs
                if isinstance(var, ir.Var)
            }
        shapes = [list(param.shape) for param in func.params if tirx.is_buffer_var(param)]
        if not values.keys() >= set(sizes_in(shapes)):
            raise Declined("a dimension does not follow from the arguments")
        return values
