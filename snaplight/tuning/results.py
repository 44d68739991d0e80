"""What tuning found, as data and as text."""

from __future__ import annotations

from dataclasses import dataclass

from snaplight.graph.reports import table
from snaplight.schedule_rules.recorded import steered_target
from snaplight.tuning.history import History


@dataclass(frozen=True)
class TunedKernel:
    name: str
    rule: str
    calls: int
    trials: int  # on file, besides the default plan
    failures: tuple[str, ...]  # why some of those did not count
    default_cost: float | None  # None if time ran out first
    cost: float | None
    plan: str

    @classmethod
    def of(cls, history: History) -> TunedKernel:
        kernel, default = history.kernel, history.default
        return cls(
            name=kernel.call.name,
            rule=kernel.rule.name,
            calls=kernel.calls,
            trials=len(history.tried()),
            failures=tuple(record.failure for record in history.records if record.failure is not None),
            default_cost=default.cost if default else None,
            cost=history.cost if default else None,
            plan=str(kernel.plan(history.best.plan)),
        )


@dataclass(frozen=True)
class DeviceResult:
    device: str
    chip: str | None
    unit: str
    kernels: tuple[TunedKernel, ...]

    def report(self, target: str) -> str:
        kernels = self.kernels
        columns = {
            "kernel": [one.name for one in kernels],
            "rule": [one.rule for one in kernels],
            "calls": [str(one.calls) for one in kernels],
            "trials": [str(one.trials) for one in kernels],
            f"default {self.unit}": [_number(one.default_cost) for one in kernels],
            f"tuned {self.unit}": [_number(one.cost) for one in kernels],
            "plan": [one.plan for one in kernels],
        }
        before = sum(one.calls * (one.default_cost or 0) for one in kernels)
        after = sum(one.calls * (one.cost or 0) for one in kernels)
        gain = f", {1 - after / before:.1%} less" if before else ""
        lines = [
            f"On {self.device}, these kernels went from {before:,.0f} to {after:,.0f} {self.unit}{gain}."
        ]
        for one in kernels:
            lines += [
                f"A plan of {one.name} did not count: {cause}." for cause in dict.fromkeys(one.failures)
            ]
        if self.chip is None:
            lines.append("That device is not an Adreno, so these records will not steer an Adreno build.")
        elif steered_target(self.chip, target) != target:
            lines.append(f"These records will not steer a build for {target}: use --target {self.chip}.")
        return "\n\n".join([table(columns, numbers=list(columns)[2:-1]), "\n".join(lines)])


@dataclass(frozen=True)
class Tuning:
    target: str
    records: str
    added: int  # records, by this run
    devices: tuple[DeviceResult, ...]  # one for each kind of device; none if nothing can be tuned
    lost_devices: tuple[str, ...] = ()  # why each dropped out

    def report(self) -> str:
        if not self.devices:
            return "Nothing to tune: no kernel of this model has a choice of plans that can be measured."
        lost = [f"A device dropped out: {cause}." for cause in self.lost_devices]
        saved = f"Added {self.added} record{'s' * (self.added != 1)} to {self.records}."
        return "\n\n".join(one.report(self.target) for one in self.devices) + "\n".join(["", *lost, saved])


def _number(cost: float | None) -> str:
    return "" if cost is None else f"{cost:,.{0 if cost >= 1000 else 1}f}"
