"""Restates kernels over blocks of four channels, (batch, blocks, positions..., 4), as `vrmpy` reads them.

The spare channels of a last block hold any value. Constant weights are zero there.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from tvm import ir, tirx

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    analyzer_for,
    dtype_of,
    load,
    new_buffer,
    rewrite,
    shape_of,
    simplify_indices,
    substitute,
    variables,
)
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Stage, axes_for, extents_of, vars_of, volume
from snaplight.analysis.windows import BYTES, IntegerProduct
from snaplight.graph.hexagon.chains import Chain
from snaplight.graph.hexagon.weights import constant_factor, product_of, with_packed_weights
from snaplight.graph.layouts import Layout
from snaplight.graph.packed import PackedKernel
from snaplight.graph.region import Region, readers_of
from snaplight.hexagon.instructions import WORDS

CHANNELS = 1  # the axis of an activation that is blocked, if it has positions after it
MOST_IDLE_LANES = 0.1  # as a share of the pixels


class Blocker:
    """Makes each tensor in one layout, and converts it where a reader wants the other."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._kernels: list[PackedKernel] = []
        self._blocked: dict[tuple[Buffer, int], Buffer] = {}
        self._only_blocked: set[Buffer] = set()

    def pack(self, chains: Sequence[Chain]) -> list[PackedKernel]:
        readers = readers_of(chains)
        done = set()
        for chain in chains:
            reader, *others = readers.get(chain.result.buffer) or [chain]
            is_only_output = not others and reader.is_copy and reader.result.buffer in self._region.outputs
            output = reader.result.buffer if is_only_output else None
            if chain.result.buffer not in done:
                done.add(self._add(chain, output))
        return self._kernels

    def _add(self, chain: Chain, output: Buffer | None) -> Buffer:
        """Returns what it wrote: `output`, the only copy made of its result, if that needs no conversion."""
        if chain.is_copy and chain.result.value.source in self._only_blocked:
            self._unpack(chain.result.value.source, chain.result.buffer)
            return chain.result.buffer
        product = product_of(chain.reduction, chain.result)
        summed, result = self._summed_channels(product), self._result_channels(chain, product)
        if product and output is not None and _stores_either_layout(product):
            result = None
        if result is None and output is not None:
            chain = replace(chain, result=replace(chain.result, buffer=output))
        written = chain.result.buffer
        chain, is_real = self._restated(chain, result, summed)
        reduction, stage = with_packed_weights(chain.reduction, chain.result, is_real, self._region)
        self._kernels.append(PackedKernel(chain.name, reduction, (stage,), "other"))
        return written

    def _summed_channels(self, product: IntegerProduct | None) -> Axis | None:
        """The axis that a conv or matmul sums over four at a time."""
        if not product or len(product.channels) != 1:
            return None
        (channel,) = product.channels
        if channel.extent % LANES == 0:
            return channel
        weight = constant_factor(product, self._region)
        data = next(one.element for one in product.operands if one is not weight)
        return channel if weight and _dimension(data, channel) is not None else None

    def _result_channels(self, chain: Chain, product: IntegerProduct | None) -> Axis | None:
        """The result's channels, if it is best made in blocks."""
        result = chain.result
        if len(result.axes) <= CHANNELS + 1 or dtype_of(result.buffer) not in BYTES:
            return None
        if result.buffer in self._region.outputs:
            return None
        axis, constants = result.axes[CHANNELS], self._region.constants
        varying = [
            at for at in chain.loads if axis.var in variables([one for one in at.indices if not _reads(one)])
        ]
        if product and product.channels:
            is_conv = _dimension(product.operands[0].element, product.channels[-1]) == CHANNELS
            is_paddable = all(at.source in constants and _dimension(at, axis) is not None for at in varying)
            is_feature = axis in product.own(product.operands[1])
            return axis if is_conv and is_feature and (is_paddable or axis.extent % LANES == 0) else None
        tensors = [at for at in varying if at.source not in constants]
        if not tensors or not all(_dimension(at, axis) is not None for at in varying):
            return None
        if not all(_dimension(at, axis) == CHANNELS and _is_blockable(at.source) for at in tensors):
            return None
        is_blocked = any(at.source in self._only_blocked for at in tensors)
        if chain.reduction:
            return axis if is_blocked or math.prod(result.shape[CHANNELS + 1 :]) > 1 else None
        is_pointwise = all(
            at.source not in constants and result.is_own_point(at.source, at.indices) for at in varying
        )
        return axis if is_blocked and is_pointwise else None

    def _restated(self, chain: Chain, result: Axis | None, summed: Axis | None) -> tuple[Chain, Expr | None]:
        """Also returns the test for a summed channel that is not a spare one."""
        parts = {
            axis: (Axis.new("block", math.ceil(axis.extent / LANES)), Axis.new("part", LANES))
            for axis in filter(None, (result, summed))
        }
        values = {axis.var: block.var * LANES + part.var for axis, (block, part) in parts.items()}
        analyzer = analyzer_for(extents_of(one for pair in parts.values() for one in pair))
        axes = _split(chain.result.axes, parts)
        total = chain.reduction and new_buffer(
            "sum", [axis.extent for axis in axes], dtype_of(chain.reduction.buffer)
        )

        def restate(value: Expr) -> Expr:
            def read(at: ir.TensorLoad) -> Expr:
                is_total = chain.reduction and at.source.same_as(chain.reduction.buffer)
                return load(total, vars_of(axes)) if is_total else self._read(at, list(parts))

            return simplify_indices(substitute(rewrite(value, ir.TensorLoad, read), values), analyzer)

        reduction, buffer = chain.reduction, chain.result.buffer
        if reduction and reduction.fold:
            fold = replace(reduction.fold, axes=_split(reduction.fold.axes, parts))
            reduction = Stage.filling(total, axes, restate(reduction.value), fold)
        value = restate(chain.result.value)
        if result:
            self._only_blocked.add(buffer)
            buffer = self._new_blocked(buffer, CHANNELS)
        is_real = values[summed.var] < summed.extent if summed and summed.extent % LANES else None
        return Chain(chain.name, reduction, Stage.filling(buffer, axes, value)), is_real

    def _read(self, at: ir.TensorLoad, split: Sequence[Axis]) -> Expr:
        source, shape = at.source, shape_of(at.source)
        dimensions = [n for axis in split if (n := _dimension(at, axis)) is not None]
        if source in self._region.constants:
            padding = [(0, -extent % LANES * (n in dimensions)) for n, extent in enumerate(shape)]
            if any(after for _, after in padding):
                source = self._region.add_constant(np.pad(self._region.constants[source], padding), source)
            return load(source, at.indices)
        is_activation = dimensions == [CHANNELS] and _is_blockable(source)
        ragged = [n for n in dimensions if shape[n] % LANES]
        if not is_activation and not ragged:
            return load(self._plain(source), at.indices)
        (dimension,) = ragged or dimensions
        return load(self._in_blocks(source, dimension), _layout(source, dimension).to_physical(at.indices))

    def _plain(self, tensor: Buffer) -> Buffer:
        if tensor in self._only_blocked:
            self._only_blocked.remove(tensor)
            self._unpack(tensor, tensor)
        return tensor

    def _unpack(self, tensor: Buffer, to: Buffer) -> None:
        axes = axes_for(shape_of(tensor))
        value = load(self._blocked[tensor, CHANNELS], _layout(tensor, CHANNELS).to_physical(vars_of(axes)))
        self._convert("unpack", Stage.filling(to, axes, value))

    def _in_blocks(self, tensor: Buffer, dimension: int) -> Buffer:
        if (tensor, dimension) not in self._blocked:
            layout = _layout(self._plain(tensor), dimension)
            axes = axes_for(layout.physical_shape)
            point = layout.to_logical(vars_of(axes))
            value, is_real = load(tensor, point), layout.holds(point)
            if is_real is not None:
                value = tirx.if_then_else(is_real, value, tirx.const(0, dtype_of(tensor)))
            self._convert("pack", Stage.filling(self._new_blocked(tensor, dimension), axes, value))
        return self._blocked[tensor, dimension]

    def _new_blocked(self, tensor: Buffer, dimension: int) -> Buffer:
        shape = _layout(tensor, dimension).physical_shape
        self._blocked[tensor, dimension] = new_buffer(tensor.name, shape, dtype_of(tensor))
        return self._blocked[tensor, dimension]

    def _convert(self, name: str, stage: Stage) -> None:
        self._kernels.append(PackedKernel(name, None, (stage,), "conversion"))


