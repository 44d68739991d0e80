"""Matches sums of products of 8-bit tensors, and windows over one, in any layout with fixed strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from snaplight.analysis.expressions import (
    COMPARISONS,
    Expr,
    Var,
    analyzer_for,
    cast,
    conjuncts,
    dtype_of,
    find,
    index,
    is_call,
    loads,
    rewrite,
    simplify_indices,
    substitute,
    variables,
)
from snaplight.analysis.reductions import FusedReduction
from snaplight.analysis.stages import Axis, Declined, extents_of, vars_of
from snaplight.analysis.strides import Access, divided_axis, linear

BYTES = ("int8", "uint8")


@dataclass(frozen=True, eq=False)
class Slide:
    """An output axis and its taps, which read the padded position `pixel * stride + tap * dilation`."""

    pixel: Axis
    tap: Axis
    step: int  # elements from one input to the next
    stride: int
    dilation: int
    inputs: range  # the padded positions that are not padding

    @property
    def span(self) -> int:
        return (self.pixel.extent - 1) * self.stride + (self.tap.extent - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return len(self.inputs) < self.span


@dataclass(frozen=True, eq=False)
class Operand:
    """`element - zero`, where an element outside the tensor is `fill`."""

    factor: Expr  # as the function has it
    element: ir.TensorLoad
    access: Access
    zero: Expr  # int32, as is `fill`
    fill: Expr
    guard: Expr | None  # the test for lying inside the tensor
    windows: tuple[Slide, ...]  # only those with taps or padding

    @property
    def is_signed(self) -> bool:
        return dtype_of(self.element) == "int8"

    @property
    def padded(self) -> Expr:
        """The element or the fill, without the zero point."""
        fill = cast(self.fill, dtype_of(self.element))
        return self.element if self.guard is None else tirx.if_then_else(self.guard, self.element, fill)

    @property
    def is_padded(self) -> bool:
        return any(slide.is_padded for slide in self.windows)

    @property
    def taps(self) -> list[Axis]:
        return [slide.tap for slide in self.windows if slide.tap.extent > 1]

    def slide(self, axis: Axis) -> Slide:
        plain = Slide(axis, Axis.new("tap", 1), self.access.stride(axis), 1, 1, range(axis.extent))
        return next((slide for slide in self.windows if slide.pixel is axis), plain)


@dataclass(frozen=True, eq=False)
class IntegerProduct:
    """The sum of `first * second`, with the role of each axis."""

    reduction: FusedReduction
    operands: tuple[Operand, Operand]  # one with windows comes first
    shared: tuple[Axis, ...]  # output axes that move both: groups, or a matmul's batch
    channels: tuple[Axis, ...]  # summed axes that are not taps; the most nearly contiguous comes last

    def own(self, operand: Operand) -> list[Axis]:
        """The output axes that move only this operand."""
        return [
            axis for axis in self.reduction.axes if operand.access.stride(axis) and axis not in self.shared
        ]


@dataclass(frozen=True, eq=False)
class IntegerWindow:
    """A fold over the taps of `data`, times `weight` in a depthwise conv."""

    reduction: FusedReduction
    data: Operand
    weight: Operand | None
    channels: tuple[Axis, ...]  # the most nearly contiguous comes last

    @property
    def pixels(self) -> list[Axis]:
        axes = [axis for axis in self.reduction.axes if axis not in self.channels]
        return sorted(axes, key=self.data.access.stride, reverse=True)

    @property
    def is_sum(self) -> bool:
        return self.reduction.fold.combine is tirx.Add


def match_integer_window(reduction: FusedReduction) -> IntegerWindow:
    if isinstance(reduction.term, tirx.Mul):
        product = match_integer_product(reduction)
        reduction, (data, weight), channels = product.reduction, product.operands, list(product.shared)
        if product.own(weight):
            raise Declined("its channels mix")
    else:
        reduction, weight = with_linear_indices(reduction), None
        kinds = ("int32",) if reduction.fold.combine is tirx.Add else BYTES
        if reduction.fold.combine is tirx.Mul or dtype_of(reduction.term) not in kinds:
            raise Declined("it is neither an int32 sum nor a minimum or maximum of bytes")
        data = operand_of(reduction.term, reduction)
        channels = [axis for axis in reduction.axes if all(axis is not one.pixel for one in data.windows)]
    if not data.windows or set(data.taps) != set(reduction.fold.axes):
        raise Declined("not all of its terms lie in a sliding window")
    if variables(data.zero) & (set(vars_of(reduction.axes)) - set(vars_of(channels))):
        raise Declined("its zero point varies from pixel to pixel")
    channels.sort(key=data.access.stride, reverse=True)
    return IntegerWindow(reduction, data, weight, tuple(channels) or (Axis.new("channel", 1),))


def match_integer_product(reduction: FusedReduction) -> IntegerProduct:
    term = reduction.term
    if reduction.fold.combine is not tirx.Add or not isinstance(term, tirx.Mul) or dtype_of(term) != "int32":
        raise Declined("its reduction is not an int32 sum of products")
    reduction = with_linear_indices(reduction)
    factors = reduction.term.a, reduction.term.b
    moving = [variables([at.indices for at in loads(one)[:1]]) for one in factors]
    shared = tuple(axis for axis in reduction.axes if all(axis.var in names for names in moving))
    operands = (operand_of(one, reduction, shared) for one in factors)
    first, second = sorted(operands, key=lambda one: not one.windows)
    if second.windows:
        raise Declined("both factors slide or are padded")
    if not all(first.access.stride(axis) or second.access.stride(axis) for axis in reduction.axes):
        raise Declined("an output axis moves neither factor")
    for one in (first, second):
        if any(axis.var in variables(one.zero) and not one.access.stride(axis) for axis in reduction.axes):
            raise Declined("a zero point varies with the other factor")
        if not all(map(one.access.stride, reduction.fold.axes)):
            raise Declined("a factor stays the same within a sum")
    channels = [axis for axis in reduction.fold.axes if axis not in first.taps]
    channels.sort(key=lambda axis: -min(one.access.stride(axis) for one in (first, second)))
    return IntegerProduct(reduction, (first, second), shared, tuple(channels))


def split_bias(value: Expr, total: Var) -> tuple[Expr, Expr]:
    """`value` without what it first adds to an int32 `total`, and that addend."""
    additions = [one for one in find(value, tirx.Add) if total.same_as(one.a) or total.same_as(one.b)]
    if not additions or dtype_of(total) != "int32" or sum(map(total.same_as, find(value, Var))) != 1:
        return value, index(0)
    (addition,) = additions
    bias = addition.b if total.same_as(addition.a) else addition.a
    return rewrite(value, tirx.Add, lambda one: total if one.same_as(addition) else one), bias


def with_linear_indices(reduction: FusedReduction) -> FusedReduction:
    """Without axes of one point, and with those that the term divides by a constant split in two."""
    for axis in reduction.axes + reduction.fold.axes:
        if axis.extent == 1:
            reduction = _replacing(reduction, axis, [], index(0))
    while divided := divided_axis(reduction.term, reduction.axes + reduction.fold.axes):
        axis, size = divided
        if axis.extent % size:
            raise Declined("an axis is not a whole number of its blocks")
        outer, inner = Axis.new(axis.var.name, axis.extent // size), Axis.new("part", size)
        parts = [one for one in (outer, inner) if one.extent > 1]
        value = sum((one.var * (size if one is outer else 1) for one in parts), index(0))
        reduction = _replacing(reduction, axis, parts, value)
        if len(parts) == 1 and divided_axis(reduction.term, parts):
            raise Declined("an index is not linear in the axes")
    return reduction


def _replacing(reduction: FusedReduction, old: Axis, parts: Sequence[Axis], value: Expr) -> FusedReduction:
    def swapped(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(one for axis in axes for one in (parts if axis is old else [axis]))

    axes, analyzer = swapped(reduction.axes), analyzer_for(extents_of(parts))
    outputs = []
    for output in reduction.outputs:
        output = output.substituting({old.var: value}, axes)
        indices = tuple(map(analyzer.simplify, output.indices))
        outputs.append(replace(output, indices=indices, value=simplify_indices(output.value, analyzer)))
    term = simplify_indices(substitute(reduction.term, {old.var: value}), analyzer)
    fold = replace(reduction.fold, axes=swapped(reduction.fold.axes))
    return replace(reduction, axes=axes, fold=fold, term=term, outputs=tuple(outputs))


def operand_of(factor: Expr, reduction: FusedReduction, still: Sequence[Axis] = ()) -> Operand:
    """No window slides along the axes that are `still`."""
    axes = reduction.axes + reduction.fold.axes
    element, zero, guard, fill = factor_parts(factor)
    if variables(zero) & set(vars_of(reduction.fold.axes)) or variables(fill) & set(vars_of(axes)):
        raise Declined("a zero point or the padding varies within a sum")
    access = Access.reading(element, axes)
    if any(stride < 0 for stride in access.strides.values()):
        raise Declined("it reads a tensor backwards")
    tests = (
        [] if guard is None else [form for test in conjuncts(guard) for form in _at_least_zero(test, axes)]
    )
    windows = []
    for position in element.indices:
        steps, _ = linear(position, axes)
        pixels = [axis for axis in steps if axis in reduction.axes and axis not in still]
        taps = [axis for axis in steps if axis in reduction.fold.axes]
        own = [test for test in tests if test[0] and set(test[0]) <= set(steps)]
        if (
            (own or (pixels and taps))
            and len(pixels) < 2
            and len(taps) < 2
            and len(pixels + taps) == len(steps)
        ):
            windows.append(_slide(access, steps, pixels, taps, own))
            tests = [test for test in tests if test not in own]
    moved = [axis for slide in windows for axis in (slide.pixel, slide.tap)]
    if len(set(moved)) < len(moved) or any(steps or start < 0 for steps, start in tests):
        raise Declined("its padding or its windows do not lie along single axes")
    return Operand(factor, element, access, zero, fill, guard, tuple(windows))


def _slide(
    access: Access, steps: dict[Axis, int], pixels: list[Axis], taps: list[Axis], tests: Sequence[Any]
) -> Slide:
    (pixel,), (tap,) = pixels or [Axis.new("pixel", 1)], taps or [Axis.new("tap", 1)]
    some = next(iter(steps))
    step = access.stride(some) // steps[some]
    slide = Slide(pixel, tap, step, steps.get(pixel, 1), steps.get(tap, 1), range(0))
    first, end = 0, slide.span
    for signs, start in tests:
        if signs == steps:
            first = max(first, -start)
        elif signs == {axis: -step for axis, step in steps.items()}:
            end = min(end, start + 1)
        else:
            raise Declined("its padding is not a test of the position that is read")
    if min(steps.values()) < 0 or not access.follows(steps, step):
        raise Declined("its padding or its windows do not lie along single axes")
    return replace(slide, inputs=range(first, end))


def _at_least_zero(test: Expr, axes: Sequence[Axis]) -> list[tuple[dict[Axis, int], int]]:
    """Linear forms that are all at least zero exactly where the test holds."""
    if not isinstance(test, COMPARISONS) or isinstance(test, tirx.NE):
        raise Declined("its padding is not a test of the position that is read")
    if isinstance(test, tirx.EQ):
        return [linear(test.a - test.b, axes), linear(test.b - test.a, axes)]
    low, high = (test.a, test.b) if isinstance(test, tirx.LT | tirx.LE) else (test.b, test.a)
    return [linear(high - low - int(isinstance(test, tirx.LT | tirx.GT)), axes)]


def factor_parts(factor: Expr) -> tuple[ir.TensorLoad, Expr, Expr | None, Expr]:
    """The load, its zero point, the test for lying inside the tensor, and what stands for it outside."""
    if isinstance(factor, ir.TensorLoad) and dtype_of(factor) in BYTES:
        return factor, index(0), None, index(0)
    if isinstance(factor, tirx.Cast) and dtype_of(factor) in ("int16", "int32"):
        return factor_parts(factor.value)
    if isinstance(factor, tirx.Add | tirx.Sub) and _cannot_wrap(factor):
        element, zero, guard, fill = factor_parts(factor.a)
        other = cast(factor.b, "int32")
        return element, zero - other if isinstance(factor, tirx.Add) else zero + other, guard, fill
    if is_call(factor, "if_then_else"):
        element, zero, guard, _ = factor_parts(factor.args[1])
        fill = cast(factor.args[2], "int32") + zero
        bound, lowest = analyzer_for({}).const_int_bound(fill), -128 * (dtype_of(element) == "int8")
        if guard is None and lowest <= bound.min_value and bound.max_value < lowest + 256:
            return element, zero, factor.args[0], fill
    raise Declined("a factor is not an 8-bit tensor less a zero point")


def _cannot_wrap(difference: Expr) -> bool:
    """In int32 it wraps as the sum does. In int16 its operands must be small."""
    if dtype_of(difference) != "int16":
        return dtype_of(difference) == "int32"
    bounds = map(analyzer_for({}).const_int_bound, (difference.a, difference.b))
    return all(max(-bound.min_value, bound.max_value) < 2**14 for bound in bounds)
