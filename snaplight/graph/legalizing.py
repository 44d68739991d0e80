"""Rewrites the operators whose stock form would not be read a texel at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from tvm import ir, relax, te, tirx, topi
from tvm.relax import op
from tvm.sym import Analyzer

from snaplight.analysis.expressions import flatten, is_constant, unflatten
from snaplight.analysis.reductions import LANES
from snaplight.errors import ModelError
from snaplight.graph.region import static_shape, tensor_dtype

Legalization = Callable[[relax.BlockBuilder, ir.Call], ir.Expr]
LAYOUTS = ("data_layout", "kernel_layout", "out_layout")


def _stock(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    return call.op.get_attr("FLegalize")(builder, call)


def _remade(call: ir.Call, data: ir.Expr, weight: ir.Expr, **changes: object) -> ir.Call:
    names = ("strides", "padding", "output_padding", "dilation", "groups", *LAYOUTS, "out_dtype")
    attributes = {name: getattr(call.attrs, name) for name in names if hasattr(call.attrs, name)} | changes
    return getattr(op.nn, call.op.name.rpartition(".")[2])(data, weight, **attributes)


def _resize_groups(
    builder: relax.BlockBuilder, tensor: ir.Expr, axis: int, groups: int, size: int
) -> ir.Expr:
    """Cut each of the groups along `axis` to `size`, or pad it with zeros."""

    def compute(source: te.Tensor) -> te.Tensor:
        def element(*at: ir.Expr) -> ir.Expr:
            value = source[(*at[:axis], at[axis] // size * old + at[axis] % size, *at[axis + 1 :])]
            return (
                value
                if size < old
                else tirx.if_then_else(at[axis] % size < old, value, tirx.const(0, source.dtype))
            )

        return te.compute([*source.shape[:axis], groups * size, *source.shape[axis + 1 :]], element)

    old = tensor.ty.shape.values[axis].value // groups
    return tensor if size == old else builder.emit_te(compute, tensor, primfunc_name_hint="regroup")


def _conv(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """Make each group a whole number of texels, or one channel in and one out."""
    (data, weight), attrs = call.args, call.attrs
    data_layout, kernel_layout, _ = ("".join(filter(str.isupper, one)) for one in _layouts(call))
    if _layouts(call) != (plain := (data_layout, kernel_layout, data_layout)):
        return _in_layouts(builder, call, plain, _conv)
    if (
        attrs.groups == 1
        or not isinstance(data.ty.shape, relax.ShapeExpr)
        or not (shape := static_shape(weight.ty))
    ):
        return _stock(builder, call)
    outputs, inputs = (attrs.kernel_layout.index(name) for name in "OI")
    groups, channels = attrs.groups, attrs.data_layout.index("C")
    features = shape[outputs] // groups
    if shape[inputs] == 1 and features > 1:
        return _remade(call, builder.emit(op.repeat(data, features, channels)), weight, groups=shape[outputs])
    if shape[inputs] == 1 or shape[inputs] % LANES == features % LANES == 0:
        return _stock(builder, call)
    wide_inputs, wide_features = (math.ceil(n / LANES) * LANES for n in (shape[inputs], features))
    data = _resize_groups(builder, data, channels, groups, wide_inputs)
    weight = _resize_groups(
        builder, _resize_groups(builder, weight, inputs, 1, wide_inputs), outputs, groups, wide_features
    )
    wide = builder.emit(_stock(builder, builder.normalize(_remade(call, data, weight))))
    return _resize_groups(builder, wide, attrs.out_layout.index("C"), groups, features)


def _layouts(call: ir.Call) -> tuple[str, ...]:
    return tuple(getattr(call.attrs, name) for name in LAYOUTS)


def _in_layouts(
    builder: relax.BlockBuilder, call: ir.Call, layouts: Sequence[str], legalize: Legalization
) -> ir.Expr:
    """A conv in layouts such as NCHW4c, as one in these `layouts` between moves, which fusion absorbs."""

    def convert(tensor: ir.Expr, source: str, destination: str) -> ir.Expr:
        if source == destination:
            return tensor
        return builder.emit_te(topi.layout_transform, tensor, source, destination)

    data, weight = map(convert, call.args, _layouts(call), layouts)
    conv = builder.normalize(_remade(call, data, weight, **dict(zip(LAYOUTS, layouts, strict=True))))
    return convert(builder.emit(legalize(builder, conv)), layouts[2], call.attrs.out_layout)


def _transposed_conv(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """A plain conv that computes each phase of the stride as channels of its own, then interleaves them.

    The stock form spreads the input out with zeros, and multiplies by all of them.
    """
    (data, weight), attrs = call.args, call.attrs
    shapes, strides = [static_shape(one.ty) for one in (data, weight, call)], [int(n) for n in attrs.strides]
    spatial = "DHW"[-len(strides) :]
    if _layouts(call) != (plain := (f"NC{spatial}", f"IO{spatial}", f"NC{spatial}")):
        return _in_layouts(builder, call, plain, _transposed_conv)
    if not (shapes[0] and shapes[1] and shapes[2]):
        return _stock(builder, call)
    (_, channels, *sides), (_, features, *filters), groups = shapes[0], shapes[1], attrs.groups
    dilations = [int(n) for n in attrs.dilation]
    taps = [(n - 1) * d // s + 1 for n, d, s in zip(filters, dilations, strides, strict=True)]
    phased = [groups, *strides, features]

    def phase_weights(source: te.Tensor) -> te.Tensor:
        def element(feature: ir.Expr, channel: ir.Expr, *at: ir.Expr) -> ir.Expr:
            group, *phases, own = unflatten(feature, phased)
            spots = [
                (n - 1 - tap) * s + phase for n, tap, s, phase in zip(taps, at, strides, phases, strict=True)
            ]
            triples = list(zip(spots, dilations, filters, strict=True))
            exists = tirx.all(*(tirx.all(spot % d == 0, spot // d < n) for spot, d, n in triples))
            value = source[
                (group * (channels // groups) + channel, own, *(spot // d for spot, d, _ in triples))
            ]
            return tirx.if_then_else(exists, value, tirx.const(0, source.dtype))

        return te.compute(_extents([math.prod(phased), channels // groups, *taps]), lambda *at: element(*at))

    def interleave(source: te.Tensor) -> te.Tensor:
        def element(batch: ir.Expr, feature: ir.Expr, *at: ir.Expr) -> ir.Expr:
            spots = [one + int(before) for one, before in zip(at, attrs.padding, strict=False)]
            cells, phases = zip(
                *((spot // s, spot % s) for spot, s in zip(spots, strides, strict=True)), strict=True
            )
            value = source[
                (batch, flatten([feature // features, *phases, feature % features], phased), *cells)
            ]
            exists = tirx.all(*(cell < n + t - 1 for cell, n, t in zip(cells, sides, taps, strict=True)))
            return tirx.if_then_else(exists, value, tirx.const(0, source.dtype))

        return te.compute(_extents(shapes[2]), lambda *at: element(*at))

    conv = getattr(op.nn, f"conv{len(strides)}d")
    weight = builder.emit_te(phase_weights, weight, primfunc_name_hint="phase_weights")
    phases = builder.emit(
        conv(data, weight, padding=[n - 1 for n in taps] * 2, groups=groups, out_dtype=attrs.out_dtype)
    )
    return builder.call_te(interleave, phases, primfunc_name_hint="interleave")


def _extents(shape: Sequence[int] | None) -> list[ir.Expr]:
    return [tirx.const(extent, "int64") for extent in shape or ()]


def _adaptive_average(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form has loop bounds that differ from pixel to pixel. This one masks the longest window."""
    layout, shape, pooled = call.attrs.layout, static_shape(call.args[0].ty), static_shape(call.ty)
    if not shape or not pooled or call.attrs.out_layout != layout:
        return _stock(builder, call)
    axes = [n for n, name in enumerate(filter(str.isalpha, layout)) if name in "DHW"]

    def window(at: ir.Expr | int, axis: int) -> tuple[ir.Expr, ir.Expr]:
        return at * shape[axis] // pooled[axis], ((at + 1) * shape[axis] + pooled[axis] - 1) // pooled[axis]

    def compute(source: te.Tensor) -> te.Tensor:
        lengths = {n: {end - start for start, end in (window(i, n) for i in range(pooled[n]))} for n in axes}
        taps = {n: te.reduce_axis((0, tirx.const(max(lengths[n]), "int64"))) for n in axes}

        def total(*at: ir.Expr) -> ir.Expr:
            moved = [window(i, n)[0] + taps[n] if n in taps else i for n, i in enumerate(at)]
            value = source[tuple(moved)]
            if tests := [moved[n] < window(at[n], n)[1] for n in axes if len(lengths[n]) > 1]:
                value = tirx.if_then_else(tirx.all(*tests), value, tirx.const(0, source.dtype))
            return te.sum(value, list(taps.values()))

        def mean(*at: ir.Expr) -> ir.Expr:
            count: ir.Expr = math.prod(end - start for start, end in (window(at[n], n) for n in axes))
            return tirx.div(sums[at], count.astype(source.dtype))

        sums = te.compute(_extents(pooled), total)
        return te.compute(sums.shape, mean)

    return builder.call_te(compute, call.args[0], primfunc_name_hint="adaptive_avg_pool")


