"""Restates kernels over the layouts and dtypes in which their tensors are stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from tvm import ir, tirx
from tvm.sym import Analyzer

from snaplight.analysis.expressions import (
    COMPARISONS,
    Buffer,
    Expr,
    Var,
    analyzer_for,
    cast,
    dimension_of,
    dtype_of,
    load,
    loads,
    new_buffer,
    rewrite,
    shape_of,
    substitute,
    variables,
)
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Fold, Stage, axes_for, extents_of, moving, vars_of
from snaplight.graph.contractions import Contraction, weight_layout
from snaplight.graph.groups import Kernel
from snaplight.graph.half_terms import in_float16
from snaplight.graph.layouts import Layout
from snaplight.graph.options import Options
from snaplight.graph.packed import Kind, PackedKernel
from snaplight.graph.precision import suits_float16
from snaplight.graph.region import Region


class Packer:
    """Packs kernels one by one. Each stored tensor, and each layout of a constant, gets one buffer."""

    def __init__(
        self, region: Region, layouts: Mapping[Buffer, Layout], options: Options, image_side: int
    ) -> None:
        self._region, self._layouts, self._options, self._image_side = region, layouts, options, image_side
        self._unstored: dict[Buffer, Expr] = {}  # what stands for each reduction's result in its kernel
        self._buffers: dict[tuple[Buffer, Layout], Buffer] = {}
        self.constants: dict[Buffer, np.ndarray] = {}

    def stored(self, tensor: Buffer, layout: Layout | None = None) -> Buffer:
        layout = layout or self._layouts[tensor]
        if (tensor, layout) not in self._buffers:
            buffer = new_buffer(tensor.name, self._stored_shape(tensor, layout), self._storage_dtype(tensor))
            self._buffers[tensor, layout] = buffer
            if tensor in self._region.constants:
                self.constants[buffer] = layout.pack(self._region.constants[tensor], dtype_of(buffer))
        return self._buffers[tensor, layout]

    def pack(self, kernel: Kernel) -> PackedKernel:
        axes = axes_for(kernel.layout.physical_shape)
        point = kernel.layout.to_logical(vars_of(axes))
        inner = tuple(self._inner(kernel, stage, axes, point) for stage in kernel.inner)
        reduction = self._reduction(kernel, kernel.reduction, axes, point) if kernel.reduction else None
        outputs = tuple(self._output(kernel, stage, axes, point) for stage in kernel.members.values())
        return PackedKernel(kernel.name, reduction, outputs, self._kind(kernel), inner)

    def _stored_shape(self, tensor: Buffer, layout: Layout) -> Sequence[int]:
        """The model's own tensors are compact. The others have room for their bounds."""
        if tensor in self._region.inputs or tensor in self._region.outputs:
            return layout.physical_shape
        shape = list(map(int, layout.shape))
        if cache := self._region.caches.get(tensor):
            shape[cache.axis] = cache.capacity
        return replace(layout, shape=tuple(shape)).physical_shape

    def _kind(self, kernel: Kernel) -> Kind:
        """A conversion only copies a model input or output to another layout. A row maps one vector."""
        if contraction := kernel.contraction:
            if not contraction.channel:
                return "depthwise"
            return "pointwise" if contraction.is_pointwise else "other"
        first, *others = kernel.members.values()
        is_copy = not (kernel.reduction or kernel.inner or others) and isinstance(first.value, ir.TensorLoad)
        is_at_edge = first.buffer in self._region.outputs or self._region.inputs.keys() & first.sources
        if is_copy and is_at_edge:
            return "conversion"
        is_private = first.buffer not in self._region.outputs and not kernel.reduction
        return "row" if is_private and len(moving(kernel.axes)) == 1 else "other"

    def _inner(self, kernel: Kernel, stage: Stage, axes: tuple[Axis, ...], point: list[Expr]) -> Stage:
        """The kernel's axes become physical ones. Others, such as attention's keys, stay."""
        assert stage.fold
        values = dict(zip(kernel.axes, point, strict=True))
        absent = variables([values[axis] for axis in moving(kernel.axes) if axis not in stage.axes])
        summed = variables([values[axis] for axis in stage.reduce_axes if axis in values])
        spatial = [
            *(one for one in axes if one.var not in absent),
            *(one for one in stage.axes if one not in values),
        ]
        folded = [
            *(one for one in axes if one.var in summed),
            *(one for one in stage.reduce_axes if one not in values),
        ]
        lanes = axes[-1].var if kernel.layout.blocked and axes[-1] in spatial + folded else None
        term = substitute(stage.value, dict(zip(vars_of(kernel.axes), point, strict=True)))
        term = self._expression(term, lanes, analyzer_for(extents_of(spatial + folded)), {})
        if lanes is not None and (real := kernel.layout.holds(point)) is not None:
            choose = tirx.Select if _reads_whole_texels(term, axes) else tirx.if_then_else
            term = choose(real, term, stage.fold.identity)
        return self._folding(stage, spatial, term, replace(stage.fold, axes=tuple(folded)))

    def _folding(self, logical: Stage, axes: Sequence[Axis], term: Expr, fold: Fold) -> Stage:
        buffer = new_buffer("sum", [axis.extent for axis in axes], dtype_of(term))
        self._unstored[logical.buffer] = cast(load(buffer, vars_of(axes)), dtype_of(logical.buffer))
        return Stage.filling(buffer, axes, term, fold)

    def _reduction(self, kernel: Kernel, stage: Stage, axes: tuple[Axis, ...], point: list[Expr]) -> Stage:
        assert stage.fold
        contraction, layout = kernel.contraction, kernel.layout
        values: dict[Var, Expr] = dict(zip(vars_of(stage.axes), point, strict=True))
        summed = list(stage.fold.axes)
        # Pixels and taps get no range: simplifying with one would hide that a window slides.
        ranged = [axis for axis in axes if axis.var in variables([point[n] for n in layout.blocked])]
        ranged += [axis for axis in summed if axis.extent == 1]
        if kernel.inner:
            ranged = [*axes, *summed]
        if contraction and (channel := contraction.channel):
            texel = Axis.new("channel", -(-channel.extent // LANES))
            part = Axis.new("part", min(LANES, channel.extent))
            summed = [texel, *(axis for axis in summed if axis is not channel), part]
            values[channel.var] = texel.var * LANES + part.var
            ranged += [texel, part]
        weights = self._weight_layouts(contraction) if contraction else {}
        lanes, analyzer = axes[-1].var if layout.blocked else None, analyzer_for(extents_of(ranged))
        term = self._expression(
            substitute(stage.inlining(self._region.decoders).value, values), lanes, analyzer, weights
        )

        if contraction and (contraction.has_constant_weight or self._options.accumulate == "float16"):
            term = term if (half := in_float16(term)) is None else half
        identity = cast(stage.fold.identity, dtype_of(term))
        real = layout.holds(point)
        if real is not None and not contraction and not _reads_whole_texels(term, axes):
            term = tirx.if_then_else(real, term, identity)
        return self._folding(stage, axes, term, Fold(tuple(summed), stage.fold.combine, identity))

    def _weight_layouts(self, contraction: Contraction) -> dict[Buffer, Layout]:
        source = contraction.weight.source
        if not (decoder := self._region.decoders.get(source)):
            return {source: weight_layout(contraction).within(self._image_side)}
        feature = decoder.axes[dimension_of(contraction.weight, contraction.feature.var)].var
        scales = (
            at
            for at in decoder.loads
            if dtype_of(at) == "float32" and at.indices[-1:] and at.indices[-1].same_as(feature)
        )
        return {
            at.source: Layout.weight(shape_of(at.source), len(at.indices) - 1).within(self._image_side)
            for at in scales
        }

    def _output(self, kernel: Kernel, stage: Stage, axes: tuple[Axis, ...], point: list[Expr]) -> Stage:
        stage = stage.substituting(dict(zip(vars_of(stage.axes), point, strict=True)), axes)
        layout, buffer, value = self._layouts[stage.buffer], self.stored(stage.buffer), stage.value
        lanes, analyzer = axes[-1].var if kernel.layout.blocked else None, analyzer_for(extents_of(axes))
        value = cast(self._expression(value, lanes, analyzer, {}), dtype_of(buffer))
        indices = tuple(map(analyzer.simplify, layout.to_physical(stage.indices)))
        real = kernel.layout.holds(point)
        if real is not None and layout.blocked:
            # A select lets the four lanes share their reads, where a branch for each would not.
            choose = tirx.Select if _reads_whole_texels(value, axes) else tirx.if_then_else
            value, real = choose(real, value, tirx.const(0, dtype_of(buffer))), None
        return Stage(buffer, axes, indices, value, condition=real)

    def _expression(
        self, value: Expr, lanes: Var | None, analyzer: Analyzer, weights: Mapping[Buffer, Layout]
    ) -> Expr:
        def visit(node: Expr) -> Expr:
            if not isinstance(node, ir.TensorLoad):
                is_of_indices = dtype_of(node.a) == "int32" and not loads(node)
                return analyzer.simplify(_for_a_texel(node, lanes, analyzer)) if is_of_indices else node
            if node.source in self._unstored:
                return self._unstored[node.source]
            if node.source in self._region.constants:
                layout = weights.get(node.source) or _constant_layout(node, lanes)
            elif node.source in self._layouts:
                layout = self._layouts[node.source]
            else:
                return node
            indices = map(analyzer.simplify, layout.to_physical(list(node.indices)))
            return cast(load(self.stored(node.source, layout), indices), dtype_of(node))

        return rewrite(value, (ir.TensorLoad, *COMPARISONS), visit)

    def _storage_dtype(self, tensor: Buffer) -> str:
        """An operator's own temporaries, such as a norm's sum of squares, can be too large for float16."""
        region = self._region
        declared = region.declared.get(tensor)
        if declared is None or dtype_of(tensor) != "float32":
            return dtype_of(tensor)
        if tensor in region.inputs or tensor in region.outputs:
            return declared
        dtype, array = self._options.dtype or declared, region.constants.get(tensor)
        return "float32" if dtype == "float16" and array is not None and not suits_float16(array) else dtype


def _for_a_texel(test: Expr, lane: Var | None, analyzer: Analyzer) -> Expr:
    """Without the lane, if the answer changes only between texels. Each lane would branch and read anew."""
    if lane is None or lane not in variables(test) or isinstance(test, tirx.EQ | tirx.NE):
        return test
    slack = test.b - test.a if isinstance(test, tirx.LT | tirx.LE) else test.a - test.b
    texels = analyzer.simplify((slack - int(isinstance(test, tirx.LT | tirx.GT))) // LANES)
    return test if lane in variables(texels) else texels >= 0


def _constant_layout(at: ir.TensorLoad, lanes: Var | None) -> Layout:
    shape = shape_of(at.source)
    along = [n for n, position in enumerate(at.indices) if lanes is not None and lanes in variables(position)]
    if len(along) != 1 or dtype_of(at) != "float32" or is_symbolic(shape[along[0]]):
        return Layout.activation(shape, None)
    if along == [1] and len(shape) == 2 and loads(at.indices[0]):  # a table, of which a gather reads rows
        return Layout(shape, (0, 1), (1,))
    is_vector = sum(extent > 1 for extent in shape) <= 1
    return Layout.weight(shape, along[0]) if is_vector else Layout.activation(shape, along[0])


def _reads_whole_texels(value: Expr, axes: tuple[Axis, ...]) -> bool:
    """Whether padding lanes would read padding lanes, and so stay within their tensors."""
    lane = axes[-1].var
    return all(
        at.indices[-1].same_as(lane) and lane not in variables(list(at.indices[:-1]))
        for at in loads(value)
        if lane in variables(at)
    )