def _layout(tensor: Buffer, dimension: int) -> Layout:
    return Layout(shape_of(tensor), tuple(range(len(tensor.shape))), (dimension,))


def _stores_either_layout(product: IntegerProduct) -> bool:
    """A pointwise conv does, if it has so many pixels that they will be what its vectors hold."""
    data = product.operands[0]
    return not data.windows and -(pixels := volume(product.own(data))) % WORDS <= MOST_IDLE_LANES * pixels


def _is_blockable(tensor: Buffer) -> bool:
    return len(tensor.shape) > CHANNELS + 1 and dtype_of(tensor) in BYTES


def _reads(position: Expr) -> bool:
    return any(map(tirx.is_buffer_var, variables(position)))


def _dimension(at: ir.TensorLoad, axis: Axis) -> int | None:
    """The one dimension that the axis indexes, if it does so by itself and from end to end."""
    uses = [n for n, one in enumerate(at.indices) if axis.var in variables(one) and not _reads(one)]
    is_whole = len(uses) == 1 and at.indices[uses[0]].same_as(axis.var)
    return uses[0] if is_whole and shape_of(at.source)[uses[0]] == axis.extent else None


def _split(axes: Sequence[Axis], parts: Mapping[Axis, tuple[Axis, Axis]]) -> tuple[Axis, ...]:
    """Blocks take their axis's place, and their parts go last."""
    blocks = (parts[axis][0] if axis in parts else axis for axis in axes)
    return (*blocks, *(parts[axis][1] for axis in axes if axis in parts))
