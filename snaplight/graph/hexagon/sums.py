"""Keeps a float16 sum in float32 until the steps after it have brought it back into range.

TVM's fusion ends a kernel at a sum, so a norm's sum of squares would be stored as float16, and overflow.
"""

from __future__ import annotations

import tvm
from tvm import ir, relax
from tvm.ir.transform import module_pass
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import is_call
from snaplight.graph.tensors import tensor_dtype

PRODUCTS = ("multiply", "power", "square")
ARITHMETIC = (*PRODUCTS, "add", "divide", "log", "maximum", "rsqrt", "sqrt", "subtract")


@module_pass(opt_level=0, name="snaplight.widen_sums")
def widen_sums(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
    mod, widener = mod.clone(), _Widener()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = widener.visit_expr(func)
    return mod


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
        if is_call(call, "sum") or is_call(call, "mean"):
            terms = self._bound(call.args[0], *PRODUCTS)
            if terms is None and is_call(call, "mean"):  # it is no larger than its terms
                return call
            operands = [self._wide(call.args[0]) if terms is None else self._in_float32(terms)]
            wide = self.builder_.emit(ir.Call(call.op, operands, call.attrs))
        elif any(is_call(call, name) for name in ARITHMETIC) and self._continues_a_sum(call):
            wide = self._in_float32(call)
        else:
            return call
        self._widened.add(wide)
        return relax.op.astype(wide, "float16")

    def _continues_a_sum(self, call: ir.Call) -> bool:
        """Not where it spreads the sum over a larger tensor, as a norm's last step does."""
        sums = (one for one in call.args if self._before_cast(one) is not None)
        return any(structural_equal(one.ty, call.ty) for one in sums)

    def _in_float32(self, call: ir.Call) -> ir.Var:
        operands = {one: self._wide(one) for one in dict.fromkeys(call.args)}
        return self.builder_.emit(ir.Call(call.op, [operands[one] for one in call.args], call.attrs))

    def _wide(self, value: relax.Expr) -> relax.Expr:
        wide = self._before_cast(value)
        return self.builder_.emit(relax.op.astype(value, "float32")) if wide is None else wide

    def _before_cast(self, value: relax.Expr) -> ir.Var | None:
        cast = self._bound(value, "astype")
        return cast.args[0] if cast is not None and cast.args[0] in self._widened else None

    def _bound(self, value: relax.Expr, *operators: str) -> ir.Call | None:
        call = self.lookup_binding(value) if isinstance(value, ir.Var) else None
        if call is None or not any(is_call(call, name) for name in operators):
            return None
        # The operands of another dataflow block's output are out of reach.
        is_local = [isinstance(one, relax.DataflowVar) for one in (value, *call.args)]
        return call if is_local[0] or not any(is_local) else None
