"""The shape that every rule has: match, plan, apply."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from tvm import ir, s_tir, tirx
from tvm.s_tir.dlight import ScheduleRule
from tvm.target import Target

from snaplight.analysis.expressions import find
from snaplight.analysis.parsing import statements, uses_threads
from snaplight.analysis.stages import Declined
from snaplight.records import AnyRecords, Data, Records, canonical, records_of, winner
from snaplight.schedule_rules.recorded import dtypes_of, interface_of, name_of, steering

TUNING_SPACE = 64  # how many plans a tunable `apply` schedules


class Plan(Protocol):
    @property
    def microseconds(self) -> float | None:
        """The planner's estimate, if it makes one."""


Matched = TypeVar("Matched")
Chosen = TypeVar("Chosen", bound=Plan)


@dataclass(frozen=True)
class Choice(Generic[Chosen]):
    plan: Chosen
    tuned: bool = False
    reason: str = ""  # what the records say, if there are any


class Rule(ScheduleRule, abc.ABC, Generic[Matched, Chosen]):
    name: str
    # The attributes of a plan that tuning varies. They are written to users' records, so they keep their
    # names for good. A rule without any is not tuned.
    knobs: tuple[str, ...] = ()
    records: Records | None = None

    @abc.abstractmethod
    def match(self, func: tirx.PrimFunc) -> Matched:
        """What the function computes. Raises `Declined`, with the reason, if it is not for this rule."""

    @abc.abstractmethod
    def plan(self, matched: Matched, target: Target) -> Sequence[Chosen]:
        """The plans that fit the target's limits, best first. There is always one."""

    @abc.abstractmethod
    def schedule(self, matched: Matched, plan: Chosen) -> s_tir.Schedule:
        """Carry out a plan."""

    def problem(self, func: tirx.PrimFunc, matched: Matched) -> Data:
        """What a record calls the problem. Kernels that are equal in this are tuned as one."""
        return interface_of(func)

    def settings(self, plan: Chosen) -> Data:
        """What a record calls the plan."""
        return {knob: getattr(plan, knob) for knob in self.knobs}

    def restore(self, matched: Matched, target: Target, settings: Data) -> Chosen | None:
        """The plan with these settings, if it is valid here."""
        wanted = canonical(settings)
        return next(
            (one for one in self.plan(matched, target) if canonical(self.settings(one)) == wanted), None
        )

    def key(self, func: tirx.PrimFunc, matched: Matched) -> str:
        return canonical(self.name, self.problem(func, matched), dtypes_of(func))

    def choose(self, func: tirx.PrimFunc, matched: Matched, target: Target) -> Choice[Chosen]:
        """The best recorded plan, or else the planner's first."""
        default = self.plan(matched, target)[0]
        if self.records is None or not self.knobs:
            return Choice(default)
        records = self.records.of(self.key(func, matched))
        if not (best := winner(own := steering(records, target))):
            if own or not records:
                return Choice(default, False, "default plan: it has no record")
            devices = ", ".join(dict.fromkeys(record.device for record in records))
            return Choice(
                default, False, f"default plan: its records are from {devices}, not {name_of(target)}"
            )
        plan = self.restore(matched, target, best.plan)
        if plan is None:
            return Choice(default, False, "default plan: its record no longer fits this kernel and target")
        # The records may be older than the default plan, and then are relative to the one before it.
        rival = winner([record for record in own if record.plan == self.settings(default)])
        share = (best.relative or 1) / ((rival and rival.relative) or 1)
        if share >= 1 or self.settings(plan) == self.settings(default):
            return Choice(default, False, f"default plan: none that was tried on {best.device} beat it")
        return Choice(plan, True, f"tuned on {best.device}: {share:.1%} of the default plan's cost")

    def apply(
        self, func: tirx.PrimFunc, target: Target, tunable: bool
    ) -> s_tir.Schedule | list[s_tir.Schedule] | None:
        if not self.is_target_available(target) or not needs_schedule(func):
            return None
        try:
            matched = self.match(func)
        except Declined:
            return None
        if tunable:
            return [self.schedule(matched, plan) for plan in self.plan(matched, target)[:TUNING_SPACE]]
        return self.schedule(matched, self.choose(func, matched, target).plan)


AnyRule = TypeVar("AnyRule", bound=Rule)


def with_records(rules: list[AnyRule], records: AnyRecords) -> list[AnyRule]:
    """Reads the file now and once, so that a bad one is refused before anything is compiled."""
    records = records_of(records)
    for rule in rules:
        rule.records = records
    return rules


@dataclass(frozen=True)
class Decision:
    """What `ApplyDefaultSchedule` does to a function, and why."""

    func: tirx.PrimFunc
    rule: str
    plan: Plan | None
    declined: dict[str, str]  # the reason of each earlier rule
    source: tirx.PrimFunc | None = None  # as the rule got it
    tuned: bool = False
    plan_reason: str = ""


def decide(func: tirx.PrimFunc, rules: Sequence[Rule], target: Target) -> Decision:
    declined = {}
    for rule in rules if needs_schedule(func) else ():
        try:
            matched = rule.match(func)
        except Declined as reason:
            declined[rule.name] = str(reason)
        else:
            choice = rule.choose(func, matched, target)
            scheduled = rule.schedule(matched, choice.plan).mod["main"]
            return Decision(scheduled, rule.name, choice.plan, declined, func, choice.tuned, choice.reason)
    return Decision(func, "none", None, declined)


def estimate(func: tirx.PrimFunc, rules: Sequence[Rule], target: Target) -> float | None:
    """The microseconds of the default plan of the first rule that matches."""
    for rule in rules:
        with contextlib.suppress(Declined):
            return rule.plan(rule.match(func), target)[0].microseconds
    return None


def needs_schedule(func: object) -> bool:
    """Not for host functions, nor for those that are marked as scheduled or whose blocks all have threads."""
    if not isinstance(func, tirx.PrimFunc):
        return False
    if func.attrs.get("tirx.is_scheduled") or func.attrs.get("tirx.is_host_func"):
        return False
    if uses_threads(func.body):
        # TVM's own sort, for one, leaves its transposes to the rules.
        nests = statements(func.body.block.body) if isinstance(func.body, s_tir.SBlockRealize) else []
        if not any(find(nest, s_tir.SBlock) and not uses_threads(nest) for nest in nests):
            return False
    # A function that stores nothing, or calls into the runtime, is the host's.
    calls = (getattr(call.op, "name", "") for call in find(func.body, ir.Call))
    return bool(find(func.body, tirx.BufferStore)) and not any("call_packed" in name for name in calls)
