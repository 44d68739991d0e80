"""The shape that every rule has: match, plan, apply."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from tvm import ir, s_tir, tirx
from tvm.s_tir.dlight import ScheduleRule
from tvm.target import Target

from snaplight.analysis.expressions import find
from snaplight.analysis.parsing import statements, uses_threads
from snaplight.analysis.stages import Declined

TUNING_SPACE = 64  # how many plans a tunable `apply` schedules


class Plan(Protocol):
    @property
    def microseconds(self) -> float | None:
        """The planner's estimate, if it makes one."""


Matched = TypeVar("Matched")
Chosen = TypeVar("Chosen", bound=Plan)


class Rule(ScheduleRule, abc.ABC, Generic[Matched, Chosen]):
    name: str

    @abc.abstractmethod
    def match(self, func: tirx.PrimFunc) -> Matched:
        """What the function computes. Raises `Declined`, with the reason, if it is not for this rule."""

    @abc.abstractmethod
    def plan(self, matched: Matched, target: Target) -> Sequence[Chosen]:
        """The plans that fit the target's limits, best first. There is always one."""

    @abc.abstractmethod
    def schedule(self, matched: Matched, plan: Chosen) -> s_tir.Schedule:
        """Carry out a plan."""

    def apply(
        self, func: tirx.PrimFunc, target: Target, tunable: bool
    ) -> s_tir.Schedule | list[s_tir.Schedule] | None:
        if not self.is_target_available(target) or not needs_schedule(func):
            return None
        try:
            matched = self.match(func)
        except Declined:
            return None
        plans = self.plan(matched, target)
        if tunable:
            return [self.schedule(matched, plan) for plan in plans[:TUNING_SPACE]]
        return self.schedule(matched, plans[0])


@dataclass(frozen=True)
class Decision:
    """What `ApplyDefaultSchedule` does to a function, and why."""

    func: tirx.PrimFunc
    rule: str
    plan: Plan | None
    declined: dict[str, str]  # the reason of each earlier rule


def decide(func: tirx.PrimFunc, rules: Sequence[Rule], target: Target) -> Decision:
    declined = {}
    for rule in rules if needs_schedule(func) else ():
        try:
            matched = rule.match(func)
        except Declined as reason:
            declined[rule.name] = str(reason)
        else:
            plan = rule.plan(matched, target)[0]
            return Decision(rule.schedule(matched, plan).mod["main"], rule.name, plan, declined)
    return Decision(func, "none", None, declined)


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
