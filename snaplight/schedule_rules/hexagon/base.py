"""What all Hexagon rules share."""

from __future__ import annotations

from tvm.target import Target

from snaplight.schedule_rules.base import Chosen, Matched, Rule
from snaplight.targets import is_hexagon


class HexagonRule(Rule[Matched, Chosen]):
    def is_target_available(self, target: Target) -> bool:
        return is_hexagon(target)
