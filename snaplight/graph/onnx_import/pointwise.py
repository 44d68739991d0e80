"""Converters for pointwise operators, where TVM's are missing, wrong, or emit TIR that no pass sees into."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from snaplight.graph.onnx_import.movements import broadcast, filled
from snaplight.graph.onnx_import.node import (
    CONTRIB,
    Converter,
    Node,
    constant,
    dtype_of,
    is_constant,
    shape_expr,
    shape_of,
)

SMALL_POWERS = range(1, 9)
LARGEST_SQUARED = 1024  # exponent: each squaring doubles the rounding error so far


def _clip(node: Node) -> relax.Expr:
    """TVM emits TIR, even for ReLU6."""
    x, bounds = node.input(0), [node.input(1), node.input(2)]
    if node.opset < 11:
        bounds = [
            relax.const(node.attrs[key], dtype_of(x)) if key in node.attrs else None for key in ("min", "max")
        ]
    if "float" in dtype_of(x) and all(bound is not None and is_constant(bound) for bound in bounds):
        low, high = (bound.value.numpy().item() for bound in bounds)
        if -math.inf < low <= high < math.inf:
            return op.clip(x, low, high)
    for limit, bound in zip((op.maximum, op.minimum), bounds, strict=True):
        x = x if bound is None else limit(x, bound)
    return x


def _chain(combine: Callable[..., relax.Expr]) -> Callable[[Node], relax.Expr]:
    """TVM stacks the inputs and reduces them, which is a copy and a reduction for an elementwise job."""
    return lambda node: functools.reduce(combine, node.inputs)


def _mean(node: Node) -> relax.Expr:
    return op.divide(_chain(op.add)(node), relax.const(len(node.inputs), dtype_of(node.input(0))))


def _pow(node: Node) -> relax.Expr:
    """TVM refuses an exponent of another type."""
    base, exponent = node.inputs
    is_one = math.prod(shape_of(exponent)) == 1 and len(shape_of(exponent)) <= len(shape_of(base))
    if is_constant(exponent) and is_one:
        [power] = node.values(1)
        if power in SMALL_POWERS:
            return _raised(node, base, power)
        if "float" in dtype_of(base) and power > 3:
            return with_wide_halves(lambda wide: _raised(wide, wide.input(0), power))(node)
    if "float" not in dtype_of(base):
        raise ValueError("powers of integers, other than small constant ones, are not supported")
    if dtype_of(exponent) != dtype_of(base):
        exponent = op.astype(exponent, dtype_of(base))
    return op.power(base, exponent)


def _raised(node: Node, x: relax.Expr, power: float) -> relax.Expr:
    """As products, which norms and GELU want, and since TVM prints warnings about powers of 3 or more."""
    if power in SMALL_POWERS:
        return functools.reduce(op.multiply, [x] * int(power))
    if not 3 < power <= LARGEST_SQUARED:
        return op.power(x, relax.const(power, dtype_of(x)))
    half, rest = divmod(power, 2)
    even = _raised(node, node.emit(op.multiply(x, x)), half)
    return op.multiply(even, _raised(node, x, rest)) if rest else even


def _dropout(node: Node) -> relax.Expr:
    """TVM keeps it as an operator that nothing lowers."""
    if any(node.values(2)):
        raise ValueError("training mode is not supported")
    x = node.input(0)
    return x if node.outputs == 1 else relax.Tuple([x, filled(node, True, shape_of(x), "bool")])


def _cast_like(node: Node) -> relax.Expr:
    """Only the second input's type matters, so a constant stays one."""
    x, dtype = node.input(0), dtype_of(node.input(1))
    if dtype_of(x) == dtype:
        return x
    return constant(x.value.numpy().astype(dtype)) if is_constant(x) else op.astype(x, dtype)


def _celu(node: Node) -> relax.Expr:
    x = node.input(0)
    zero, one, alpha = (relax.const(value, dtype_of(x)) for value in (0, 1, node.attrs.get("alpha", 1)))
    below = op.multiply(alpha, op.subtract(op.exp(op.divide(x, alpha)), one))
    return op.add(op.nn.relu(x), op.minimum(below, zero))


def _gelu(node: Node) -> relax.Expr:
    """Relax's tanh form prints a warning about its cube."""
    if node.text("approximate", "none") != "tanh":
        return node.convert_with_tvm()
    return replace(node, op="FastGelu").convert_with_tvm()


def _thresholded_relu(node: Node) -> relax.Expr:
    x = node.input(0)
    alpha, zero = (relax.const(value, dtype_of(x)) for value in (node.attrs.get("alpha", 1), 0))
    return op.where(op.greater(x, alpha), x, zero)


def _shrink(node: Node) -> relax.Expr:
    """TVM adds both sides where they overlap, and cuts the attributes to the type of integers."""
    dtype = dtype_of(x := node.input(0))
    x = x if "float" in dtype else node.emit(op.astype(x, "float32"))
    limit, bias = node.attrs.get("lambd", 0.5), node.attrs.get("bias", 0)
    low, high, bias, zero = (relax.const(value, dtype_of(x)) for value in (-limit, limit, bias, 0))
    above = op.where(op.greater(x, high), op.subtract(x, bias), zero)
    y = op.where(op.less(x, low), op.add(x, bias), above)
    return y if "float" in dtype else op.astype(y, dtype)


