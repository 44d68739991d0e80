"""A group of stages that becomes one kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

from snaplight.analysis.expressions import Buffer
from snaplight.analysis.stages import Axis, Stage
from snaplight.graph.contractions import Contraction
from snaplight.graph.layouts import Layout


@dataclass(eq=False)
class Kernel:
    """Its members share one iteration space, and hold no loads of each other."""

    number: int
    name: str  # of the operator that started it
    layout: Layout
    axes: tuple[Axis, ...]  # of the stage that started it
    inner: list[Stage] = field(default_factory=list)  # earlier reductions, over some of those axes
    reduction: Stage | None = None
    contraction: Contraction | None = None  # of the reduction, as it was before its operands were inlined
    members: dict[Buffer, Stage] = field(default_factory=dict)

    @property
    def sources(self) -> list[Buffer]:
        stages = [*self.inner, *filter(None, [self.reduction]), *self.members.values()]
        own = {stage.buffer for stage in stages}
        return list(dict.fromkeys(one for stage in stages for one in stage.sources if one not in own))
