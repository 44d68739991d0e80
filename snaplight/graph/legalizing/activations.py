"""Activations whose stock form needs fixed shapes."""

from __future__ import annotations

from tvm import ir, relax, te, tirx

from snaplight.analysis.expressions import is_constant


def legalize_prelu(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    def compute(x: te.Tensor, slopes: te.Tensor) -> te.Tensor:
        def element(*at: ir.Expr) -> ir.Expr:
            slope = slopes[0 if is_constant(slopes.shape[0], 1) else at[int(call.attrs.axis)]]
            return tirx.Select(x[at] > 0, x[at], x[at] * slope)

        return te.compute(x.shape, lambda *at: element(*at))

    return builder.call_te(compute, *call.args, primfunc_name_hint="prelu")