def _quick_gelu(node: Node) -> relax.Expr:
    x = node.input(0)
    return op.multiply(
        x, op.sigmoid(op.multiply(x, relax.const(node.attrs.get("alpha", 1.702), dtype_of(x))))
    )


def _is_inf(node: Node) -> relax.Expr:
    """TVM ignores which signs are asked for."""
    x = node.input(0)
    ends = {"detect_negative": -math.inf, "detect_positive": math.inf}
    tests = (
        op.equal(x, relax.const(end if node.attrs.get(name, 1) else math.nan, dtype_of(x)))
        for name, end in ends.items()
    )
    return op.logical_or(*tests)


def _expm1(node: Node) -> relax.Expr:
    """Near zero, the tanh keeps the digits that subtracting 1 would lose."""
    x = node.input(0)
    half, one = (relax.const(value, dtype_of(x)) for value in (0.5, 1))
    return op.multiply(op.tanh(op.multiply(x, half)), op.add(op.exp(x), one))


def log1p(node: Node, x: relax.Expr) -> relax.Expr:
    """Near zero, by the series of `2 atanh(x / (2 + x))`. TVM cannot lower its own log1p for most targets."""

    def element(at: tuple[Any, ...], x: Any) -> Any:
        wide = "float64" if str(x.dtype) == "float64" else "float32"
        value, terms = x(*at).astype(wide), 8 if wide == "float64" else 4
        ratio = value / (value + 2)
        series = tirx.const(0, wide)
        for n in reversed(range(terms)):
            series = series * ratio * ratio + tirx.const(2 / (2 * n + 1), wide)
        return tirx.Select(tirx.abs(value) < 0.125, series * ratio, tirx.log(value + 1)).astype(x.dtype)

    return node.compute("log1p", shape_of(x := node.emit(x)), element, x)


def _mod(node: Node) -> relax.Expr:
    """TVM's floating-point remainders round the quotient, which loses every digit of a large one."""
    a, b = node.inputs
    if "float" not in dtype_of(a):
        wide = (op.astype(one, "int32") if dtype_of(a) in ("int8", "int16") else one for one in (a, b))
        return op.astype((op.mod if node.attrs.get("fmod") else op.floor_mod)(*wide), dtype_of(a))

    def element(at: tuple[Any, ...], a: Any, b: Any) -> Any:
        rest, zero = tirx.Mod(a(*at), b(*at)), tirx.const(0, a.dtype)
        if node.attrs.get("fmod"):
            return rest
        crosses = tirx.any(tirx.all(rest < zero, b(*at) > zero), tirx.all(rest > zero, b(*at) < zero))
        return tirx.if_then_else(crosses, rest + b(*at), rest)

    shape = broadcast(shape_of(a), shape_of(b))
    return node.compute("mod", shape, element, *(op.broadcast_to(one, shape_expr(shape)) for one in (a, b)))


def _bit_shift(node: Node) -> relax.Expr:
    """OpenCL takes the count modulo the width, where ONNX shifts every bit out."""
    x, count = node.inputs
    zero, most = (relax.const(value, dtype_of(x)) for value in (0, np.iinfo(dtype_of(x)).bits - 1))
    fits = op.logical_and(op.greater_equal(count, zero), op.less_equal(count, most))
    count = op.where(fits, count, most)
    if node.text("direction", "LEFT") == "LEFT":
        return op.where(fits, op.left_shift(x, count), zero)
    return op.where(op.logical_or(fits, op.less(x, zero)), op.right_shift(x, count), zero)


def in_float32(node: Node) -> relax.Expr:
    """TVM's converter, for an operator where it writes float32 constants whatever the input's type."""
    if (dtype := dtype_of(node.input(0))) == "float32":
        return node.convert_with_tvm()
    return op.astype(_widened(node).convert_with_tvm(), dtype)


def with_wide_halves(convert: Converter) -> Converter:
    """The converter for an operator of several steps, which would each round to float16."""

    def wide(node: Node) -> relax.Expr:
        if dtype_of(node.input(0)) != "float16":
            return convert(node)
        return op.astype(convert(_widened(node)), "float16")

    return wide


def _widened(node: Node) -> Node:
    return node.with_inputs(*(node.emit(op.astype(one, "float32")) for one in node.inputs))


POINTWISE: dict[str, Converter] = {
    "Add": _chain(op.add),
    "BitShift": _bit_shift,
    "CastLike": _cast_like,
    "Celu": _celu,
    "Clip": _clip,
    "Dropout": _dropout,
    "Elu": in_float32,
    "Expm1": _expm1,
    "Gelu": _gelu,
    "IsInf": _is_inf,
    "Log1p": lambda node: log1p(node, node.input(0)),
    "Max": _chain(op.maximum),
    "Mean": with_wide_halves(_mean),
    "Min": _chain(op.minimum),
    "Mish": with_wide_halves(Node.convert_with_tvm),
    "Mod": _mod,
    "Mul": _chain(op.multiply),
    "Pow": _pow,
    "Selu": in_float32,
    "Shrink": _shrink,
    "Softplus": with_wide_halves(Node.convert_with_tvm),
    "Sub": _chain(op.subtract),
    "Sum": _chain(op.add),
    "ThresholdedRelu": _thresholded_relu,
    f"{CONTRIB}.QuickGelu": _quick_gelu,
}
