"""Converters for the operators that take indices from the data.

An index that is out of range wraps around, so no kernel reads or writes outside a tensor.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from snaplight.analysis.expressions import flatten, unflatten
from snaplight.graph.onnx_import.movements import cut, reshape
from snaplight.graph.onnx_import.node import (
    Converter,
    Node,
    constant,
    dtype_of,
    is_constant,
    shape_expr,
    shape_of,
)
from snaplight.graph.onnx_import.reductions import PRODUCT
from snaplight.graph.onnx_import.sizes import always, is_fixed, require_positive

MOST_SEARCHED = 256  # updates that each element of a scatter looks through
COMBINATIONS = {
    "add": (te.sum, op.add),
    "mul": (PRODUCT, op.multiply),
    "max": (te.max, op.maximum),
    "min": (te.min, op.minimum),
}


def _wrapped(index: Any, extent: Any) -> Any:
    return index.astype("int64") % extent


def _require_elements(indices: relax.Expr, *extents: Any) -> None:
    """An index into an empty axis has nowhere to wrap to, so runs with such sizes are refused."""
    if always(1, math.prod(shape_of(indices))):
        for extent in extents:
            require_positive(extent)


def gather(node: Node) -> relax.Expr:
    """TVM wraps even constant indices at run time, and its unchecked `take` prints a warning."""
    (data, indices), axis, array = node.inputs, node.axis(0), node.array(1)
    _require_elements(indices, extent := shape_of(data)[axis])
    if array is None or not (array.ndim == 0 or (is_constant(indices) and is_fixed([extent]))):
        return op.take(data, indices, axis, mode="wrap")
    low, high = (array.item(),) * 2 if array.ndim == 0 else (array.min(initial=0), array.max(initial=0))
    if not (always(-extent, low) and always(high, extent - 1)):
        raise ValueError(f"an index is outside an axis of extent {extent}")
    if array.ndim == 0:
        index = low + extent if low < 0 else low
        return op.squeeze(cut(node, data, axis, index, index + 1), [axis])
    return op.take(data, constant((array % extent).astype(np.int32)), axis, mode="clip")


def _check_elements(data: relax.Expr, indices: relax.Expr, axis: int) -> None:
    pairs = zip(shape_of(indices), shape_of(data), strict=True)
    if not all(own == axis or always(*pair) for own, pair in enumerate(pairs)):
        raise ValueError(f"indices of shape {list(shape_of(indices))} do not fit {list(shape_of(data))}")


def _gather_elements(node: Node) -> relax.Expr:
    axis = node.axis(0)
    _check_elements(node.input(0), node.input(1), axis)
    _require_elements(node.input(1), shape_of(node.input(0))[axis])

    def element(at: tuple[Any, ...], data: Any, indices: Any) -> Any:
        return data(*at[:axis], _wrapped(indices(*at), data.shape[axis]), *at[axis + 1 :])

    return node.compute("gather", shape_of(node.input(1)), element, *node.inputs)


def _gather_nd(node: Node) -> relax.Expr:
    shape, (*rows, depth) = map(shape_of, node.inputs)
    batch = node.attrs.get("batch_dims", 0)
    if list(shape[:batch]) != rows[:batch] or batch + depth > len(shape):
        raise ValueError(f"indices of shape {[*rows, depth]} do not fit {list(shape)}")
    _require_elements(node.input(1), *shape[batch : batch + depth])

    def element(at: tuple[Any, ...], data: Any, indices: Any) -> Any:
        chosen = [_wrapped(indices(*at[: len(rows)], n), data.shape[batch + n]) for n in range(depth)]
        return data(*at[:batch], *chosen, *at[len(rows) :])

    return node.compute("gather", [*rows, *shape[batch + depth :]], element, *node.inputs)


def _scatter(
    node: Node, indices: relax.Expr, updates: relax.Expr, axis: int, spot: Callable[..., Any]
) -> Any:
    """Each element of the result looks for its updates along `axis`, so no two threads write one place.

    `spot(at, n, indices)` says whether update `n` is for the element `at`, and where that update is.
    """
    data, reduction = node.input(0), _reduction(node)
    shape, count = shape_of(data), shape_of(indices)[axis]

    def combined(at: tuple[Any, ...], indices: Any, updates: Any, count: Any) -> Any:
        n = te.reduce_axis((0, count))
        hits, place = spot(at, n.var, indices)
        reduce = COMBINATIONS[reduction][0]
        neutral = {"add": 0, "mul": 1}.get(reduction)
        ends = {"max": tirx.min_value, "min": tirx.max_value}
        other = ends[reduction](updates.dtype) if neutral is None else tirx.const(neutral, updates.dtype)
        return reduce(tirx.if_then_else(hits, updates(*place), other), n)

    def last(at: tuple[Any, ...], indices: Any, count: Any) -> Any:
        n = te.reduce_axis((0, count))
        return te.max(tirx.if_then_else(spot(at, n.var, indices)[0], n.var.astype("int32"), -1), n)

    def chosen(at: tuple[Any, ...], data: Any, indices: Any, updates: Any, writers: Any) -> Any:
        n = writers(*at[: writers.ndim])
        return tirx.if_then_else(n >= 0, updates(*spot(at, tirx.max(n, 0), indices)[1]), data(*at))

    if count == 0:
        return data
    if reduction != "update":
        return COMBINATIONS[reduction][1](
            data, node.compute("scatter", shape, combined, indices, updates, count)
        )
    indexed = shape[: len(shape) - len(shape_of(updates)) + len(shape_of(indices))]
    writers = node.compute("last_writer", indexed, last, indices, count)
    return node.compute("scatter", shape, chosen, data, indices, updates, writers)


def _is_long(places: Any, updates: Any) -> bool:
    """Then Relax's scatter, which writes one update after another, does less work than `_scatter`."""
    return is_fixed([places, updates]) and min(places, updates) > MOST_SEARCHED


