"""Flattens buffers to one axis, without letting TVM simplify the divisions in their indices.

Works around TVM, whose `FlattenBuffer` can lose the offset of a dividend that is itself a quotient or a
remainder: `((i + 1) % 8 + 1) % 8` becomes `(i + 1) % 8`. Every index of a fused loop is such a dividend.
The later `StmtSimplify` tidies the same indices, and is right.
"""

from __future__ import annotations

from tvm import ir, tirx
from tvm_ffi import StructuralKey

from snaplight.analysis.expressions import Expr, dtype_of, find, is_call, rewrite

_HIDDEN = "snaplight_hidden"


def hide_divisions(body: tirx.Stmt) -> tirx.Stmt:
    return rewrite(body, (tirx.FloorDiv, tirx.FloorMod), _hidden)


def hide_extents(body: tirx.Stmt) -> tirx.Stmt:
    """`fuse` uses the same simplifier, and fails on extents such as `2 * n + 1`."""
    lengths = (loop.extent for loop in find(body, tirx.For))
    extents = {StructuralKey(one) for one in lengths if not isinstance(one, tirx.IntImm | ir.Var)}

    def hide(node: tirx.For | tirx.IterVar) -> tirx.For | tirx.IterVar:
        if isinstance(node, tirx.IterVar):
            if node.dom is None or StructuralKey(node.dom.extent) not in extents:
                return node
            return tirx.IterVar(
                ir.Range.from_min_extent(node.dom.min, _hidden(node.dom.extent)), node.var, node.iter_type
            )
        if StructuralKey(node.extent) not in extents or node.kind != tirx.ForKind.SERIAL:
            return node
        return tirx.For(node.loop_var, node.min, _hidden(node.extent), node.kind, node.body)

    return rewrite(body, (tirx.For, tirx.IterVar), hide) if extents else body


def _hidden(value: Expr) -> Expr:
    return tirx.call_pure_extern(dtype_of(value), _HIDDEN, value)


def show_divisions(body: tirx.Stmt) -> tirx.Stmt:
    """Undoes both."""

    def show(call: ir.Call) -> Expr:
        is_hidden = is_call(call, "call_pure_extern") and call.args[0].value == _HIDDEN
        return call.args[1] if is_hidden else call

    return rewrite(body, ir.Call, show)
