"""Flattens buffers to one axis, without letting TVM simplify the divisions in their indices.

Works around TVM, whose `FlattenBuffer` can lose the offset of a dividend that is itself a quotient or a
remainder: `((i + 1) % 8 + 1) % 8` becomes `(i + 1) % 8`. Every index of a fused loop is such a dividend.
The later `StmtSimplify` tidies the same indices, and is right.
"""

from __future__ import annotations

from tvm import ir, tirx

from snaplight.analysis.expressions import Expr, dtype_of, is_call, rewrite

_HIDDEN = "snaplight_hidden"


def hide_divisions(body: tirx.Stmt) -> tirx.Stmt:
    def hide(value: Expr) -> Expr:
        return tirx.call_pure_extern(dtype_of(value), _HIDDEN, value)

    return rewrite(body, (tirx.FloorDiv, tirx.FloorMod), hide)


def show_divisions(body: tirx.Stmt) -> tirx.Stmt:
    def show(call: ir.Call) -> Expr:
        is_hidden = is_call(call, "call_pure_extern") and call.args[0].value == _HIDDEN
        return call.args[1] if is_hidden else call

    return rewrite(body, ir.Call, show)
