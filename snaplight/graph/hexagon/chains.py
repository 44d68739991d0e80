"""Groups a region's stages into kernels of one result each: at most one reduction, and what follows it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from tvm import ir
from tvm.sym import Analyzer

from snaplight.analysis.expressions import (
    Buffer,
    dtype_of,
    is_call,
    load,
    loads,
    simplify_indices,
    substitute,
)
from snaplight.analysis.stages import Declined, Stage, vars_of
from snaplight.analysis.strides import Access
from snaplight.analysis.windows import BYTES, factor_parts
from snaplight.graph.region import Region, is_too_large, like_buffer, readers_of


@dataclass(frozen=True, eq=False)
class Chain:
    """Its two stages have the same axes."""

    name: str
    reduction: Stage | None
    result: Stage

    @property
    def is_copy(self) -> bool:
        at = self.result.value
        return (
            not self.reduction
            and isinstance(at, ir.TensorLoad)
            and self.result.is_own_point(at.source, at.indices)
        )

    @property
    def loads(self) -> list[ir.TensorLoad]:
        """Of tensors that it does not make itself."""
        if not self.reduction:
            return self.result.loads
        return self.reduction.loads + [
            at for at in self.result.loads if not at.source.same_as(self.reduction.buffer)
        ]

    @property
    def sources(self) -> list[Buffer]:
        return list(dict.fromkeys(at.source for at in self.loads))


def chains_of(region: Region) -> list[Chain]:
    readers = readers_of(region.stages)
    chains: dict[Buffer, Chain] = {}
    floating: dict[Buffer, Stage] = {}
    for stage in region.stages:
        own, stage = stage.sources, stage.inlining(floating)
        may_fuse = not stage.fold and stage.buffer not in region.outputs
        if may_fuse and _is_factor(stage, readers[stage.buffer], region):
            floating[stage.buffer] = stage
            continue
        chain = _started(stage)
        for source in own if may_fuse else ():
            is_private = source in chains and len(readers[source]) == 1
            if is_private and (longer := _extended(chains[source], stage, region)):
                chain = longer
                del chains[source]
                break
        chains[stage.buffer] = chain
    return list(chains.values())


def _started(stage: Stage) -> Chain:
    if not stage.fold:
        return Chain(stage.buffer.name, None, stage)
    # So that a depthwise conv reads its channel by the bare axis.
    term = substitute(stage.value, {axis.var: 0 for axis in stage.fold.axes if axis.extent == 1})
    total = replace(stage, buffer=like_buffer(stage.buffer, "sum"), value=simplify_indices(term, Analyzer()))
    return Chain(
        stage.buffer.name,
        total,
        Stage.filling(stage.buffer, stage.axes, load(total.buffer, vars_of(stage.axes))),
    )


def _is_factor(stage: Stage, readers: list[Stage], region: Region) -> bool:
    """Whether it only moves, widens, centres or pads bytes, which the rules do as they read them."""
    with contextlib.suppress(Declined):
        element, zero, guard, _ = factor_parts(stage.value)
        Access.reading(element, stage.axes)
        if all(at.source in region.constants for at in loads(zero)):
            is_wide = dtype_of(stage.buffer) not in BYTES
            return (is_wide and guard is None) or all(one.fold for one in readers)
    return False


def _extended(chain: Chain, stage: Stage, region: Region) -> Chain | None:
    """A reduction's tiles do not lie as other activations do, so what joins it reads only constants."""
    made = chain.result.buffer
    if not all(stage.is_own_point(made, at.indices) for at in stage.loads if at.source.same_as(made)):
        return None
    if chain.reduction and not all(one in region.constants or one.same_as(made) for one in stage.sources):
        return None
    axes = chain.result.axes
    stage = stage.substituting(dict(zip(vars_of(stage.axes), vars_of(axes), strict=True)), axes)
    stage = stage.inlining({made: chain.result})
    if is_too_large(stage):
        return None
    return None if is_call(chain.result.value, "if_then_else") else replace(chain, result=stage)
