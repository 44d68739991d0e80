"""Gives a float32 model's convs and matmuls float16 factors, which is the form that HVX multiplies."""

from __future__ import annotations

import tvm
from tvm import ir, relax
from tvm.ir.transform import module_pass

from snaplight.analysis.expressions import is_call
from snaplight.graph.functions import map_relax_functions
from snaplight.graph.precision import suits_float16


@module_pass(opt_level=0, name="snaplight.halve_factors")
def halve_factors(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
    """Sums and all other operators stay in float32. A cast fuses into the kernel that makes its input."""
    return map_relax_functions(mod, _Halver().visit_expr)


@relax.expr_functor.mutator
class _Halver(relax.PyExprMutator):
    def visit_call_(self, call: ir.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        is_product = is_call(call, "matmul") or (is_call(call, "nn.conv2d") and call.attrs.groups == 1)
        if not is_product or not all(map(self._can_be_halved, call.args)):
            return call
        halves = [relax.op.astype(factor, "float16") for factor in call.args]
        if is_call(call, "matmul"):
            return relax.op.matmul(*halves, out_dtype="float32")
        names = ("strides", "padding", "dilation", "data_layout", "kernel_layout", "out_layout")
        settings = {name: getattr(call.attrs, name) for name in names}
        return relax.op.nn.conv2d(*halves, **settings, out_dtype="float32")

    def _can_be_halved(self, factor: relax.Expr) -> bool:
        if str(factor.ty.dtype) != "float32":
            return False
        while isinstance(factor, ir.Var) and is_call(bound := self.lookup_binding(factor), "permute_dims"):
            factor = bound.args[0]
        return not isinstance(factor, ir.GenericConst) or suits_float16(factor.value.numpy())
