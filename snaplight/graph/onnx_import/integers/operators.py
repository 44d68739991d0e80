"""Converters for ONNX's integer operators, each by itself. Scales and zero points may be computed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from tvm import relax, te, tirx
from tvm.relax import op

from snaplight.analysis.expressions import Expr, cast
from snaplight.analysis.windows import BYTES
from snaplight.graph import quantized
from snaplight.graph.onnx_import.node import Node, constant, dtype_of, is_constant, shape_of
from snaplight.graph.onnx_import.windows import WINDOWS, with_explicit_pads
from snaplight.graph.quantized import Window
from snaplight.graph.tensors import array_of

# Between 2 ** 23 and 2 ** 24 a float32 has no fraction, so adding this rounds half to even without a maths
# library. It has few digits because TVM prints only seven in OpenCL.
ROUNDER = 12_000_000


def emit(node: Node, name: str, define: Callable[..., te.Tensor], *operands: Any) -> relax.Expr:
    """A TE definition's result. An operand that is not a Relax value reaches `define` as it is."""
    return quantized.emit_as(node.builder, name, define, *operands)


def window_of(node: Node) -> Window:
    attrs = with_explicit_pads(node).attrs
    size = attrs.get("kernel_shape") or shape_of(node.input(1))[2:]
    strides, dilations = (attrs.get(name, [1] * len(size)) for name in ("strides", "dilations"))
    return Window(
        size, strides, attrs.get("pads", [0, 0] * len(size)), dilations, bool(attrs.get("ceil_mode"))
    )


def quantized_dtype(node: Node) -> str:
    """What a QuantizeLinear gives."""
    if node.input(2) is not None:
        return dtype_of(node.input(2))
    return onnx.helper.tensor_dtype_to_np_dtype(node.attrs.get("output_dtype") or onnx.TensorProto.UINT8).name


def conv_sums(node: Node, data: relax.Expr, weight: relax.Expr, *zeros: relax.Expr | None) -> relax.Expr:
    groups, given, wanted = node.attrs.get("group", 1), shape_of(data), shape_of(weight)
    if len(given) != len(wanted) or given[1] != wanted[1] * groups or wanted[0] % groups:
        raise ValueError(f"weights of shape {list(wanted)} do not fit an input of shape {list(given)}")
    zero_points = _zero(zeros[0], 1), _zero(zeros[1], wanted[0])
    return emit(node, "conv", quantized.conv, data, weight, *zero_points, window_of(node), groups)


def matmul_sums(node: Node, a: relax.Expr, b: relax.Expr, *zeros: relax.Expr | None) -> relax.Expr:
    """With Gemm's `transA` and `transB`, and MatMul's vectors and batches."""
    transposed, vectors = bool(node.attrs.get("transB")), [len(shape_of(one)) == 1 for one in (a, b)]
    a = node.builder.emit(op.permute_dims(a)) if node.attrs.get("transA") else a
    a = node.builder.emit(op.expand_dims(a, 0)) if vectors[0] else a
    b = node.builder.emit(op.expand_dims(b, 1)) if vectors[1] else b
    (rows, depth), (inner, columns) = shape_of(a)[-2:], shape_of(b)[-2:][:: -1 if transposed else 1]
    if depth != inner:
        raise ValueError(f"rows of {depth} cannot multiply columns of {inner}")
    (a, a_zero), (b, b_zero) = _centred(node, a, zeros[0], rows), _centred(node, b, zeros[1], columns)
    sums = emit(node, "matmul", quantized.matmul, a, b, a_zero, b_zero, transposed)
    added = [axis for axis, is_vector in zip((-2, -1), vectors, strict=True) if is_vector]
    return node.builder.emit(op.squeeze(sums, added)) if added else sums


def _centred(node: Node, matrix: relax.Expr, zero: relax.Expr | None, count: int) -> tuple[relax.Expr, Any]:
    """Zero points that differ between the matrices of a batch are subtracted beforehand."""
    if zero is None or np.prod(shape_of(zero)[:-2]) == 1:
        return matrix, _zero(zero, count)
    return node.builder.emit(op.subtract(op.astype(matrix, "int32"), op.astype(zero, "int32"))), 0


def _zero(zero: relax.Expr | None, count: int) -> Any:
    """A number where it can be one, which spares the kernel a tensor."""
    if zero is None:
        return 0
    if (size := np.prod(shape_of(zero), dtype=int)) not in (1, count):
        raise ValueError(f"it has {size} zero points where {count} are needed")
    values = set(array_of(zero).ravel().tolist()) if is_constant(zero) else set()
    return values.pop() if len(values) == 1 else zero


