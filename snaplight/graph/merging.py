"""Computes a depthwise conv inside the 1x1 conv that reads it, where the planner's cost says that this wins.

A depthwise conv is bound by memory. Merged, its result is never stored, but each tile of output slices
computes it again. So it wins on large images with few output channels.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tvm.target import Target

from snaplight.analysis.expressions import Buffer
from snaplight.analysis.stages import Declined
from snaplight.graph.packing import PackedKernel
from snaplight.schedule_rules.adreno import Conv
from snaplight.targets import Limits

LEAST_GAIN = 1.1  # the planner knows a merged kernel's registers less well


@dataclass(frozen=True)
class DepthwiseMerger:
    target: Target
    accumulate: str

    def merge(self, kernels: Sequence[PackedKernel], scopes: Mapping[Buffer, str]) -> list[PackedKernel]:
        readers = Counter(source for kernel in kernels for source in kernel.sources)
        merged: list[PackedKernel] = []
        for kernel in kernels:
            last = merged[-1] if merged else None
            if last and _feeds_only(last, kernel, readers):
                both = replace(kernel, prologue=last.stages)
                apart = self._microseconds(last, scopes) + self._microseconds(kernel, scopes)
                if self._microseconds(both, scopes) * LEAST_GAIN < apart:
                    merged[-1] = both
                    continue
            merged.append(kernel)
        return merged

    def _microseconds(self, kernel: PackedKernel, scopes: Mapping[Buffer, str]) -> float:
        rule, params = (
            Conv(self.accumulate),
            kernel.sources + kernel.sizes + [stage.buffer for stage in kernel.outputs],
        )
        try:
            matched = rule.match(kernel.function(params, scopes))
        except Declined:
            return math.inf
        fits = len(params) <= Limits.of(self.target).arguments
        return rule.plan(matched, self.target)[0].microseconds if fits else math.inf


def _feeds_only(first: PackedKernel, second: PackedKernel, readers: Counter[Buffer]) -> bool:
    if not (first.kind == "depthwise" and second.kind == "pointwise" and len(first.outputs) == 1):
        return False
    assert second.reduction
    (result,) = first.outputs
    in_epilogue = any(result.buffer in stage.sources for stage in second.outputs)
    is_private = readers[result.buffer] == 1 and result.fills_buffer and not in_epilogue
    writes_a_source = any(stage.buffer in first.sources for stage in second.outputs)
    return is_private and result.buffer in second.reduction.sources and not writes_a_source
