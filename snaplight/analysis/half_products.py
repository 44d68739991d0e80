"""Matches a sum of float16 products as a matrix product: a dense conv in any layout, or a matmul."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import ir, tirx

from snaplight.analysis.expressions import Buffer, Expr, dtype_of, is_call, loads, substitute, variables
from snaplight.analysis.parsing import stages_of
from snaplight.analysis.reductions import FusedReduction, match_reduction
from snaplight.analysis.stages import Axis, Declined, Stage, vars_of


@dataclass(frozen=True, eq=False)
class HalfProduct:
    """The sum of `data * weight`, with the role of each axis. A missing role has a single point."""

    reduction: FusedReduction
    producers: tuple[Stage, ...]  # of the factors, such as padding: computed once, ahead of the sum
    data: Expr
    weight: Expr
    groups: tuple[Axis, ...]  # both factors vary along these
    pixels: tuple[Axis, ...]  # only the data does; the one to tile is last
    features: tuple[Axis, ...]  # only the weights do
    taps: tuple[Axis, ...]  # summed over
    channel: Axis  # summed over, innermost


def match_half_product(func: tirx.PrimFunc) -> HalfProduct:
    reduction = match_reduction(func)
    producers, stage = _up_to_the_sum(func, reduction)
    term = _uncast(stage.value)
    if reduction.fold.combine is not tirx.Add or not isinstance(term, tirx.Mul):
        raise Declined("its reduction is not a sum of products")
    single = {axis.var: 0 for axis in stage.axes + stage.reduce_axes if axis.extent == 1}
    factors = [substitute(_uncast(side), single) for side in (term.a, term.b)]
    if any(dtype_of(factor) != "float16" for factor in factors):
        raise Declined("its factors are not both float16")

    spatial = [axis for axis in stage.axes if axis.extent > 1]
    summed = [axis for axis in stage.reduce_axes if axis.extent > 1] or [Axis.new("channel", 1)]
    groups = [axis for axis in spatial if all(axis.var in variables(factor) for factor in factors)]
    own = [[a for a in spatial if a.var in variables(one) and a not in groups] for one in factors]
    choices = [n for n in (0, 1) if own[n] and not _slides(factors[n], own[n], summed)]
    if not choices:
        raise Declined("no factor is a matrix of weights, as in a grouped or depthwise conv")
    # Weights have fewer axes than activations. In a matmul, they run along the output's rows.
    chosen = min(choices, key=lambda n: (len(own[n]), -spatial.index(own[n][-1])))
    data, features = factors[1 - chosen], own[chosen]
    pixels = [axis for axis in spatial if axis not in groups + features] or [Axis.new("pixel", 1)]
    channel = max(summed, key=lambda axis: (not _slides(data, pixels, [axis]), axis.extent))
    taps = tuple(axis for axis in summed if axis is not channel)
    roles = tuple(groups), tuple(pixels), tuple(features), taps
    return HalfProduct(reduction, producers, data, factors[chosen], *roles, channel)


def _up_to_the_sum(func: tirx.PrimFunc, reduction: FusedReduction) -> tuple[tuple[Stage, ...], Stage]:
    """The stages that the sum needs, and the sum. Those that only move or widen values are inlined."""
    views: dict[Buffer, Stage] = {}
    earlier: list[Stage] = []
    for stage in stages_of(func):
        stage = stage.inlining(views)
        if stage.fold is reduction.fold:
            break
        if stage.fold:
            raise Declined("it has several reductions")
        if _is_view(stage):
            views[stage.buffer] = stage
        else:
            earlier.append(stage)
    needed = [stage]
    for producer in reversed(earlier):
        if any(producer.buffer in set(consumer.sources) for consumer in needed):
            needed.insert(0, producer)
    return tuple(needed[:-1]), stage


def _is_view(stage: Stage) -> bool:
    """Whether reading through the stage costs about as much as reading its result."""
    value = _uncast(stage.value)
    while is_call(value, "reinterpret") or is_call(value, "shift_right") or _narrows_bits(value):
        value = value.value if isinstance(value, tirx.Cast) else value.args[0]
    if not (stage.fills_buffer and isinstance(value, ir.TensorLoad) and len(stage.loads) == 1):
        return False
    return all(isinstance(at, ir.Var | tirx.IntImm) for at in value.indices[-1:])


def _narrows_bits(expr: Expr) -> bool:
    return isinstance(expr, tirx.Cast) and (dtype_of(expr), dtype_of(expr.value)) == ("uint16", "uint32")


def _uncast(expr: Expr) -> Expr:
    while isinstance(expr, tirx.Cast) and (dtype_of(expr), dtype_of(expr.value)) == ("float32", "float16"):
        expr = expr.value
    return expr


def _slides(factor: Expr, spatial: list[Axis], summed: list[Axis]) -> bool:
    """Whether one index depends on both kinds of axis, as a filter's window does."""
    indices = (variables(position) for at in loads(factor) for position in at.indices)
    return any(used & set(vars_of(spatial)) and used & set(vars_of(summed)) for used in indices)
