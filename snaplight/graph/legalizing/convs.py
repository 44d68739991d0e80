"""Grouped, transposed and blocked convs, as convs that are read a texel at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import ir, relax, te, tirx, topi
from tvm.relax import op

from snaplight.analysis.expressions import flatten, unflatten
from snaplight.analysis.reductions import LANES
from snaplight.graph.legalizing.base import Legalization, extents, stock
from snaplight.graph.tensors import static_shape

LAYOUTS = ("data_layout", "kernel_layout", "out_layout")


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


def legalize_conv(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """Make each group a whole number of texels, or one channel in and one out."""
    (data, weight), attrs = call.args, call.attrs
    data_layout, kernel_layout, _ = ("".join(filter(str.isupper, one)) for one in _layouts(call))
    if _layouts(call) != (plain := (data_layout, kernel_layout, data_layout)):
        return _in_layouts(builder, call, plain, legalize_conv)
    if (
        attrs.groups == 1
        or not isinstance(data.ty.shape, relax.ShapeExpr)
        or not (shape := static_shape(weight.ty))
    ):
        return stock(builder, call)
    outputs, inputs = (attrs.kernel_layout.index(name) for name in "OI")
    groups, channels = attrs.groups, attrs.data_layout.index("C")
    features = shape[outputs] // groups
    if shape[inputs] == 1 and features > 1:
        return _remade(call, builder.emit(op.repeat(data, features, channels)), weight, groups=shape[outputs])
    if shape[inputs] == 1 or shape[inputs] % LANES == features % LANES == 0:
        return stock(builder, call)
    wide_inputs, wide_features = (math.ceil(n / LANES) * LANES for n in (shape[inputs], features))
    data = _resize_groups(builder, data, channels, groups, wide_inputs)
    weight = _resize_groups(
        builder, _resize_groups(builder, weight, inputs, 1, wide_inputs), outputs, groups, wide_features
    )
    wide = builder.emit(stock(builder, builder.normalize(_remade(call, data, weight))))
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


def legalize_transposed_conv(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """A plain conv that computes each phase of the stride as channels of its own, then interleaves them.

    The stock form spreads the input out with zeros, and multiplies by all of them.
    """
    (data, weight), attrs = call.args, call.attrs
    shapes, strides = [static_shape(one.ty) for one in (data, weight, call)], [int(n) for n in attrs.strides]
    spatial = "DHW"[-len(strides) :]
    if _layouts(call) != (plain := (f"NC{spatial}", f"IO{spatial}", f"NC{spatial}")):
        return _in_layouts(builder, call, plain, legalize_transposed_conv)
    if not (shapes[0] and shapes[1] and shapes[2]):
        return stock(builder, call)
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

        return te.compute(extents([math.prod(phased), channels // groups, *taps]), lambda *at: element(*at))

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

        return te.compute(extents(shapes[2]), lambda *at: element(*at))

    conv = getattr(op.nn, f"conv{len(strides)}d")
    weight = builder.emit_te(phase_weights, weight, primfunc_name_hint="phase_weights")
    phases = builder.emit(
        conv(data, weight, padding=[n - 1 for n in taps] * 2, groups=groups, out_dtype=attrs.out_dtype)
    )
    return builder.call_te(interleave, phases, primfunc_name_hint="interleave")
