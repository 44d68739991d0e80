"""Groups a region's stages into kernels, and gives each stored tensor a layout.

One pass in order. A stage joins the last kernel that it reads from if it reads that kernel point by point.
Otherwise it floats, to be inlined into its readers, or it starts a kernel. A reduction always starts one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tvm import ir

from snaplight.analysis.expressions import (
    Buffer,
    Expr,
    analyzer_for,
    dtype_of,
    flatten,
    load,
    new_buffer,
    rewrite,
    shape_of,
    simplify_indices,
    unflatten,
    variables,
)
from snaplight.analysis.extents import is_symbolic
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, Stage, axes_for, extents_of, vars_of, volume
from snaplight.analysis.transforms import MOST_TEXELS
from snaplight.graph.concats import find_concat, read_in_place
from snaplight.graph.contractions import Contraction, find_contraction, is_product_of_loads, weight_layout
from snaplight.graph.groups import Kernel
from snaplight.graph.layouts import Layout
from snaplight.graph.movements import (
    MOST_CHOICES,
    gathers_rows,
    is_movement,
    regroups_rows,
    texel_dimension,
    transposed_axes,
)
from snaplight.graph.region import Region, is_too_large, like_buffer, readers_of

MOST_MEMBERS = 32  # of a kernel; OpenCL devices allow 64 written images or more


def fuse(
    region: Region, most_arguments: int, fuse_outputs: bool
) -> tuple[list[Kernel], dict[Buffer, Layout]]:
    """The kernels in order, with only the members that are stored, and the layouts of those."""
    fuser = _Fuser(region, most_arguments, fuse_outputs)
    for stage in region.stages:
        fuser.add(stage)
    read_in_place(fuser.kernels, fuser.fused_placements)
    needed, kernels = set(region.outputs), []
    for kernel in reversed(fuser.kernels):
        kernel.members = {buffer: stage for buffer, stage in kernel.members.items() if buffer in needed}
        if kernel.members:
            needed.update(kernel.sources)
            kernels.append(kernel)
    stored = (buffer for kernel in kernels for buffer in kernel.members)
    return kernels[::-1], {buffer: fuser.layout_of(buffer) for buffer in (*region.inputs, *stored)}


class _Fuser:
    def __init__(self, region: Region, most_arguments: int, fuse_outputs: bool) -> None:
        self.region, self.most_arguments, self.fuse_outputs = region, most_arguments, fuse_outputs
        self.readers = readers_of(region.stages)
        self.kernels: list[Kernel] = []
        self.home: dict[Buffer, Kernel] = {}  # the last kernel that writes each buffer
        self.floating: dict[Buffer, Stage] = {}
        self.inner: list[Stage] = []  # waiting for the kernel that uses them
        self.concats: dict[Buffer, Layout] = {}
        self.fused_placements: list[Stage] = []
        self.conversions: dict[tuple[Buffer, Layout], Buffer] = {}

    def layout_of(self, buffer: Buffer) -> Layout:
        if buffer in self.concats:
            return self.concats[buffer]
        if buffer in self.home and buffer not in self.region.outputs:
            return self.home[buffer].layout
        return Layout.activation(shape_of(buffer), None)

    def add(self, stage: Stage) -> None:
        if stage.buffer in self.region.inner:
            self.inner.append(self._reading_texels(stage))
        elif stage.fold:
            self._add_reduction(stage)
        elif self.inner:
            stage = self._with_floating_inlined(stage)
            self._start(stage).inner, self.inner = self.inner, []
        elif stage.buffer in self.region.caches:
            self._add_append(stage)
        elif not self._add_concat(stage):
            self._add_pointwise(stage)

    def _add_pointwise(self, stage: Stage) -> None:
        is_term = self._is_cheap_term(stage)
        stage = self._with_floating_inlined(stage)
        must_store = stage.buffer in self.region.outputs or stage.buffer in self.concats
        if not must_store and (is_term or is_movement(stage.value)):
            self.floating[stage.buffer] = stage
        elif self._join(stage) or self._join_transposed(stage) or self._join_reshaped(stage):
            pass
        elif not must_store and len(self.readers[stage.buffer]) <= self._most_repeats(stage):
            self.floating[stage.buffer] = stage
        elif stage.buffer in self.concats:
            self._start(stage, Layout.activation(stage.shape, self.concats[stage.buffer].channels))
        else:
            self._start(stage)

    def _is_cheap_term(self, stage: Stage) -> bool:
        """A temporary of one tensor that is only reduced, such as squares. Stored, it would be float32."""
        readers = self.readers.get(stage.buffer, [])
        is_temporary = stage.buffer not in self.region.declared
        return is_temporary and len(stage.sources) == len(readers) == 1 and readers[0].fold is not None

    def _most_repeats(self, stage: Stage) -> int:
        """An operator's own temporary, such as a softmax's exponentials, is cheaper twice than stored."""
        return 1 if stage.buffer in self.region.declared else 2

    def _add_append(self, stage: Stage) -> None:
        """A cache's layout depends on nothing else in the model, so that several plans can share it."""
        last = len(stage.axes) - 1
        is_packed = last != self.region.caches[stage.buffer].axis and not is_symbolic(stage.shape[last])
        channels = last if is_packed and dtype_of(stage.buffer) == "float32" else None
        self.concats[stage.buffer] = Layout.activation(shape_of(stage.buffer), channels)
        self._add_pointwise(stage)

    def _add_concat(self, stage: Stage) -> bool:
        """Have each part written straight to its place, where that takes whole texels."""
        if not (concat := find_concat(stage)):
            return False
        concat = concat.rejoining(self.floating)
        channels = next(
            (axis for axis in map(self._channels, concat.parts.values()) if axis is not None), None
        )
        is_ragged = channels == concat.axis and any(start % LANES for start in concat.parts)
        # A channel shuffle is a gather anyway, and can as well gather from the parts.
        is_shuffled = channels == concat.axis and all(
            len(one.axes) > len(stage.axes) and not one.fold for one in self.readers[stage.buffer]
        )
        # No kernel makes these parts, as in a rotary embedding's halves, so each would need a launch.
        is_unmade = self.home.keys().isdisjoint(concat.parts.values())
        if (is_ragged or is_shuffled or is_unmade) and len(stage.sources) <= min(
            MOST_CHOICES, self.most_arguments - 1
        ):
            return False
        self.concats[stage.buffer] = layout = Layout.activation(stage.shape, None if is_ragged else channels)
        for placement in concat.placements(stage.buffer):
            self._add_pointwise(placement)
            part = placement.value.source
            maker = None if part in self.concats else self.home.get(part)
            if maker and stage.buffer in maker.members and layout.channels == concat.axis:
                self.fused_placements.append(placement)
        return True

    def _add_reduction(self, stage: Stage) -> None:
        if contraction := None if self.inner else find_contraction(stage, self.region.weights):
            layout = Layout.activation(stage.shape, contraction.feature_axis)
            data = self._texels(contraction.data, contraction.data_axis, contraction.is_pointwise)
            stage = replace(stage, value=data * self._weight(contraction))
        else:
            stage = self._reading_texels(stage)
            channels = self.region.texel_axes[stage.buffer] if self.inner else self._inherited_channels(stage)
            layout, terms = Layout.activation(stage.shape, channels), volume(stage.reduce_axes)
            if terms > MOST_TEXELS and not self.inner:  # a long sum may outgrow float16, and is small
                self.region.declared.pop(stage.buffer, None)
        total = replace(stage, buffer=like_buffer(stage.buffer, "sum"))
        kernel = self._start(
            Stage.filling(stage.buffer, stage.axes, load(total.buffer, vars_of(stage.axes))), layout
        )
        kernel.reduction, kernel.contraction = total, contraction
        kernel.inner, self.inner = self.inner, []

    def _reading_texels(self, stage: Stage) -> Stage:
        wanted = self.region.texel_axes

        def read(at: ir.TensorLoad) -> Expr:
            return self._texels(at, wanted[at.source]) if at.source in wanted else at

        return self._with_floating_inlined(replace(stage, value=rewrite(stage.value, ir.TensorLoad, read)))

    def _start(self, stage: Stage, layout: Layout | None = None) -> Kernel:
        layout = layout or Layout.activation(stage.shape, self._inherited_channels(stage))
        kernel = Kernel(
            len(self.kernels), stage.buffer.name, layout, stage.axes, members={stage.buffer: stage}
        )
        self.kernels.append(kernel)
        self.home[stage.buffer] = kernel
        self.floating.pop(stage.buffer, None)
        return kernel

    def _last_read(self, stage: Stage) -> tuple[Kernel | None, list[ir.TensorLoad]]:
        """The last kernel that the stage reads from, and those reads."""
        homes = (self.home[source] for source in stage.sources if source in self.home)
        kernel = max(homes, key=lambda one: one.number, default=None)
        return kernel, [at for at in stage.loads if kernel and self.home.get(at.source) is kernel]

    def _join_transposed(self, stage: Stage) -> bool:
        """Join in the kernel's own order of axes, as between the convs of a model exported from NHWC."""
        _, reads = self._last_read(stage)
        axes = transposed_axes(reads[0], stage) if reads and stage.buffer not in self.concats else None
        if axes is None or axes == stage.axes:
            return False
        if stage.buffer in self.region.outputs:
            return self._join(replace(stage, axes=axes))
        return self._join_as_twin(stage, axes, stage.value, vars_of(axes))

    def _join_reshaped(self, stage: Stage) -> bool:
        """Join in the kernel's own shape, as after a Gemm whose rows were a batch of sequences."""
        _, reads = self._last_read(stage)
        if not reads or stage.buffer in self.concats or stage.buffer in self.region.outputs:
            return False
        at = reads[0]
        if not all(
            shape_of(one.source) == shape_of(at.source) and regroups_rows(one, stage) for one in reads
        ):
            return False
        axes = axes_for(shape_of(at.source))
        *rows, last = vars_of(axes)
        point = [*unflatten(flatten(rows, shape_of(at.source)[:-1]), stage.shape[:-1]), last]
        own = {one: load(one.source, vars_of(axes)) for one in reads}
        value = rewrite(stage.value, ir.TensorLoad, lambda one: own.get(one, one))
        return self._join_as_twin(stage, axes, replace(stage, value=value).value_at(point), at.indices)

    def _join_as_twin(
        self, stage: Stage, axes: tuple[Axis, ...], value: Expr, indices: Sequence[Expr]
    ) -> bool:
        """The stage's values are stored over other axes, and its readers find them at `indices`."""
        twin = new_buffer(stage.buffer.name, [axis.extent for axis in axes], dtype_of(stage.buffer))
        if not self._join(Stage.filling(twin, axes, value)):
            return False
        if stage.buffer in self.region.declared:
            self.region.declared[twin] = self.region.declared[stage.buffer]
        self.floating[stage.buffer] = replace(stage, value=load(twin, indices))
        return True

    def _join(self, stage: Stage) -> bool:
        kernel, reads = self._last_read(stage)
        if not kernel or (stage.buffer in self.region.outputs and not self.fuse_outputs):
            return False
        if any(at.source in self.concats or not stage.is_own_point(at.source, at.indices) for at in reads):
            return False
        place = self.concats.get(stage.buffer)
        if stage.buffer in kernel.members or (place and place.channels not in (None, kernel.layout.channels)):
            return False
        stage = stage.inlining({at.source: kernel.members[at.source] for at in reads})
        arguments = len(self.region.stored_as([*kernel.sources, *stage.sources, *kernel.members])) + 1
        if arguments > self.most_arguments or len(kernel.members) >= MOST_MEMBERS or is_too_large(stage):
            return False
        kernel.members[stage.buffer] = stage
        self.home[stage.buffer] = max(kernel, self.home.get(stage.buffer, kernel), key=lambda one: one.number)
        return True

    def _with_floating_inlined(self, stage: Stage) -> Stage:
        producers = [self.floating[source] for source in stage.sources if source in self.floating]
        points = volume(stage.axes + stage.reduce_axes)
        for producer in producers:
            # Allow for padding, but do not compute a value again for each of many readers.
            if points > 2 * volume(producer.axes) and not is_movement(producer.value):
                self._start(producer)
        inlined = stage.inlining(self.floating)
        if not stage.fold:
            analyzer = analyzer_for(extents_of(stage.axes))
            inlined = replace(inlined, value=simplify_indices(inlined.value, analyzer))
        if producers and (is_too_large(inlined) or len(inlined.sources) >= self.most_arguments):
            for source in stage.sources:
                if source in self.floating:
                    self._start(self.floating[source])
            return stage
        return inlined

    def _channels(self, buffer: Buffer) -> int | None:
        if buffer in self.floating:
            return self._inherited_channels(self.floating[buffer])
        return self.layout_of(buffer).channels

    def _inherited_channels(self, stage: Stage) -> int | None:
        """The axis of `stage` that walks the lanes of the largest packed tensor that it reads."""
        for at in sorted(stage.loads, key=lambda at: -int(math.prod(shape_of(at.source)))):
            if (channels := self.layout_of(at.source).channels) is not None:
                if shape_of(at.source) == stage.shape and stage.shape[channels] == 1:
                    return channels
                names = variables(at.indices[channels])
                if axes := [n for n, axis in enumerate(stage.axes) if axis.var in names]:
                    return None if is_symbolic(stage.shape[axes[-1]]) else axes[-1]
        is_texels = stage.axes and not stage.shape[-1] % LANES and dtype_of(stage.buffer) == "float32"
        return len(stage.axes) - 1 if is_texels and gathers_rows(stage) else None

    def _texels(self, at: ir.TensorLoad, axis: int, may_scale: bool = False) -> Expr:
        """`at` as reads of whole texels along `axis`. Moves, and perhaps a scale, are done as it is read."""
        if (producer := self.floating.get(at.source)) is None:
            return load(self._packed(at.source, axis), at.indices)
        dimensions = [texel_dimension(one, producer, axis) for one in producer.loads]
        is_scaled = may_scale and is_product_of_loads(producer.value)
        if None in dimensions or not dimensions or not (is_scaled or is_movement(producer.value)):
            self._start(producer, Layout.activation(producer.shape, axis))
            return at
        wanted = {one.source: dimension for one, dimension in zip(producer.loads, dimensions, strict=True)}
        packed = {source: self._packed(source, dimension) for source, dimension in wanted.items()}
        return producer.substituting(packed).value_at(at.indices)

    def _weight(self, contraction: Contraction) -> Expr:
        at = contraction.weight
        if contraction.has_constant_weight:
            return at
        return load(self._converted(at.source, weight_layout(contraction)), at.indices)

    def _packed(self, buffer: Buffer, axis: int | None) -> Buffer:
        layout = Layout.activation(shape_of(buffer), axis)
        kernel = self.home.get(buffer)
        if kernel and kernel.layout.channels is None and buffer not in self.concats:
            kernel.layout = layout  # it had no reason to prefer one
        return buffer if self.layout_of(buffer) == layout else self._converted(buffer, layout)

    def _converted(self, buffer: Buffer, layout: Layout) -> Buffer:
        if (buffer, layout) not in self.conversions:
            self.conversions[buffer, layout] = copy = like_buffer(buffer, "pack")
            self.region.declared[copy] = self.region.declared.get(buffer, dtype_of(buffer))
            self._start(Stage.copy(buffer, copy).inlining(self.floating), layout)
        return self.conversions[buffer, layout]
