"""Small questions about TIR expressions, and small rewrites of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tvm import ir, tirx
from tvm.sym import Analyzer
from tvm_ffi import structural_map, structural_walk

from snaplight.analysis.extents import SymbolicExtent, extent_of, size_range, unbounded_sizes_in

Node = TypeVar("Node")
Expr: TypeAlias = ir.Expr
Var: TypeAlias = ir.Var
Buffer: TypeAlias = ir.Var  # TVM's buffers are variables of a buffer type

ARITHMETIC = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod),
    *(tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max),
)
COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_INDEX_TYPE = ir.PrimType("int32")


def dtype_of(expr: Expr) -> str:
    """The type of an expression, or of a buffer's elements."""
    if (ty := expr.ty).same_as(_INDEX_TYPE):  # most are, and spelling out a type is slow
        return "int32"
    dtype = ty.dtype
    return str(dtype.dtype if isinstance(dtype, ir.PrimType) else dtype)


def shape_of(buffer: Buffer) -> tuple[int, ...]:
    """A symbolic dimension is a `SymbolicExtent`."""
    return tuple(map(extent_of, buffer.shape))


def is_static(buffer: Buffer) -> bool:
    return all(isinstance(extent, tirx.IntImm) for extent in buffer.shape)


def bytes_of(buffer: Buffer) -> int:
    return math.prod(map(int, shape_of(buffer))) * buffer.dtype.itemsize


def new_buffer(name: str, shape: Sequence[int | Expr], dtype: str, scope: str = "global") -> Buffer:
    return tirx.decl_buffer(list(shape), dtype, name, scope=scope, layout=None)


def index(value: int | Expr) -> Expr:
    if isinstance(value, SymbolicExtent):
        return value.length
    return tirx.IntImm("int32", value) if isinstance(value, int) else value


def cast(expr: Expr, dtype: str) -> Expr:
    return expr if dtype_of(expr) == dtype else expr.astype(dtype)


def load(buffer: Buffer, indices: Iterable[int | Expr]) -> Expr:
    return tirx.BufferLoad(buffer, [index(value) for value in indices])


def dimension_of(at: ir.TensorLoad, var: Var) -> int:
    """Which of the load's indices is `var` itself. `list.index` would build TIR comparisons instead."""
    return next(n for n, position in enumerate(at.indices) if position.same_as(var))


def is_constant(expr: Expr, value: float) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm) and expr.value == value


def is_call(expr: Expr, name: str) -> bool:
    return isinstance(expr, ir.Call) and getattr(expr.op, "name", "").endswith(f".{name}")


def find(root: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Every node of this kind under `root`, innermost first."""
    found: list[Any] = []
    structural_walk(root, (kind, found.append))
    return found


def loads(root: Any) -> list[ir.TensorLoad]:
    return find(root, ir.TensorLoad)


def variables(root: Any) -> set[Var]:
    return set(find(root, Var))


def used_only_through(root: Any, var: Var, kind: type) -> set[int] | None:
    """The positive constants `n`, if each use of `var` is `kind(var, n)`, as in `var // n`."""
    uses = [node for node in find(root, kind) if node.a.same_as(var) and isinstance(node.b, tirx.IntImm)]
    constants = [node.b.value for node in uses if node.b.value > 0]
    return set(constants) if len(constants) == sum(map(var.same_as, find(root, Var))) else None


def rewrite(root: Node, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Node:
    """Replace each node of this kind, innermost first."""
    return structural_map(root, (kind, change))


def substitute(root: Node, values: Mapping[Var, int | Expr]) -> Node:
    def replace(var: Var) -> Expr:
        value = values.get(var)
        if value is None:
            return var
        return value if tirx.is_buffer_var(var) else cast(index(value), dtype_of(var))

    return rewrite(root, Var, replace)


def analyzer_for(extents: Mapping[Var, int]) -> Analyzer:
    analyzer = Analyzer()
    if lengths := [extent.length for extent in extents.values() if isinstance(extent, SymbolicExtent)]:
        # A bounded size would lose its `max` with 0, which tells later passes its sign.
        for size in unbounded_sizes_in(lengths):
            analyzer.bind(size, size_range(size))
    for var, extent in extents.items():
        end = extent.length if isinstance(extent, SymbolicExtent) else tirx.const(extent, var.ty)
        analyzer.bind(var, ir.Range(tirx.const(0, var.ty), cast(end, dtype_of(var))))
    return analyzer


def simplify_indices(root: Node, analyzer: Analyzer) -> Node:
    """Simplify indices only: TVM's simplifier would also reorder floating-point sums."""
    return rewrite(root, ir.TensorLoad, lambda at: load(at.source, map(analyzer.simplify, at.indices)))


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [condition]


def all_of(conditions: Iterable[Expr | None]) -> Expr | None:
    """None stands for a condition that always holds."""
    present = [condition for condition in conditions if condition is not None]
    return functools.reduce(tirx.And, present) if present else None


def flatten(indices: Sequence[Any], extents: Sequence[int | Expr]) -> Any:
    """The row-major position of `indices`, which are TIR expressions, or else numbers and arrays."""
    position = index(0) if not indices or any(isinstance(one, ir.Expr) for one in indices) else 0
    for value, extent in zip(indices, extents, strict=True):
        position = position * extent + value
    return position


def unflatten(position: Expr, extents: Sequence[int | Expr]) -> list[Expr]:
    """The indices of a row-major `position` that lies within `extents`."""
    indices = [index(0)] * len(extents)
    axes = [axis for axis, extent in enumerate(extents) if not is_constant(index(extent), 1)]
    for axis in reversed(axes):
        indices[axis] = position if axis == axes[0] else position % extents[axis]
        position = position // extents[axis]
    return indices
