"""Computes a stage with numpy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tvm import ir, tirx

from snaplight.analysis.expressions import Buffer, Expr, Var, dimension_of, dtype_of, shape_of
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.stages import Declined, Stage, extents_of

BINARY: dict[object, Callable[..., Any]] = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Mod: np.fmod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "if_then_else": np.where,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "pow": np.power,
    **{
        name: getattr(np, name)
        for name in ("sqrt", "exp", "log", "tanh", "sin", "cos", "floor", "ceil", "fabs")
    },
}


def evaluate(stage: Stage, arrays: Mapping[Buffer, np.ndarray]) -> np.ndarray:
    """Raises `Declined` for an operation that has no counterpart here."""
    if is_symbolic(*(axis.extent for axis in stage.reduce_axes)):
        raise Declined("how many terms it has is not known until it runs")
    if not stage.fold and isinstance(at := stage.value, ir.TensorLoad) and _is_transpose(at, stage):
        order = [dimension_of(at, axis.var) for axis in stage.axes]
        return np.asarray(arrays[at.source].transpose(order), dtype_of(stage.buffer))
    axes = stage.axes + stage.reduce_axes
    grids = np.indices([axis.extent for axis in axes], np.int32, sparse=True)
    with np.errstate(all="ignore"):
        points = _evaluate(
            stage.value, {axis.var: grid for axis, grid in zip(axes, grids, strict=True)}, arrays
        )
        points = np.broadcast_to(points, [axis.extent for axis in axes])
        if stage.fold:
            fold: Any = BINARY[stage.fold.combine]
            summed = tuple(range(len(stage.axes), len(axes)))
            points = fold.reduce(points, summed, initial=_evaluate(stage.fold.identity, {}, {}))
        return np.asarray(points, dtype_of(stage.buffer))


def _is_transpose(at: ir.TensorLoad, stage: Stage) -> bool:
    extents = extents_of(stage.axes)
    is_permutation = len(at.indices) == len(extents) and set(at.indices) == extents.keys()
    return is_permutation and shape_of(at.source) == tuple(extents[position] for position in at.indices)


def _evaluate(expr: Expr, grids: Mapping[Var, np.ndarray], arrays: Mapping[Buffer, np.ndarray]) -> Any:
    def of(child: Expr) -> Any:
        return _evaluate(child, grids, arrays)

    if isinstance(expr, ir.Var) and expr in grids:
        return grids[expr]
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return np.array(expr.value, dtype_of(expr))
    if isinstance(expr, ir.TensorLoad):
        array = arrays[expr.source]
        # Both sides of a guard are computed, so the side that is thrown away may be out of range.
        indices = tuple(np.clip(of(at), 0, n - 1) for at, n in zip(expr.indices, array.shape, strict=True))
        return np.asarray(array[indices], dtype_of(expr))
    if isinstance(expr, tirx.Cast):
        return np.asarray(of(expr.value)).astype(dtype_of(expr))
    if isinstance(expr, tirx.Div):
        left, right = of(expr.a), of(expr.b)
        return left / right if dtype_of(expr).startswith("float") else (left - np.fmod(left, right)) // right
    if type(expr) in BINARY:
        return BINARY[type(expr)](of(expr.a), of(expr.b))
    if isinstance(expr, tirx.Not):
        return np.logical_not(of(expr.a))
    if isinstance(expr, tirx.Select):
        return np.where(of(expr.condition), of(expr.true_value), of(expr.false_value))
    if isinstance(expr, ir.Call) and (function := FUNCTIONS.get(expr.op.name.partition(".")[2])):
        return function(*map(of, expr.args))
    raise Declined(f"{type(expr).__name__} is not evaluated at compile time")
