"""Means, and the pools and norms that are made of them."""

from __future__ import annotations

import math

from tvm import ir, relax, te, tirx
from tvm.relax import op

from snaplight.graph.legalizing.base import Legalization, extents, stock
from snaplight.graph.tensors import static_shape, tensor_dtype


def in_float32(legalize: Legalization) -> Legalization:
    """For operators that would otherwise hold a count or a square in float16, which ends at 65,504."""

    def widened(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
        if tensor_dtype(call.ty) != "float16":
            return legalize(builder, call)
        operands = [builder.emit(op.astype(one, "float32")) for one in call.args]
        return op.astype(builder.emit(ir.Call(call.op, operands, call.attrs)), "float16")

    return widened


def legalize_adaptive_average(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form has loop bounds that differ from pixel to pixel. This one masks the longest window."""
    layout, shape, pooled = call.attrs.layout, static_shape(call.args[0].ty), static_shape(call.ty)
    if not shape or not pooled or call.attrs.out_layout != layout:
        return stock(builder, call)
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

        sums = te.compute(extents(pooled), total)
        return te.compute(sums.shape, mean)

    return builder.call_te(compute, call.args[0], primfunc_name_hint="adaptive_avg_pool")


def legalize_layer_norm(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form refuses float64."""
    (data, scale, shift), axes = call.args, list(call.attrs.axes)
    if tensor_dtype(call.ty) != "float64":
        return stock(builder, call)
    others = [n for n in range(data.ty.ndim) if n not in [axis % data.ty.ndim for axis in axes]]
    normal = _standardized(builder, data, axes, call.attrs.epsilon)
    return normal * op.expand_dims(scale, others) + op.expand_dims(shift, others)


def legalize_group_norm(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form subtracts two squares, which loses a small spread about a large mean."""
    (data, scale, shift), attrs = call.args, call.attrs
    shape, channels = list(data.ty.shape.values), attrs.channel_axis % data.ty.ndim
    split = [*shape[:channels], attrs.num_groups, shape[channels] // attrs.num_groups, *shape[channels + 1 :]]
    axes = [channels + 1, *(n + (n > channels) for n in (axis % len(shape) for axis in attrs.axes))]
    normal = _standardized(builder, builder.emit(op.reshape(data, split)), sorted(axes), attrs.epsilon)
    others = [n for n in range(len(shape)) if n != channels]
    return op.reshape(normal, shape) * op.expand_dims(scale, others) + op.expand_dims(shift, others)


def _standardized(builder: relax.BlockBuilder, data: ir.Expr, axes: list[int], epsilon: float) -> ir.Expr:
    centred = builder.emit(data - op.mean(data, axes, keepdims=True))
    spread = op.mean(centred * centred, axes, keepdims=True) + relax.const(epsilon, tensor_dtype(data.ty))
    return centred / op.sqrt(spread)


def legalize_mean(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """The stock form turns any integers into int64, against the operator's own type."""
    mean, dtype = builder.normalize(stock(builder, call)), tensor_dtype(call.ty)
    return mean if tensor_dtype(mean.ty) == dtype else op.astype(builder.emit(mean), dtype)
