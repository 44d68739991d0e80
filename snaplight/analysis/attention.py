"""Matches attention: a sum of values, weighted by the softmax of scores that come from dot products."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tvm import ir, tirx
from tvm.sym import Analyzer, detect_linear_equation
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    Var,
    analyzer_for,
    cast,
    conjuncts,
    dtype_of,
    is_call,
    is_constant,
    loads,
    rewrite,
    simplify_indices,
    substitute,
    variables,
)
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.parsing import stages_of
from snaplight.analysis.reductions import (
    LANES,
    FusedReduction,
    fuse_reduction,
    reductions_and_outputs,
    with_lanes,
)
from snaplight.analysis.stages import Axis, Declined, Stage, extents_of, moving, vars_of, volume
from snaplight.analysis.widths import widen_floats


@dataclass(frozen=True, eq=False)
class WeightedValues:
    """The sum over `keys` of `softmax(score) * value`, where `dot` is `query * key` summed over `depth`."""

    keys: Axis
    depth: tuple[Axis, ...]
    query: Expr
    key: Expr
    dot: Var
    score: Expr
    value: Expr
    zero_if_masked: bool  # a row with no score above minus infinity gives zero, not NaN


@dataclass(frozen=True, eq=False)
class TiledAttention:
    """With the role of each axis of the output. Missing roles have a single point."""

    reduction: FusedReduction  # the last of the function's four
    terms: WeightedValues  # in float32, with a last axis of depth that is at most a texel long
    batch: tuple[Axis, ...]
    queries: Axis
    slices: Axis  # of a value

    @property
    def lookahead(self) -> Expr | None:
        """If the mask is causal, how far past its own position a query sees."""
        score, own = self.terms.score, [self.terms.keys.var, self.queries.var]
        if not is_call(score, "if_then_else") or not is_constant(score.args[2], -float("inf")):
            return None
        for test in conjuncts(score.args[0]):
            if isinstance(test, tirx.LT | tirx.LE) and dtype_of(test.a) == "int32" and not loads(test):
                line = [Analyzer().simplify(one) for one in detect_linear_equation(test.b - test.a, own)]
                is_causal = line and is_constant(line[0], -1) and is_constant(line[1], 1)
                if is_causal and variables(line[2]).isdisjoint(vars_of(self.reduction.axes)):
                    return line[2] - int(isinstance(test, tirx.LT))
        return None


def match_attention(func: tirx.PrimFunc) -> TiledAttention:
    reductions, outputs = reductions_and_outputs(stages_of(func, True), func.params)
    if len(reductions) != 4:
        raise Declined("it is not two products with a softmax between them")
    *earlier, last = reductions
    sums = {stage.buffer: stage for stage in earlier}
    if any(source in sums for output in outputs for source in output.sources):
        raise Declined("it also returns its scores")
    reduction = fuse_reduction(func, last, outputs)
    if reduction.lane.extent != LANES and last.axes:
        reduction = with_lanes(reduction, last.axes[-1])
    terms = _by_texels(find_weighted_values(replace(last, axes=reduction.axes, value=reduction.term), sums))
    weighted, fetched = variables([terms.query, terms.key, terms.score]), variables([terms.key, terms.value])
    if reduction.lane.var in weighted:
        raise Declined("the last axis of its output is not that of its values")
    axes = moving(reduction.axes[:-1])
    slices = next((axis for axis in reversed(axes) if axis.var not in weighted), Axis.new("slice", 1))
    queries = next((one for one in reversed(axes) if one.var in weighted - fetched), Axis.new("query", 1))
    if is_symbolic(slices.extent):
        raise Declined("the length of its values is not known until it runs")
    batch = tuple(axis for axis in reduction.axes[:-1] if axis not in (slices, queries))
    return TiledAttention(reduction, terms, batch, queries, slices)


def find_weighted_values(last: Stage, sums: Mapping[Buffer, Stage]) -> WeightedValues:
    """`sums` holds the reductions that `last` depends on. All other stages are inlined into these."""
    keys = _only_axis(last, tirx.Add)
    analyzer = analyzer_for(extents_of([*last.axes, keys]))
    units = {axis.var: 0 for axis in last.axes + last.reduce_axes if axis.extent == 1}

    def term_of(at: Expr, combine: type) -> Expr:
        """What the reduction that `at` loads folds, along the same keys."""
        at = _uncast(at)
        if not (isinstance(at, ir.TensorLoad) and at.source in sums) or keys.var in variables(at):
            raise Declined("its weights are not a softmax along the keys")
        stage = sums[at.source]
        if (own := _only_axis(stage, combine)).extent != keys.extent:
            raise Declined("its weights are not a softmax along the keys")
        values = {axis.var: keys.var if axis is own else 0 for axis in stage.reduce_axes}
        return normal(substitute(stage.value_at(at.indices), values))

    def normal(value: Expr) -> Expr:
        return simplify_indices(substitute(widen_floats(value), units), analyzer)

    weight, value = _factors(normal(last.value), lambda side: not sums.keys().isdisjoint(variables(side)))
    weight, zero_if_masked = _without_nan_guard(_uncast(weight))
    power = _uncast(weight.a) if isinstance(weight, tirx.Div) else weight
    if (
        power is weight
        or not is_call(power, "exp")
        or not isinstance(shifted := _uncast(power.args[0]), tirx.Sub)
    ):
        raise Declined("its weights are not a softmax")
    score = _uncast(shifted.a)
    if not (_same(term_of(weight.b, tirx.Add), power) and _same(term_of(shifted.b, tirx.Max), score)):
        raise Declined("its weights are not a softmax")

    dots = [at for at in loads(score) if at.source in sums]
    if not dots or not all(_same(dots[0], at) for at in dots):
        raise Declined("its scores do not come from one product")
    stage, dot = sums[dots[0].source], tirx.Var("dot", "float32")
    product = substitute(
        stage.value_at(dots[0].indices), {one.var: 0 for one in stage.reduce_axes if one.extent == 1}
    )
    key, query = _factors(normal(product), lambda side: keys.var in variables(side))
    assert stage.fold
    is_plain = stage.fold.combine is tirx.Add and sums.keys().isdisjoint(variables(product))
    if (
        not is_plain
        or is_symbolic(volume(stage.fold.axes))
        or {dtype_of(one) for one in (key, value)} != {"float32"}
    ):
        raise Declined("its scores are not dot products of a fixed length")
    score = rewrite(score, ir.TensorLoad, lambda at: cast(dot, dtype_of(at)) if at.source in sums else at)
    depth = moving(stage.fold.axes) or (Axis.new("depth", 1),)
    return WeightedValues(keys, depth, query, key, dot, widen_floats(_uncast(score)), value, zero_if_masked)


def _only_axis(stage: Stage, combine: type) -> Axis:
    if not stage.fold or stage.fold.combine is not combine or len(moving(stage.fold.axes)) != 1:
        raise Declined("its reductions are not those of a softmax along one axis")
    return moving(stage.fold.axes)[0]


def _factors(product: Expr, comes_first: Callable[[Expr], bool]) -> tuple[Expr, Expr]:
    product = _uncast(product)
    if not isinstance(product, tirx.Mul) or comes_first(product.a) == comes_first(product.b):
        raise Declined("it is not two products with a softmax between them")
    return (product.a, product.b) if comes_first(product.a) else (product.b, product.a)


def _without_nan_guard(weight: Expr) -> tuple[Expr, bool]:
    """PyTorch exports `where(isnan(weights), 0, weights)`."""
    if isinstance(weight, tirx.Select):
        test, zero, kept = weight.condition, weight.true_value, weight.false_value
        test = test.b if isinstance(test, tirx.LT) and is_constant(test.a, 0) else test
        while isinstance(test, tirx.Cast):
            test = test.value
        if is_call(test, "isnan") and is_constant(zero, 0) and _same(test.args[0], kept):
            return _uncast(kept), True
    return weight, False


def _by_texels(terms: WeightedValues) -> WeightedValues:
    *others, last = terms.depth
    if others and last.extent <= LANES:
        return terms
    part = Axis.new("part", 1 if last.extent % LANES else LANES)
    texel = Axis.new("texel", last.extent // part.extent)
    query, key = substitute([terms.query, terms.key], {last.var: texel.var * part.extent + part.var})
    return replace(terms, depth=(*others, texel, part), query=query, key=key)


def _uncast(value: Expr) -> Expr:
    """Without a widening of a stored value."""
    while isinstance(value, tirx.Cast) and {dtype_of(value), dtype_of(value.value)} <= {"float16", "float32"}:
        value = value.value
    return value


def _same(one: Expr, other: Expr) -> bool:
    return structural_equal(_uncast(one), _uncast(other))
