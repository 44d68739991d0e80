"""A kernel over stored tensors, and its PrimFunc."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import tirx

from snaplight.analysis.building import function_of, specialized
from snaplight.analysis.convolutions import TRAINED_WEIGHTS
from snaplight.analysis.expressions import (
    Buffer,
    Var,
    dtype_of,
    index,
    new_buffer,
)
from snaplight.analysis.extents import sizes_in
from snaplight.analysis.stages import Stage, vars_of

Kind = Literal["conversion", "depthwise", "pointwise", "row", "other"]


@dataclass(frozen=True)
class PackedKernel:
    name: str
    reduction: Stage | None
    outputs: tuple[Stage, ...]
    kind: Kind
    prologue: tuple[Stage, ...] = ()  # whose results are not stored

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.prologue, *filter(None, [self.reduction]), *self.outputs)

    @property
    def sources(self) -> list[Buffer]:
        own = {stage.buffer for stage in self.stages}
        return list(dict.fromkeys(one for stage in self.stages for one in stage.sources if one not in own))

    @functools.cached_property
    def sizes(self) -> list[Var]:
        """The scalar parameters that it needs."""
        axes = [axis for stage in self.stages for axis in stage.axes + stage.reduce_axes]
        tensors = [*self.sources, *(stage.buffer for stage in self.outputs)]
        parts = [[one.value, one.condition, one.indices] for one in self.stages]
        own = set(vars_of(axes))
        used = sizes_in([[index(axis.extent) for axis in axes], [one.shape for one in tensors], parts])
        return [size for size in used if size not in own]

    def function(self, params: Sequence[Buffer], scopes: Mapping[Buffer, str]) -> tirx.PrimFunc:
        """Its parameters are numbered, so that no name of the model's reaches the generated code."""
        results = {stage.buffer for stage in self.outputs}
        scoped = {
            one: new_buffer(f"{'out' if one in results else 'in'}{n}", one.shape, dtype_of(one), scopes[one])
            for n, one in enumerate(params)
            if tirx.is_buffer_var(one)
        }
        sizes = {size: tirx.Var(size.name, size.ty) for size in self.sizes}  # no two functions may share one
        stages = [stage.substituting(scoped) for stage in self.stages]
        # A block without a reduction is one launch. The rules for reductions read one condition a block.
        blocks = [[stage] for stage in stages] if self.reduction or self.prologue else [stages]
        own = [(scoped | sizes)[one] for one in params]
        func = function_of(own, {f"stage{n}": block for n, block in enumerate(blocks)})
        return specialized(func, sizes).with_attr(TRAINED_WEIGHTS, True)
