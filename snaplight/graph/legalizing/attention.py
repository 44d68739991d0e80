"""Relax's attention operator, in the form that the graph passes fuse."""

from __future__ import annotations

import math

from tvm import ir, relax, te, tirx
from tvm.relax import op
from tvm.sym import Analyzer

from snaplight.errors import ModelError
from snaplight.graph.tensors import tensor_dtype


def legalize_attention(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """As plain operators. The stock form has no grouped heads or window, and a softmax of its own."""
    attrs, dtype = call.attrs, tensor_dtype(call.ty)
    query, key, value = (builder.emit(op.permute_dims(one, [0, 2, 1, 3])) for one in call.args[:3])
    (_, heads, _, depth), shared = query.ty.shape.values, key.ty.shape.values[1]
    if (repeats := int(Analyzer().simplify(heads // shared))) > 1:
        key, value = (op.repeat(one, repeats, 1) for one in (key, value))
    scores = op.matmul(query, op.permute_dims(key, [0, 1, 3, 2]))
    scores = scores * relax.const(int(depth) ** -0.5 if attrs.scale is None else attrs.scale.value, dtype)
    scores = builder.emit(scores + call.args[3] if len(call.args) > 3 else scores)

    def masked(given: te.Tensor) -> te.Tensor:
        def element(batch: ir.Expr, head: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
            own = row + (given.shape[3] - given.shape[2] if attrs.causal_mask == "BottomRight" else 0)
            tests = [column <= own] + ([column > own - attrs.window_size] if attrs.window_size else [])
            return tirx.if_then_else(
                tirx.all(*tests), given[batch, head, row, column], tirx.const(-math.inf, dtype)
            )

        return te.compute(given.shape, element)

    if attrs.causal_mask:
        scores = builder.emit_te(masked, scores, primfunc_name_hint="causal_mask")
    elif attrs.window_size:
        raise ModelError("attention with a window needs a causal mask")
    return op.permute_dims(builder.emit(op.matmul(op.nn.softmax(scores), value)), [0, 2, 1, 3])
