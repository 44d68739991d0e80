"""Writes running sums as plain reductions over blocks, which fuse, and take symbolic lengths.

Also works around TVM, whose sum along a last axis is wrong unless 32 work-items run in lockstep.
"""

from __future__ import annotations

import tvm
from tvm import ir, relax, te, tirx, topi
from tvm.ir.transform import module_pass

from snaplight.analysis.expressions import find, is_call
from snaplight.analysis.extents import INT32_MAX, extent_of
from snaplight.analysis.stages import Declined
from snaplight.graph.sizes import Sizes
from snaplight.graph.tensors import tensor_dtype

BLOCK = 32  # terms of one sum
MOST_UNBLOCKED = 128  # a shorter axis is summed directly, which saves two launches


@module_pass(opt_level=0, name="snaplight.sum_in_blocks")
def sum_in_blocks(mod: tvm.IRModule, _context: object) -> tvm.IRModule:
    rewriter = _Rewriter(mod.clone())
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and any(is_call(one, "cumsum") for one in find(func, ir.Call)):
            rewriter.sizes = Sizes(func)
            rewriter.builder_.update_func(name, rewriter.visit_expr(func))
    return rewriter.builder_.get()


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    sizes: Sizes

    def visit_call_(self, call: ir.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if not is_call(call, "cumsum") or not isinstance(call.ty.shape, relax.ShapeExpr):
            return call
        axis, dtype = int(call.attrs.axis or 0) % call.ty.ndim, tensor_dtype(call.ty)
        try:
            bound = int(extent_of(self.sizes.bounded(call.ty.shape.values[axis])))
        except Declined:
            bound = INT32_MAX
        data = relax.op.flatten(call.args[0]) if call.attrs.axis is None else call.args[0]
        return self.builder_.call_te(
            lambda terms: _running_sum(topi.cast(terms, dtype), axis, bound, bool(call.attrs.exclusive)),
            self.builder_.normalize(data),
            primfunc_name_hint="cumsum",
        )


def _running_sum(terms: te.Tensor, axis: int, bound: int, exclusive: bool) -> te.Tensor:
    length, zero = terms.shape[axis], tirx.const(0, terms.dtype)
    block = tirx.const(max(bound, 1) if bound <= MOST_UNBLOCKED else BLOCK, length.ty)

    def moved(at: tuple[ir.Expr, ...], position: ir.Expr) -> tuple[ir.Expr, ...]:
        return (*at[:axis], position, *at[axis + 1 :])

    def stretch(at: tuple[ir.Expr, ...], start: ir.Expr, end: ir.Expr) -> ir.Expr:
        step = te.reduce_axis((0, block))
        return te.sum(tirx.if_then_else(start + step < end, terms[moved(at, start + step)], zero), step)

    within = te.compute(
        terms.shape, lambda *at: stretch(at, at[axis] // block * block, at[axis] + int(not exclusive))
    )
    if bound <= MOST_UNBLOCKED:
        return within
    blocks = moved(tuple(terms.shape), (length + BLOCK - 1) // BLOCK)
    totals = te.compute(blocks, lambda *at: stretch(at, at[axis] * block, length))
    before = _running_sum(totals, axis, -(-bound // BLOCK), exclusive=True)
    return te.compute(terms.shape, lambda *at: before[moved(at, at[axis] // block)] + within[at])
