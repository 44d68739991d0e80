"""Lays out constant weights as their kernel will read them, and folds zero-point terms into the bias."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx

from snaplight.analysis.evaluation import evaluate
from snaplight.analysis.expressions import (
    Expr,
    cast,
    dtype_of,
    index,
    load,
    loads,
    new_buffer,
    substitute,
    variables,
)
from snaplight.analysis.reductions import FusedReduction, with_totals
from snaplight.analysis.stages import Axis, Declined, Stage, vars_of
from snaplight.analysis.windows import IntegerProduct, Operand, match_integer_product, split_bias
from snaplight.graph.region import Region
from snaplight.schedule_rules.hexagon.integer_plan import layouts_of, plan_product


def product_of(reduction: Stage | None, result: Stage) -> IntegerProduct | None:
    if not reduction or not reduction.fold:
        return None
    total = tirx.Var("total", dtype_of(reduction.buffer))
    outputs = (replace(result, value=with_totals(result.value, {reduction.buffer: total})),)
    try:
        return match_integer_product(
            FusedReduction(None, reduction.axes, reduction.fold, reduction.value, total, outputs)
        )
    except Declined:
        return None


def constant_factor(product: IntegerProduct, region: Region) -> Operand | None:
    """One that is known at compile time, with a zero point of its own type."""
    for one in reversed(product.operands):
        if not one.windows and _is_constant([one.element, one.zero], region):
            zeros, limits = _values(one.zero, _axes_of(one, product), region), np.iinfo(dtype_of(one.element))
            return one if limits.min <= zeros.min() and zeros.max() <= limits.max else None
    return None


def with_packed_weights(
    reduction: Stage | None, result: Stage, is_real: Expr | None, region: Region
) -> tuple[Stage | None, Stage]:
    """Weights become zero where `is_real` fails."""
    product = product_of(reduction, result)
    if not product or not (weight := constant_factor(product, region)):
        assert is_real is None, "only constant weights can be padded"
        return reduction, result
    fused, (data,) = product.reduction, (one for one in product.operands if one is not weight)
    axes, is_in_vectors = _layout(product, weight)
    centred = cast(weight.element, "int32") - weight.zero
    if is_real is not None:
        unit_axes = {axis.var: 0 for axis in reduction.reduce_axes if axis.extent == 1} if reduction else {}
        centred = tirx.Select(substitute(is_real, unit_axes), centred, index(0))
    weights = np.broadcast_to(_values(centred, axes, region), [axis.extent for axis in axes])
    summed = tuple(n for n, axis in enumerate(axes) if axis in fused.fold.axes)
    features = [axis for axis in axes if axis in fused.axes]

    factor, (output,) = data.factor, fused.outputs
    value = output.value
    if _is_constant(data.zero, region) and variables(data.zero).isdisjoint(vars_of(fused.axes)):
        # Vectors are made unsigned as they are packed, so the zero point that costs nothing there is -128.
        free = -128 * (data.is_signed and not is_in_vectors)
        factor = cast(data.padded, "int32") - free
        value, bias = split_bias(value, fused.total)
        terms = (free - _values(data.zero, [], region)) * weights.sum(summed, "int32")
        others = vars_of(axis for axis in fused.axes if axis not in features)
        if _is_constant(bias, region) and variables(bias).isdisjoint(others):
            terms, bias = terms + _values(bias, features, region), index(0)
        value = substitute(
            value, {fused.total: fused.total + (_table(terms, features, "int32", region) + bias)}
        )

    total = new_buffer("sum", [axis.extent for axis in fused.axes], "int32")
    term = factor * _stored(weights, axes, summed, is_in_vectors, region)
    value = substitute(value, {fused.total: load(total, vars_of(fused.axes))})
    return Stage.filling(total, fused.axes, term, fused.fold), replace(output, value=value)


def _layout(product: IntegerProduct, weight: Operand) -> tuple[list[Axis], bool]:
    """The order of the weights' axes, and whether the plan reads them as vectors."""
    if not product.channels and not product.own(weight):
        return _axes_of(weight, product), False
    layouts = layouts_of(product)
    operands = layouts[plan_product(layouts, [weight.access.buffer])[0].in_vectors]
    blocks, part = product.channels[:-1], product.channels[-1:]
    steps = [*operands.taps, *blocks]
    if operands.vector is weight:
        return [*product.shared, *steps, *operands.lanes, *part], True
    rows = [axis for axis in operands.rows if axis is not operands.quad]
    return [*product.shared, *rows, *steps, *filter(None, [operands.quad]), *part], False


def _stored(
    weights: np.ndarray, axes: Sequence[Axis], summed: tuple[int, ...], is_unsigned: bool, region: Region
) -> Expr:
    """Centred weights as bytes: with no zero point if they fit, else with one, else with one a feature."""
    if not is_unsigned and weights.min() >= -128 and weights.max() <= 127:
        return _table(weights, axes, "int8", region)
    zeros = -np.minimum(weights.min(summed, keepdims=True), 0)
    if weights.max() + zeros.max() <= 255:
        return _table(weights + zeros.max(), axes, "uint8", region) - int(zeros.max())
    features = [axis for n, axis in enumerate(axes) if n not in summed]
    return _table(weights + zeros, axes, "uint8", region) - _table(
        zeros.squeeze(summed), features, "int32", region
    )


def _table(array: np.ndarray, axes: Sequence[Axis], dtype: str, region: Region) -> Expr:
    """A new constant, as int32."""
    if not axes:
        return index(int(array))
    buffer = region.add_constant(np.ascontiguousarray(array, dtype), new_buffer("constant", [1], dtype))
    return cast(load(buffer, vars_of(axes)), "int32")


def _values(value: Expr, axes: Sequence[Axis], region: Region) -> np.ndarray:
    """With one element along the axes that it does not use."""
    used = variables(value)
    axes = [axis if axis.var in used else Axis(axis.var, 1) for axis in axes]
    return evaluate(Stage.filling(new_buffer("values", [1], "int32"), axes, value), region.constants)


def _axes_of(operand: Operand, product: IntegerProduct) -> list[Axis]:
    axes = product.reduction.axes + product.reduction.fold.axes
    return [axis for axis in axes if operand.access.stride(axis)]


def _is_constant(value: Expr | list[Expr], region: Region) -> bool:
    return all(at.source in region.constants for at in loads(value))
