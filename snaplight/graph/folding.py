"""Saves work at compile time: constant stages, repeated reductions, and scales that follow a conv."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from tvm import ir, tirx
from tvm_ffi import StructuralKey

from snaplight.analysis.evaluation import evaluate
from snaplight.analysis.expressions import Buffer, Expr, dtype_of, load, rewrite, substitute, variables
from snaplight.analysis.stages import Declined, Stage, axes_for, vars_of, volume
from snaplight.graph.contractions import Contraction, find_contraction
from snaplight.graph.precision import largest_magnitude
from snaplight.graph.region import Region

SMALL = 4096  # elements: a constant may always grow to this size
MOST_GROWTH = 16  # a larger constant may be this many times its sources, or else it is computed in place
# Where the largest scaled weight must lie. Within this, float16 holds the other weights to full precision,
# and their products with activations of up to 1000.
WEIGHT_RANGE = (2.0**-10, 2.0**6)


def fold_constants(region: Region, unless: Callable[[Stage, Region], bool] | None = None) -> None:
    constants, kept = region.constants, []

    def immediate(at: ir.TensorLoad) -> Expr:
        array = constants.get(at.source)
        return tirx.const(array.item(), dtype_of(at)) if array is not None and array.size == 1 else at

    for stage in region.stages:
        is_stored = stage.buffer in region.outputs or stage.buffer in region.caches
        if (
            not is_stored
            and all(one in constants for one in stage.sources)
            and not (unless and unless(stage, region))
        ):
            given = sum(constants[source].size for source in stage.sources)
            if volume(stage.axes + stage.reduce_axes) <= max(SMALL, MOST_GROWTH * given):
                with contextlib.suppress(Declined):
                    constants[stage.buffer] = evaluate(stage, constants)
                    continue
        if not stage.fold and any(constants[one].size == 1 for one in stage.sources if one in constants):
            stage = replace(stage, value=rewrite(stage.value, ir.TensorLoad, immediate))
        kept.append(stage)
    region.stages = kept


def share_reductions(region: Region) -> None:
    """Compute equal reductions once, such as a norm's mean and the one within its variance."""
    rank = max((len(stage.axes + stage.reduce_axes) for stage in region.stages), default=0)
    common = vars_of(axes_for([1] * rank))
    known: dict[tuple[object, ...], Buffer] = {}
    for n, stage in enumerate(region.stages):
        if stage.fold:
            axes = stage.axes + stage.reduce_axes
            term = substitute(stage.value, dict(zip(vars_of(axes), common, strict=False)))
            kind = stage.fold.combine, stage.shape, region.declared.get(stage.buffer)
            key = (*kind, *(axis.extent for axis in axes), StructuralKey([term, stage.fold.identity]))
            if not (first := known.setdefault(key, stage.buffer)).same_as(stage.buffer):
                region.stages[n] = Stage.copy(first, stage.buffer)


@dataclass(frozen=True)
class _Affine:
    """`scale * contraction + shift`, with one scale and one shift for each output channel."""

    contraction: Contraction
    scale: np.ndarray
    shift: np.ndarray
    steps: int = 0


def fold_scales(region: Region) -> None:
    """Turn a chain of per-channel constant steps, such as a batch norm, into new weights and a bias."""
    readers = Counter(source for stage in region.stages for source in stage.sources)
    chains: dict[Buffer, _Affine] = {}
    for stage in region.stages:
        if (contraction := find_contraction(stage, region.constants)) and contraction.has_constant_weight:
            features = contraction.feature.extent
            chains[stage.buffer] = _Affine(contraction, np.ones(features), np.zeros(features))
        elif sources := [one for one in stage.sources if one in chains and readers[one] == 1]:
            with contextlib.suppress(Declined):
                chains[stage.buffer] = _extend(chains[sources[0]], stage, sources[0], region)
                del chains[sources[0]]

    replacements = {
        stage.buffer: stage
        for buffer, chain in chains.items()
        if chain.steps > 1 or (chain.scale != 1).any()
        for stage in _folded(chain, buffer, region)
    }
    region.stages = [replacements.get(stage.buffer, stage) for stage in region.stages]


def _extend(chain: _Affine, stage: Stage, source: Buffer, region: Region) -> _Affine:
    value = stage.value
    if stage.fold or not isinstance(value, tirx.Add | tirx.Sub | tirx.Mul | tirx.Div):
        raise Declined("it is not an affine step")
    own, other = (value.b, value.a) if source in variables(value.b) else (value.a, value.b)
    if not (
        isinstance(own, ir.TensorLoad)
        and own.source.same_as(source)
        and stage.is_own_point(source, own.indices)
    ):
        raise Declined("it does not follow the chain point by point")
    feature = stage.axes[chain.contraction.feature_axis]
    other = substitute(other, {axis.var: 0 for axis in stage.axes if axis.extent == 1})
    if not all(name in region.constants or name.same_as(feature.var) for name in variables(other)):
        raise Declined("its operand is not a constant for each channel")
    operand = evaluate(Stage.filling(source, [feature], other), region.constants).astype("float64")
    scale, shift, own_first = chain.scale, chain.shift, own.same_as(value.a)
    if isinstance(value, tirx.Add):
        shift = shift + operand
    elif isinstance(value, tirx.Sub):
        scale, shift = (scale, shift - operand) if own_first else (-scale, operand - shift)
    elif isinstance(value, tirx.Mul):
        scale, shift = scale * operand, shift * operand
    elif own_first and operand.all():
        scale, shift = scale / operand, shift / operand
    else:
        raise Declined("it divides by the chain's value, or by zero")
    if not np.isfinite([scale, shift]).all():
        raise Declined("its constants are not finite")
    return _Affine(chain.contraction, scale, shift, chain.steps + 1)


def _folded(chain: _Affine, result: Buffer, region: Region) -> list[Stage]:
    """The contraction, and one stage for all its steps. A scale that the weights cannot take stays there."""
    stage, weight, feature = chain.contraction.stage, chain.contraction.weight, chain.contraction.feature

    def for_each_channel(values: np.ndarray) -> Expr:
        return load(region.add_constant(values.astype("float32"), weight.source), [feature.var])

    value = load(stage.buffer, vars_of(stage.axes))
    if (chain.scale != 1).any():
        shape = [-1 if at.same_as(feature.var) else 1 for at in weight.indices]
        with np.errstate(all="ignore"):
            array = region.constants[weight.source] * chain.scale.astype("float32").reshape(shape)
        if WEIGHT_RANGE[0] <= largest_magnitude(array) <= WEIGHT_RANGE[1]:
            scaled = load(region.add_constant(array, weight.source), weight.indices)
            stage = replace(stage, value=chain.contraction.data * scaled)
        else:
            value = value * for_each_channel(chain.scale)
    return [stage, Stage.filling(result, stage.axes, value + for_each_channel(chain.shift))]
