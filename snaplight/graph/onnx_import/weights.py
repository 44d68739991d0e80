"""Converters for quantised weights among float activations. They stay integers, for kernels to decode."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx
from tvm.relax import op

from snaplight.analysis.expressions import cast
from snaplight.graph.onnx_import.node import Node, checked_axis, constant, dtype_of, shape_of
from snaplight.graph.onnx_import.products import matmul

UNPACKED = "unpacked"  # an attribute that the walk adds where it has widened 4-bit data
DECODING = {"Gather": (0,), "Gemm": (0, 1), "MatMul": (0, 1)}  # the inputs that kernels can decode
PASSING = ("Cast", "Identity", "Transpose")


def weights_to_keep(graph: onnx.GraphProto) -> set[str]:
    """The dequantised constants that only products and gathers read, if no activation is quantised."""
    constants = {one.name for one in graph.initializer}
    constants |= {name for node in graph.node if node.op_type == "Constant" for name in node.output}
    readers, candidates = defaultdict(list), []
    for node in graph.node:
        for index, name in enumerate(node.input):
            readers[name].append((node, index))
        if node.op_type.endswith(("QuantizeLinear", "DequantizeLinear")):
            if node.op_type != "DequantizeLinear" or not constants.issuperset(filter(None, node.input)):
                return set()
            candidates.extend(node.output)

    def is_decoded(name: str) -> bool:
        return bool(readers[name]) and all(
            all(map(is_decoded, node.output))
            if node.op_type in PASSING
            else index in DECODING.get(node.op_type, ())
            for node, index in readers[name]
        )

    return set(filter(is_decoded, candidates))


def dequantized_weight(node: Node) -> relax.Expr | None:
    """A DequantizeLinear of constants. None unless they are a matrix of bytes."""
    steps, scale, zero = _arrays(node, 0, 1, 2)
    if steps.ndim != 2 or steps.itemsize != 1 or "output_dtype" in node.attrs or scale.dtype.kind != "f":
        return None
    if block := node.attrs.get("block_size", 0):
        return _decoded(node, node.input(0), scale, zero, node.axis(1), block)
    channels = node.axis(1) if scale.size > 1 else 0
    shape = [-1, 1] if channels == 0 else [1, -1]
    zero = None if zero is None else zero.reshape(shape)
    return _decoded(node, node.input(0), scale.reshape(shape), zero, 1 - channels, steps.shape[1 - channels])


def matmul_n_bits(node: Node) -> relax.Expr:
    depth, features, block, bits = (node.attrs.get(name, 4) for name in ("K", "N", "block_size", "bits"))
    packed, scale, zero, groups = _arrays(node, 1, 2, 3, 4)
    if node.attrs.get("weight_prepacked"):
        raise ValueError("weights that are packed for one execution provider are not supported")
    if groups is not None and (groups[:depth] != np.arange(depth) // block).any():
        raise ValueError("reordered groups (g_idx) are not supported")
    scale = scale.reshape(features, -1)
    if zero is None:
        zero = np.array(1 << bits - 1)
    elif zero.dtype == np.uint8:
        zero = _unpacked(zero.reshape(features, -1), bits, scale.shape[1])
    else:
        zero = zero.reshape(scale.shape)
    steps = constant(_unpacked(packed.reshape(features, -1), bits, depth))
    product = matmul(node, node.input(0), op.permute_dims(_decoded(node, steps, scale, zero, 1, block)))
    return product if node.input(5) is None else op.add(product, node.input(5))


def gather_block_quantized(node: Node) -> relax.Expr:
    steps, scale, zero = _arrays(node, 0, 2, 3)
    indices, bits = node.input(1), node.attrs.get("bits", 4)
    axis, along = (
        checked_axis(node.attrs.get(name, usual), steps.ndim)
        for name, usual in (("gather_axis", 0), ("quantize_axis", 1))
    )
    if UNPACKED not in node.attrs:
        steps = _unpacked(steps, bits, steps.shape[-1] * 8 // bits)
        zero = np.array(1 << bits - 1) if zero is None else _unpacked(zero, bits, scale.shape[-1])
    block = node.attrs.get("block_size", 128) or steps.shape[along]
    rows = op.take(_decoded(node, constant(steps), scale, zero, along, block), indices, axis, mode="wrap")

    def element(at: tuple[Any, ...], rows: Any, indices: Any) -> Any:
        index, extent = indices(*at[axis : axis + indices.ndim]), steps.shape[axis]
        return tirx.if_then_else(
            tirx.all(index >= -extent, index < extent), rows(*at), tirx.const(0, rows.dtype)
        )

    rows = node.emit(rows)
    return node.compute("zero_outside", shape_of(rows), element, rows, indices)


def _arrays(node: Node, *indices: int) -> list[Any]:
    for index in indices:
        if node.input(index) is not None and node.array(index) is None:
            raise ValueError(f"input {index} must be a constant")
    return list(map(node.array, indices))


def _unpacked(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` fields along the last axis. The lowest bits of a byte come first."""
    if packed.dtype != np.uint8 or bits not in (2, 4, 8):
        raise ValueError(f"fields of {bits} bits in {packed.dtype} are not supported")
    if packed.shape[-1] * 8 < count * bits:
        raise ValueError(f"{packed.shape[-1]} bytes do not hold {count} fields of {bits} bits")
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.ascontiguousarray(np.stack(fields, -1).reshape(*packed.shape[:-1], -1)[..., :count])


def _decoded(
    node: Node, steps: relax.Expr, scale: np.ndarray, zero: np.ndarray | None, axis: int, group: int
) -> relax.Expr:
    """`(steps - zero) * scale`, where `group` neighbours along `axis` share a scale and a zero point."""
    shape = shape_of(steps)
    groups = [-(-extent // group) if own == axis else extent for own, extent in enumerate(shape)]
    if scale.ndim != len(shape) or scale.shape[axis] != groups[axis] or "int" not in dtype_of(steps):
        raise ValueError(f"scales of shape {list(scale.shape)} do not fit groups of {group} in {list(shape)}")

    def element(at: tuple[Any, ...], steps: Any, scale: Any, zero: Any) -> Any:
        shared, value = (*at[:axis], at[axis] // group, *at[axis + 1 :]), steps(*at).astype(scale.dtype)
        if isinstance(zero, float):
            return (value - tirx.const(zero, scale.dtype) if zero else value) * scale(*shared)
        return (value - cast(zero(*shared), str(scale.dtype))) * scale(*shared)

    def for_each_group(array: np.ndarray) -> relax.Expr:
        return constant(np.ascontiguousarray(np.broadcast_to(array, groups)))

    zero = np.array(0) if zero is None else zero
    offset = float(zero.flat[0]) if (zero == zero.flat[0]).all() else for_each_group(zero)
    return node.compute("dequantize", shape, element, steps, for_each_group(scale), offset)
