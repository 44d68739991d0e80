"""What a records file says of one kernel on one device."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass

from snaplight.records import Data, Record, Records, canonical, winner
from snaplight.schedule_rules.recorded import dtypes_of, limits_of, name_of
from snaplight.tuning.kernels import Kernel
from snaplight.tuning.measurers import Identity


def blank_record(kernel: Kernel, identity: Identity) -> Record:
    """The default plan's, before it is measured."""
    return Record(
        rule=kernel.rule.name,
        problem=kernel.problem,
        dtype=dtypes_of(kernel.func),
        target=name_of(kernel.target),
        limits=limits_of(kernel.target),
        device=identity.device,
        chip=identity.chip,
        plan=kernel.space[0],
        unit=identity.unit,
        relative=1.0,
    )


@dataclass(frozen=True)
class History:
    kernel: Kernel
    blank: Record
    records: list[Record]

    @classmethod
    def of(cls, kernel: Kernel, blank: Record, records: Records) -> History:
        own = (blank.device, blank.target, blank.limits)
        return cls(
            kernel, blank, [r for r in records.of(kernel.key) if (r.device, r.target, r.limits) == own]
        )

    @property
    def best(self) -> Record:
        return winner(self.records) or self.blank

    @property
    def default(self) -> Record | None:
        return winner([record for record in self.records if record.plan_key == self.blank.plan_key])

    @property
    def cost(self) -> float:
        """Of the best plan, at the clock that the default one was measured with."""
        default = self.default
        if not (default and default.cost and default.relative and self.best.relative):
            return 0.0
        return default.cost * self.best.relative / default.relative

    def tried(self, busy: Set[str] = frozenset()) -> set[str]:
        """The plans besides the default that are recorded, or `busy` being measured."""
        return {*busy, *(record.plan_key for record in self.records)} - {self.blank.plan_key}

    def untried(self, busy: Set[str]) -> Iterator[Data]:
        tried = self.tried(busy)
        return (settings for settings in self.kernel.space[1:] if canonical(settings) not in tried)