def _reduction(node: Node) -> str:
    """By its name in Relax."""
    if (name := node.text("reduction", "none")) not in ("none", *COMBINATIONS):
        raise ValueError(f"the reduction {name!r} is not supported")
    return name.replace("none", "update")


def _scatter_elements(node: Node) -> relax.Expr:
    (data, indices, updates), axis = node.inputs, node.axis(0)
    _check_elements(data, indices, axis)
    _check_updates(updates, shape_of(indices))
    short = [n for n, (a, b) in enumerate(zip(shape_of(indices), shape_of(data), strict=True)) if a != b]
    indices = node.compute(
        "wrap", shape_of(indices), lambda at, x, n: _wrapped(x(*at), n), indices, shape_of(data)[axis]
    )
    if _is_long(shape_of(data)[axis], shape_of(indices)[axis]):
        return op.scatter_elements(data, indices, updates, axis, _reduction(node))

    def spot(at: tuple[Any, ...], n: Any, indices: Any) -> tuple[Any, list[Any]]:
        place = [tirx.min(i, indices.shape[own] - 1) if own in short else i for own, i in enumerate(at)]
        place[axis] = n
        inside = [at[own] < indices.shape[own] for own in short if own != axis]
        return tirx.all(indices(*place) == at[axis], *inside), place

    return _scatter(node, indices, updates, axis, spot)


def _scatter_nd(node: Node) -> relax.Expr:
    """As a scatter of the rows of a matrix."""
    data, indices, updates = node.inputs
    shape, (*rows, depth) = shape_of(data), shape_of(indices)
    _check_updates(updates, (*rows, *shape[depth:]))
    count, places, width = math.prod(rows), math.prod(shape[:depth]), math.prod(shape[depth:])
    updates, matrix = reshape(node, updates, [count, width]), reshape(node, data, [places, width])
    if is_constant(indices) and is_fixed([places]) and _reduction(node) == "update":
        sources = np.arange(places, dtype=np.int32)
        targets = np.ravel_multi_index(
            tuple(np.reshape(node.values(1), (-1, depth)).T), shape[:depth], "wrap"
        )
        sources[targets] = places + np.arange(count)
        return reshape(node, op.take(op.concat([matrix, updates]), constant(sources), 0, mode="clip"), shape)

    def row(at: tuple[Any, ...], indices: Any, extents: list[Any]) -> Any:
        place = unflatten(at[0], list(indices.shape)[:-1])
        return flatten([_wrapped(indices(*place, n), extent) for n, extent in enumerate(extents)], extents)

    def spot(at: tuple[Any, ...], n: Any, targets: Any) -> tuple[Any, list[Any]]:
        return targets(n) == at[0], [n, *at[1:]]

    targets = node.compute("rows", [count], row, indices, shape[:depth])
    if _is_long(places, count):
        return reshape(
            node, op.scatter_nd(matrix, op.expand_dims(targets, 1), updates, _reduction(node)), shape
        )
    return reshape(node, _scatter(node.with_inputs(matrix), targets, updates, 0, spot), shape)


