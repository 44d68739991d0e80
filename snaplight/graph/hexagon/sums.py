"""Keeps a float16 sum in float32 until the steps after it have brought it back into range.

TVM's fusion ends a kernel at a sum, so a norm's sum of squares would be stored as float16, and overflow.
The same goes for the values that TVM's own operators keep between their steps.
"""

from __future__ import annotations

from collections.abc import Iterable

import tvm
from tvm import ir, relax
from tvm.ir.transform import module_pass
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import is_call
from snaplight.graph.functions import map_relax_functions
from snaplight.graph.tensors import tensor_dtype

PRODUCTS = ("multiply", "power", "square")
ARITHMETIC = (*PRODUCTS, "add", "divide", "log", "maximum", "rsqrt", "sqrt", "subtract")
MEANS = ("mean", "nn.avg_pool1d", "nn.avg_pool2d", "nn.avg_pool3d")
# TVM keeps their coordinates, count or exponential in the type of the data.
COMPOUNDS = ("image.grid_sample", "nn.instance_norm", "nn.softplus")
SCANS = ("cumprod", "cumsum")


@module_pass(opt_level=0, name="snaplight.widen_sums")
def widen_sums(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
    return map_relax_functions(mod, _Widener().visit_expr)


@relax.expr_functor.mutator
class _Widener(relax.PyExprMutator):
    """Each widened call ends in a cast to float16, which the next one looks through."""

    def __init__(self) -> None:
        super().__init__()
        self._widened: set[ir.Var] = set()

    def visit_call_(self, call: ir.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if not isinstance(call.ty, relax.TensorType) or tensor_dtype(call.ty) != "float16":
            return call
        if _is_any(call, "sum", *MEANS):
            terms = self._bound(call.args[0], *PRODUCTS)
            if terms is None and _is_any(call, *MEANS):  # it is no larger than its terms
                return call
            operands = [self._wide(call.args[0]) if terms is None else self._in_float32(terms)]
            wide = self.builder_.emit(ir.Call(call.op, operands, call.attrs))
            self._widened.add(wide)
        elif _is_any(call, *ARITHMETIC) and (sums := self._sums_among(call.args)):
            wide = self._in_float32(call)
            # It ends where it spreads the sum over a larger tensor, as a norm's last step does.
            if any(structural_equal(one.ty, call.ty) for one in sums):
                self._widened.add(wide)
        elif _is_any(call, *COMPOUNDS):
            wide = self._in_float32(call)
        elif _is_any(call, *SCANS):
            scan = relax.op.cumsum if is_call(call, "cumsum") else relax.op.cumprod
            wide = scan(call.args[0], call.attrs.axis, "float32", call.attrs.exclusive)
        else:
            return call
        return relax.op.astype(wide, "float16")

    def _sums_among(self, values: Iterable[relax.Expr]) -> list[relax.Expr]:
        return [one for one in values if self._before_cast(one) is not None]

    def _in_float32(self, call: ir.Call) -> ir.Var:
        operands = {one: self._wide(one) for one in dict.fromkeys(call.args)}
        return self.builder_.emit(ir.Call(call.op, [operands[one] for one in call.args], call.attrs))

    def _wide(self, value: relax.Expr) -> relax.Expr:
        if tensor_dtype(value.ty) != "float16":
            return value
        wide = self._before_cast(value)
        return self.builder_.emit(relax.op.astype(value, "float32")) if wide is None else wide

    def _before_cast(self, value: relax.Expr) -> ir.Var | None:
        cast = self._bound(value, "astype")
        return cast.args[0] if cast is not None and cast.args[0] in self._widened else None

    def _bound(self, value: relax.Expr, *operators: str) -> ir.Call | None:
        call = self.lookup_binding(value) if isinstance(value, ir.Var) else None
        if call is None or not _is_any(call, *operators):
            return None
        # The operands of another dataflow block's output are out of reach.
        is_local = [isinstance(one, relax.DataflowVar) for one in (value, *call.args)]
        return call if is_local[0] or not any(is_local) else None


def _is_any(call: ir.Call, *operators: str) -> bool:
    return any(is_call(call, name) for name in operators)
