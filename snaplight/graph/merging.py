"""Computes a kernel inside the 1x1 conv or matmul that reads it, where the planner's cost says it wins.

Merged, its result is never stored, but each tile of output slices computes it again. So a depthwise conv,
which is bound by memory, wins on large images with few output channels. A norm or an activation of a single
row wins by its launch, since the GEMV after it waits for its weights.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tvm.target import Target

from snaplight.analysis.expressions import Buffer
from snaplight.graph.packed import PackedKernel
from snaplight.schedule_rules.adreno import Conv, Fallback, Normalization
from snaplight.schedule_rules.base import Rule, estimate
from snaplight.targets import Limits

# The planner knows the registers of a merged depthwise conv less well.
LEAST_GAINS = {"depthwise": 1.1, "row": 1.0}


@dataclass(frozen=True)
class Merger:
    target: Target
    accumulate: str

    def merge(self, kernels: Sequence[PackedKernel], scopes: Mapping[Buffer, str]) -> list[PackedKernel]:
        readers = Counter(source for kernel in kernels for source in kernel.sources)
        merged: list[PackedKernel] = []
        for kernel in kernels:
            last, conv = merged[-1] if merged else None, [Conv(self.accumulate)]
            if last and _feeds_only(last, kernel, readers):
                both = replace(kernel, prologue=last.stages)
                first = self._microseconds(
                    last, scopes, conv if last.reduction else [Normalization(), Fallback()]
                )
                apart = first + self._microseconds(kernel, scopes, conv)
                if self._microseconds(both, scopes, conv) * LEAST_GAINS[last.kind] < apart:
                    merged[-1] = both
                    continue
            merged.append(kernel)
        return merged

    def _microseconds(
        self, kernel: PackedKernel, scopes: Mapping[Buffer, str], rules: Sequence[Rule]
    ) -> float:
        params = kernel.sources + kernel.sizes + [stage.buffer for stage in kernel.outputs]
        if len(params) > Limits.of(self.target).arguments:
            return math.inf
        return estimate(kernel.function(params, scopes), rules, self.target) or math.inf


def _feeds_only(first: PackedKernel, second: PackedKernel, readers: Counter[Buffer]) -> bool:
    if not (first.kind in LEAST_GAINS and second.kind == "pointwise" and len(first.outputs) == 1):
        return False
    assert second.reduction
    (result,) = first.outputs
    in_epilogue = any(result.buffer in stage.sources for stage in second.outputs)
    is_private = readers[result.buffer] == 1 and result.fills_buffer and not in_epilogue
    writes_a_source = any(stage.buffer in first.sources for stage in second.outputs)
    return is_private and result.buffer in second.reduction.sources and not writes_a_source