def _affine(node: Node, name: str, combine: Callable[[Expr, Expr, Expr], Expr]) -> relax.Expr:
    """`combine(element, scale, zero point)`, with parameters for the tensor, an axis or blocks along it."""
    shape, given, block = shape_of(node.input(0)), shape_of(node.input(1)), node.attrs.get("block_size", 0)
    axis = node.attrs.get("axis", 1) % max(len(shape), 1)
    if np.prod(given) > 1:
        blocks = tuple(-(-n // block) if block and own == axis else n for own, n in enumerate(shape))
        if given != (blocks if block else shape[axis : axis + 1]):
            raise ValueError(f"scales of shape {list(given)} do not fit axis {axis} of {list(shape)}")

    def parameter(tensor: te.Tensor, at: tuple[Expr, ...]) -> Expr:
        if all(extent == 1 for extent in map(int, tensor.shape)):
            return tensor(*[0] * len(tensor.shape))
        return tensor(*at[:axis], at[axis] // block, *at[axis + 1 :]) if block else tensor(at[axis])

    def define(x: te.Tensor, scale: te.Tensor, zero: te.Tensor | int) -> te.Tensor:
        def element(*at: Expr) -> Expr:
            offset = (
                tirx.const(zero, "int32") if isinstance(zero, int) else cast(parameter(zero, at), "int32")
            )
            return combine(x(*at), cast(parameter(scale, at), "float32"), offset)

        return te.compute(x.shape, element, name)

    return emit(node, name, define, *node.inputs[:2], _zero(node.input(2), np.prod(given, dtype=int)))


def quantize_linear(node: Node) -> relax.Expr:
    if (dtype := quantized_dtype(node)) not in (*BYTES, "int16", "uint16"):
        raise ValueError(f"quantising to {dtype} is not supported")
    limits, scales = np.iinfo(dtype), node.input(1)
    # A power of two makes ties common. OpenCL's division may break them, but its product is exact.
    inverted = is_constant(scales) and bool((np.frexp(array_of(scales))[0] == 0.5).all())
    if inverted:
        node = node.with_inputs(
            node.input(0), constant(1 / array_of(scales).astype("float32")), node.input(2)
        )

    def combine(x: Expr, scale: Expr, zero: Expr) -> Expr:
        low, high = (cast(int(limit) - zero, "float32") for limit in (limits.min, limits.max))
        x = cast(x, "float32")
        steps = tirx.min(tirx.max(x * scale if inverted else x / scale, low), high)
        return cast(cast(steps + float(ROUNDER), "int32") + (zero - ROUNDER), dtype)

    return _affine(node, "quantize", combine)


def dequantize_linear(node: Node) -> relax.Expr:
    if "int" not in (given := dtype_of(node.input(0))):
        raise ValueError(f"dequantising {given} is not supported")
    wanted = node.attrs.get("output_dtype")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(wanted).name if wanted else dtype_of(node.input(1))
    return _affine(
        node,
        "dequantize",
        lambda x, scale, zero: cast(cast(cast(x, "int32") - zero, "float32") * scale, dtype),
    )


def _dynamic_quantize_linear(node: Node) -> relax.Expr:
    """TVM divides by zero where the input is all zeros."""
    x, bind = node.input(0), node.builder.emit
    zero, one, steps = (constant(np.array(value, "float32")) for value in (0, 1, 255))
    low, high = bind(op.minimum(op.min(x), zero)), bind(op.maximum(op.max(x), zero))
    scale = bind(op.where(op.equal(low, high), one, op.divide(op.subtract(high, low), steps)))
    point = quantize_linear(node.with_inputs(bind(op.negative(low)), scale))
    return relax.Tuple([quantize_linear(node.with_inputs(x, scale, point)), scale, point])


def _max_pool(node: Node) -> relax.Expr:
    if dtype_of(node.input(0)) not in BYTES:
        return WINDOWS["MaxPool"](node)
    return emit(node, "max_pool", quantized.max_pool, node.input(0), window_of(node))


INTEGER_CONVERTERS: dict[str, Callable[[Node], relax.Expr]] = {
    "ConvInteger": lambda node: conv_sums(node, *map(node.input, range(4))),
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": _dynamic_quantize_linear,
    "MatMulInteger": lambda node: matmul_sums(node, *map(node.input, range(4))),
    "MaxPool": _max_pool,
    "QuantizeLinear": quantize_linear,
}
