"""Converters for reductions and running totals."""

import functools
import math
from collections.abc import Callable
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op

from snaplight.graph.onnx_import.folding import tensor_of
from snaplight.graph.onnx_import.movements import cut, filled
from snaplight.graph.onnx_import.node import Converter, Node, checked_axis, dtype_of, shape_of
from snaplight.graph.onnx_import.sizes import always, is_fixed, require_positive

PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))

# ONNX leaves the mean undefined, and this is onnxruntime's.
OF_NOTHING = {"ReduceMax": -math.inf, "ReduceMean": 0, "ReduceMin": math.inf}

Reduce = Callable[[Callable[..., relax.Expr], relax.Expr], relax.Expr]


def _extreme(choose: Callable[..., relax.Expr], reduce: Reduce, x: relax.Expr) -> relax.Expr:
    return (
        op.astype(reduce(choose, op.astype(x, "int32")), "bool")
        if dtype_of(x) == "bool"
        else reduce(choose, x)
    )


def _log_sum_exp(reduce: Reduce, x: relax.Expr) -> relax.Expr:
    """An infinite largest value is not subtracted, since that would give NaN."""
    largest, zero = reduce(functools.partial(_keeping, op.max), x), relax.const(0, dtype_of(x))
    shift = op.where(op.less(op.abs(largest), relax.const(math.inf, dtype_of(x))), largest, zero)
    return op.add(op.log(reduce(op.sum, op.exp(op.subtract(x, shift)))), reduce(op.max, shift))


def _keeping(function: Callable[..., relax.Expr], x: relax.Expr, axes: list[int], _: bool) -> relax.Expr:
    return function(x, axes, True)


FORMULAS: dict[str, Callable[[Reduce, relax.Expr], relax.Expr]] = {
    "ReduceL1": lambda reduce, x: reduce(op.sum, op.abs(x)),
    "ReduceL2": lambda reduce, x: op.sqrt(reduce(op.sum, op.multiply(x, x))),
    "ReduceLogSum": lambda reduce, x: op.log(reduce(op.sum, x)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": functools.partial(_extreme, op.max),
    "ReduceMean": lambda reduce, x: reduce(op.mean, x),
    "ReduceMin": functools.partial(_extreme, op.min),
    "ReduceProd": lambda reduce, x: reduce(op.prod, x),
    "ReduceSum": lambda reduce, x: reduce(op.sum, x),
    "ReduceSumSquare": lambda reduce, x: reduce(op.sum, op.multiply(x, x)),
}


def _reduction(node: Node) -> relax.Expr:
    """With `noop_with_empty_axes`, TVM also leaves out the steps before and after the reduction."""
    x = node.input(0)
    shape, keepdims = shape_of(x), bool(node.attrs.get("keepdims", 1))
    axes = [checked_axis(axis, len(shape)) for axis in node.axes()]
    axes = axes or ([] if node.attrs.get("noop_with_empty_axes") else list(range(len(shape))))
    count = math.prod(shape[axis] for axis in axes)

    def reduce(function: Callable[..., relax.Expr], terms: relax.Expr) -> relax.Expr:
        return node.emit(function(terms, axes, keepdims) if axes else terms)

    if "int" in dtype_of(x) and node.op in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        return op.astype(FORMULAS[node.op](reduce, node.emit(op.astype(x, "float32"))), dtype_of(x))
    result = node.emit(FORMULAS[node.op](reduce, x))
    if count == 0 and node.op in OF_NOTHING and (node.op == "ReduceMean" or "float" in dtype_of(x)):
        return filled(node, OF_NOTHING[node.op], shape_of(result), dtype_of(x))
    if node.op == "ReduceMean" and not all(always(1, shape[axis]) for axis in axes):
        has_terms = op.greater(tensor_of(node, count), relax.const(0, "int64"))
        return op.where(has_terms, result, relax.const(OF_NOTHING[node.op], dtype_of(x)))
    return result


def _running_sum(node: Node) -> relax.Expr:
    x, [axis] = node.input(0), node.values(1)
    axis = checked_axis(axis, len(shape_of(x)))

    def ordered(y: relax.Expr) -> relax.Expr:
        return cut(node, y, axis, shape_of(x)[axis] - 1, -1, -1) if node.attrs.get("reverse") else y

    return ordered(op.cumsum(ordered(x), axis, exclusive=bool(node.attrs.get("exclusive"))))


def _running_product(node: Node) -> relax.Expr:
    x, [axis] = node.input(0), node.values(1)
    axis = checked_axis(axis, len(shape_of(x)))

    def element(at: tuple[Any, ...], x: Any) -> Any:
        other = te.reduce_axis((0, x.shape[axis]))
        distance = other.var - at[axis] if node.attrs.get("reverse") else at[axis] - other.var
        counts = distance >= int(bool(node.attrs.get("exclusive")))
        term = tirx.if_then_else(counts, x(*at[:axis], other, *at[axis + 1 :]), tirx.const(1, x.dtype))
        return PRODUCT(term, other)

    return node.compute("running_product", shape_of(x), element, x)


def _place_of_extreme(node: Node) -> relax.Expr:
    """For the last of equals, TVM reads the size from a shape tensor."""
    x, axis, keepdims = node.input(0), node.axis(0), bool(node.attrs.get("keepdims", 1))
    require_positive(shape_of(x)[axis])
    find, last = op.argmax if node.op == "ArgMax" else op.argmin, shape_of(x)[axis] - 1
    if not node.attrs.get("select_last_index"):
        return first_place(find, x, axis, keepdims)
    backwards = cut(node, x, axis, last, -1, -1)
    return op.subtract(tensor_of(node, last), first_place(find, backwards, axis, keepdims))


def first_place(find: Callable[..., relax.Expr], x: relax.Expr, axis: int, keepdims: bool) -> relax.Expr:
    """TVM gives -1 if no element beats the end of the type's range, as in a row of unsigned zeros."""
    return op.maximum(find(x, axis, keepdims), relax.const(0, "int64"))


def _top_k(node: Node) -> relax.Expr:
    """TVM takes a count of 0 to mean all, and refuses to leave the order open."""
    shape, axis, [count] = list(shape_of(node.input(0))), node.axis(-1), node.values(1) or [node.attrs["k"]]
    if is_fixed([count, shape[axis]]) and not 0 <= count <= shape[axis]:
        raise ValueError(f"an axis of extent {shape[axis]} has no {count} elements")
    if count != 0:
        require_positive(shape[axis] - count + 1)
        return node.with_attrs(sorted=1).convert_with_tvm()
    shape[axis] = 0
    return relax.Tuple([filled(node, 0, shape, dtype) for dtype in (dtype_of(node.input(0)), "int64")])


REDUCTIONS: dict[str, Converter] = {
    **dict.fromkeys(FORMULAS, _reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), _place_of_extreme),
    "CumProd": _running_product,
    "CumSum": _running_sum,
    "TopK": _top_k,
}
