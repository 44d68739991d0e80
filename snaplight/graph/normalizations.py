"""Finds softmaxes and norms, whether one operator or written out, so that each becomes one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from snaplight.analysis.expressions import Buffer, dtype_of
from snaplight.analysis.rows import RowFrame, restated
from snaplight.analysis.stages import Declined, Stage, moving, volume
from snaplight.graph.contractions import find_contraction
from snaplight.graph.region import Region, is_too_large, readers_of

# One work-group maps a whole row, so a few long rows are better left to several launches.
MOST_LONE_ROW, LEAST_ROWS = 1 << 18, 64
MOST_STAGES = 24


def fuse_normalizations(region: Region, most_arguments: int) -> None:
    order, readers = {stage: n for n, stage in enumerate(region.stages)}, readers_of(region.stages)
    replaced: dict[Stage, list[Stage]] = {}
    for first in region.stages:
        if first not in replaced and _is_statistic(first, region):
            members = _members(first, region, order, readers)
            if (
                members
                and replaced.keys().isdisjoint(members)
                and region.arguments(members) <= most_arguments
            ):
                replaced |= {stage: [] for stage in members} | {members[-1]: _fused(members, region)}
    region.replace_stages(replaced)


def _is_statistic(stage: Stage, region: Region) -> bool:
    if not stage.fold or stage.buffer in region.inner or not region.inner.isdisjoint(stage.sources):
        return False
    suits = volume(stage.reduce_axes) <= MOST_LONE_ROW or volume(stage.axes) >= LEAST_ROWS
    is_float = dtype_of(stage.buffer) == "float32"
    return (
        suits and is_float and bool(moving(stage.reduce_axes)) and not find_contraction(stage, region.weights)
    )


def _members(
    first: Stage, region: Region, order: Mapping[Stage, int], readers: Mapping[Buffer, Sequence[Stage]]
) -> list[Stage]:
    """The fewest stages with the most reductions, of which only the last, a whole row, is read by others."""
    frame, waiting = RowFrame(first), [order[first]]
    members: list[Stage] = []
    best: list[Stage] = []
    inlined: dict[Buffer, Stage] = {}
    while waiting and len(members) < MOST_STAGES:
        stage = region.stages[waiting.pop(0)]
        whole = stage.inlining(inlined)
        if stage.buffer in region.outputs or not stage.fills_buffer or is_too_large(whole):
            break
        if stage.fold and not _is_statistic(stage, region):
            break
        try:
            axes = frame.line_up(whole)
        except Declined:
            break
        members.append(stage)
        if not stage.fold:
            inlined[stage.buffer] = whole
            is_row = len(axes) > len(frame.rows)
            if is_row and not waiting and _reductions(members) > _reductions(best):
                best = list(members)
        waiting = sorted({*waiting, *(order[reader] for reader in readers[stage.buffer])})
    return best


def _reductions(stages: Sequence[Stage]) -> int:
    return sum(stage.fold is not None for stage in stages)


def _fused(members: Sequence[Stage], region: Region) -> list[Stage]:
    """The reductions, over the last stage's own axes, and that stage with the others inlined."""
    frame, lined_up = RowFrame(members[0]), []
    inlined: dict[Buffer, Stage] = {}
    for stage in members:
        stage = stage.inlining(inlined)
        lined_up.append((stage, frame.line_up(stage)))
        inlined |= {} if stage.fold else {stage.buffer: stage}
    last, last_axes = lined_up[-1]
    own = {common: axis for axis, common in last_axes.items()}
    folds = [restated(one, {a: own[b] for a, b in axes.items()}) for one, axes in lined_up if one.fold]
    region.inner.update(stage.buffer for stage in folds)
    return [*folds, last]