def _check_updates(updates: relax.Expr, shape: tuple[Any, ...]) -> None:
    if shape_of(updates) != shape:
        raise ValueError(f"the updates have the shape {list(shape_of(updates))}, not {list(shape)}")


def _one_hot(node: Node) -> relax.Expr:
    """TVM's output has 64 bits, whatever the type of the values."""
    shape, [depth] = list(shape_of(node.input(0))), node.values(1)
    axis = node.axis(-1, len(shape) + 1)
    shape.insert(axis, int(depth) if isinstance(depth, float) else depth)

    def element(at: tuple[Any, ...], indices: Any, values: Any, depth: Any) -> Any:
        index = indices(*at[:axis], *at[axis + 1 :]).astype("int64")
        return tirx.if_then_else(tirx.any(index == at[axis], index + depth == at[axis]), values(1), values(0))

    return node.compute("one_hot", shape, element, node.input(0), node.input(2), shape[axis])


def _max_unpool(node: Node) -> relax.Expr:
    x, kernel = node.input(0), node.attrs["kernel_shape"]
    strides, pads = node.attrs.get("strides", [1] * len(kernel)), node.attrs.get("pads", [0, 0] * len(kernel))
    shape = list(shape_of(x))
    for n, size in enumerate(kernel):
        shape[n + 2] = (shape[n + 2] - 1) * strides[n] + size - pads[n] - pads[n + len(kernel)]
    if node.input(2) is not None and node.values(2) != shape:
        raise ValueError("an output shape other than the one that the pool implies is not supported")
    flat = [reshape(node, one, [-1]) for one in (op.zeros(shape_expr(shape), dtype_of(x)), node.input(1), x)]
    return reshape(node, _scatter_elements(replace(node, inputs=flat, attrs={})), shape)


def _tensor_scatter(node: Node) -> relax.Expr:
    (cache, new, starts), axis = map(node.input, range(3)), node.axis(-2)
    _check_updates(new, (*shape_of(cache)[:axis], shape_of(new)[axis], *shape_of(cache)[axis + 1 :]))
    _check_batch(starts, shape_of(cache)[0])

    def element(at: tuple[Any, ...], cache: Any, new: Any, starts: Any) -> Any:
        own = at[axis] if starts is None else at[axis] - starts(at[0])
        own = own % cache.shape[axis] if node.text("mode", "linear") == "circular" else own
        is_new = tirx.all(own >= 0, own < new.shape[axis])
        return tirx.if_then_else(is_new, new(*at[:axis], own, *at[axis + 1 :]), cache(*at))

    return node.compute("scatter", shape_of(cache), element, cache, new, starts)


def _reverse_sequence(node: Node) -> relax.Expr:
    batch, time = node.attrs.get("batch_axis", 1), node.attrs.get("time_axis", 0)
    _check_batch(node.input(1), shape_of(node.input(0))[batch])

    def element(at: tuple[Any, ...], x: Any, lengths: Any) -> Any:
        length = tirx.min(lengths(at[batch]), x.shape[time])
        return x(*at[:time], tirx.Select(at[time] < length, length - 1 - at[time], at[time]), *at[time + 1 :])

    return node.compute("reverse", shape_of(node.input(0)), element, *node.inputs)


def _check_batch(numbers: relax.Expr | None, batch: Any) -> None:
    if numbers is not None and shape_of(numbers) != (batch,):
        raise ValueError(f"numbers of shape {list(shape_of(numbers))} do not fit a batch of {batch}")


INDEXING: dict[str, Converter] = {
    "Gather": gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "MaxUnpool": _max_unpool,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
}
