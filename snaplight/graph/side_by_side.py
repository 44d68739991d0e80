"""Gives independent pointwise kernels in a row one launch, such as rotary embeddings and cache updates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from snaplight.analysis.expressions import unflatten
from snaplight.analysis.reductions import LANES
from snaplight.analysis.stages import Axis, vars_of, volume
from snaplight.graph.packed import PackedKernel

MOST_STORES = 8  # of one launch, so that its code stays small


def launch_side_by_side(kernels: Sequence[PackedKernel], most_arguments: int) -> list[PackedKernel]:
    groups: list[list[PackedKernel]] = []
    for kernel in kernels:
        if groups and _can_share([*groups[-1], kernel], most_arguments):
            groups[-1].append(kernel)
        else:
            groups.append([kernel])
    return [_as_one(group) if len(group) > 1 else group[0] for group in groups]


def _can_share(group: Sequence[PackedKernel], most_arguments: int) -> bool:
    if any(one.reduction or one.prologue or one.kind == "conversion" for one in group):
        return False
    written = [stage.buffer for kernel in group for stage in kernel.outputs]
    read = {source for kernel in group for source in kernel.sources}
    sizes = {size for kernel in group for size in kernel.sizes}
    are_independent = len(set(written)) == len(written) <= MOST_STORES and read.isdisjoint(written)
    are_texels = all(kernel.outputs[0].shape[-1:] == (LANES,) for kernel in group)
    return are_independent and are_texels and len(read) + len(written) + len(sizes) <= most_arguments


def _as_one(group: Sequence[PackedKernel]) -> PackedKernel:
    """Each kernel takes a run of the work-items."""
    counts = [volume(kernel.outputs[0].axes[:-1]) for kernel in group]
    texel, lane = axes = Axis.new("texel", sum(counts)), Axis.new("lane", LANES)
    stores, start = [], 0
    for kernel, count in zip(group, counts, strict=True):
        own, number = kernel.outputs[0].axes, texel.var - start
        place = [*unflatten(tirx.max(number, 0), [axis.extent for axis in own[:-1]]), lane.var]
        for stage in kernel.outputs:
            stage = stage.substituting(dict(zip(vars_of(own), place, strict=True)), axes)
            stores.append(stage.only_if([number >= 0, number < count]))
        start += count
    return replace(group[0], outputs=tuple(stores))
