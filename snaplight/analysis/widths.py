"""Changes of arithmetic width: float16 up to float32, and 64-bit indices down to 32."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tvm import ir, tirx

from snaplight.analysis.accesses import buffers_of
from snaplight.analysis.expressions import (
    ARITHMETIC,
    COMPARISONS,
    Buffer,
    Expr,
    Node,
    Var,
    analyzer_for,
    cast,
    dtype_of,
    find,
    is_call,
    is_static,
    load,
    rewrite,
    shape_of,
)
from snaplight.analysis.extents import INT32_MAX
from snaplight.errors import LoweringError

FLOAT16_MAX = 65504.0


def check_indexable(func: tirx.PrimFunc) -> None:
    """Kernels number their work-items and elements in 32 bits. Other scopes shrink to a work-item's part."""
    for buffer in buffers_of(func):
        if buffer.scope().startswith("global") and is_static(buffer):
            shape = list(shape_of(buffer))
            if math.prod(shape) > INT32_MAX:
                raise LoweringError(f"{buffer.name!r} of shape {shape} is too large for 32-bit indices")


def widened(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def widen_floats(root: Node, buffers: Mapping[Buffer, Buffer] | None = None) -> Node:
    """Do all float16 arithmetic under `root` in float32, with `buffers` swapped for their values."""
    bound = [one.var for one in find(root, (tirx.Bind, tirx.Let)) if dtype_of(one.value) == "float16"]
    replaced = {var: tirx.Var(var.name, "float32") for var in bound} | dict(buffers or {})

    def widen(node: Expr) -> Expr:
        if isinstance(node, ir.Var):
            if node not in replaced and ir.is_prim_var(node) and dtype_of(node) == "float16":
                return cast(node, "float32")
            return replaced.get(node, node)
        if isinstance(node, ir.TensorLoad):
            return cast(load(node.source, node.indices), widened(dtype_of(node.source)))
        if isinstance(node, tirx.BufferStore):
            return tirx.BufferStore(node.buffer, cast(node.value, dtype_of(node.buffer)), node.indices)
        if is_call(node, "reinterpret") and dtype_of(node) in ("int16", "uint16"):
            half = cast(node.args[0], "float16") if dtype_of(node.args[0]) == "float32" else node.args[0]
            return tirx.reinterpret(dtype_of(node), half)
        if not ir.is_prim_expr(node) or dtype_of(node) != "float16":
            return node
        if isinstance(node, tirx.FloatImm):
            return tirx.FloatImm("float32", node.value)
        if isinstance(node, tirx.Cast):
            return cast(node.value, "float32")
        if isinstance(node, tirx.Let):
            return tirx.Let(node.var, node.value, node.body)
        if isinstance(node, tirx.Select):
            return tirx.Select(node.condition, node.true_value, node.false_value)
        if is_call(node, "reinterpret"):
            return cast(node, "float32")
        if isinstance(node, ir.Call):
            return ir.Call(node.op, node.args, ret_ty=ir.PrimType("float32"))
        return type(node)(node.a, node.b)

    kinds = (Var, ir.TensorLoad, tirx.BufferStore, tirx.FloatImm, tirx.Cast, tirx.Select, tirx.Let, ir.Call)
    return rewrite(root, kinds + ARITHMETIC, widen)


def narrow_indices(root: Node, narrow: Mapping[Var, Var], extents: Mapping[Var, int]) -> Node:
    """Swap variables for the int32 ones of `narrow`, and keep arithmetic in int32 wherever it fits.

    Adreno has no 64-bit integer unit. A value that fits travels up the tree as `Cast(int64, value)`.
    """
    analyzer = analyzer_for(extents)

    def as_int32(expr: Expr) -> Expr | None:
        if isinstance(expr, tirx.IntImm) and abs(expr.value) <= INT32_MAX:
            return tirx.IntImm("int32", expr.value)
        if isinstance(expr, tirx.Cast) and dtype_of(expr.value) == "int32":
            return expr.value
        return None

    def unwrap(expr: Expr) -> Expr:
        small = as_int32(expr) if dtype_of(expr) == "int64" else None
        return expr if small is None else small

    def visit(node: Expr) -> Expr:
        if isinstance(node, ir.Var):
            return cast(narrow[node], dtype_of(node)) if node in narrow else node
        if isinstance(node, ir.TensorLoad):
            return load(node.source, map(unwrap, node.indices))
        if isinstance(node, tirx.BufferStore):
            return tirx.BufferStore(node.buffer, node.value, [unwrap(value) for value in node.indices])
        if isinstance(node, tirx.Cast):
            return cast(unwrap(node.value), dtype_of(node))
        if dtype_of(node.a) != "int64":
            return node
        left, right = as_int32(node.a), as_int32(node.b)
        if left is None or right is None:
            return node
        if isinstance(node, COMPARISONS):
            return type(node)(left, right)
        bound = analyzer.const_int_bound(node)
        fits = max(-bound.min_value, bound.max_value) <= INT32_MAX
        return tirx.Cast("int64", type(node)(left, right)) if fits else node

    kinds = (Var, ir.TensorLoad, tirx.BufferStore, tirx.Cast)
    return rewrite(root, kinds + ARITHMETIC + COMPARISONS, visit)