def _pad(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form reflects every axis, padded or not, which hides that the channels stay in place."""
    shape, padded, before = static_shape(call.args[0].ty), static_shape(call.ty), call.attrs.pad_width[::2]
    if call.attrs.pad_mode != "reflect" or not shape or not padded:
        return _stock(builder, call)

    def reflected(at: ir.Expr, axis: int) -> ir.Expr:
        if padded[axis] == shape[axis]:
            return at
        period = max(2 * (shape[axis] - 1), 1)
        phase = (at + -int(before[axis]) % period) % period
        return tirx.min(phase, period - phase)

    def compute(source: te.Tensor) -> te.Tensor:
        return te.compute(_extents(padded), lambda *at: source[tuple(map(reflected, at, range(len(at))))])

    return builder.call_te(compute, call.args[0], primfunc_name_hint="pad")


def _reshape(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form goes through one position for all axes. This one keeps apart those that do not mix."""
    if not all(isinstance(getattr(one.ty, "shape", None), relax.ShapeExpr) for one in (call.args[0], call)):
        return _stock(builder, call)
    runs = _equal_runs(list(call.args[0].ty.shape.values), list(call.ty.shape.values))
    if runs is None:
        return _stock(builder, call)

    def compute(source: te.Tensor, shape: Sequence[ir.Expr]) -> te.Tensor:
        def element(*at: ir.Expr) -> ir.Expr:
            parts = (unflatten(flatten(at[new], shape[new]), list(source.shape)[old]) for old, new in runs)
            return source[tuple(position for part in parts for position in part)]

        shape = list(shape)
        return te.compute(shape, lambda *at: element(*at))

    return builder.call_te(compute, call.args[0], list(call.ty.shape.values), primfunc_name_hint="reshape")


def _equal_runs(old: list[ir.Expr], new: list[ir.Expr]) -> list[tuple[slice, slice]] | None:
    """The shortest runs of axes that hold the same elements on both sides."""
    if not old or not new or any(is_constant(extent, 0) for extent in old):
        return None
    analyzer, cuts = Analyzer(), [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        ours, theirs = old[cuts[-1][0] : i], new[cuts[-1][1] : j]
        if ours and theirs and analyzer.can_prove_equal(math.prod(ours), math.prod(theirs)):
            cuts.append((i, j))
    cuts.append((len(old), len(new)))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def _attention(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """As plain operators. The stock form has no grouped heads or window, and a softmax of its own."""
    attrs, dtype = call.attrs, tensor_dtype(call.ty)
    query, key, value = (builder.emit(op.permute_dims(one, [0, 2, 1, 3])) for one in call.args[:3])
    (_, heads, _, depth), shared = query.ty.shape.values, key.ty.shape.values[1]
    if (repeats := int(Analyzer().simplify(heads // shared))) > 1:
        key, value = (op.repeat(one, repeats, 1) for one in (key, value))
    scores = op.matmul(query, op.permute_dims(key, [0, 1, 3, 2]))
    scores = scores * relax.const(int(depth) ** -0.5 if attrs.scale is None else attrs.scale.value, dtype)
    scores = builder.emit(scores + call.args[3] if len(call.args) > 3 else scores)

    def masked(given: te.Tensor) -> te.Tensor:
        def element(batch: ir.Expr, head: ir.Expr, row: ir.Expr, column: ir.Expr) -> ir.Expr:
            own = row + (given.shape[3] - given.shape[2] if attrs.causal_mask == "BottomRight" else 0)
            tests = [column <= own] + ([column > own - attrs.window_size] if attrs.window_size else [])
            return tirx.if_then_else(
                tirx.all(*tests), given[batch, head, row, column], tirx.const(-math.inf, dtype)
            )

        return te.compute(given.shape, element)

    if attrs.causal_mask:
        scores = builder.emit_te(masked, scores, primfunc_name_hint="causal_mask")
    elif attrs.window_size:
        raise ModelError("attention with a window needs a causal mask")
    return op.permute_dims(builder.emit(op.matmul(op.nn.softmax(scores), value)), [0, 2, 1, 3])


def _layer_norm(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form refuses float64."""
    (data, scale, shift), axes = call.args, list(call.attrs.axes)
    if tensor_dtype(call.ty) != "float64":
        return _stock(builder, call)
    centred = builder.emit(data - op.mean(data, axes, keepdims=True))
    spread = op.mean(centred * centred, axes, keepdims=True) + relax.const(call.attrs.epsilon, "float64")
    others = [n for n in range(data.ty.ndim) if n not in [axis % data.ty.ndim for axis in axes]]
    return centred / op.sqrt(spread) * op.expand_dims(scale, others) + op.expand_dims(shift, others)


def _mean(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form turns any integers into int64, against the operator's own type."""
    mean, dtype = builder.normalize(_stock(builder, call)), tensor_dtype(call.ty)
    return mean if tensor_dtype(mean.ty) == dtype else op.astype(builder.emit(mean), dtype)


LEGALIZATIONS: dict[str, Legalization] = {
    "relax.mean": _mean,
    "relax.nn.pad": _pad,
    "relax.nn.layer_norm": _layer_norm,
    **dict.fromkeys(("relax.reshape", "relax.flatten", "relax.expand_dims"), _reshape),
    **dict.fromkeys(("relax.nn.attention", "relax.nn.attention_bias"), _attention),
    **{f"relax.nn.conv{rank}d": _conv for rank in (1, 2, 3)},
    **{f"relax.nn.conv{rank}d_transpose": _transposed_conv for rank in (1, 2, 3)},
    **{f"relax.nn.adaptive_avg_pool{rank}d": _adaptive_average for rank in (1, 2, 3)},
}
