"""The dlight rules, and the default schedules that your own rules can finish with."""

from snaplight.schedule_rules.adreno import adreno_rules, schedule_default, schedule_fallback
from snaplight.schedule_rules.hexagon import hexagon_rules
from snaplight.schedule_rules.inlining import schedule_inline_blocks

__all__ = ["adreno_rules", "hexagon_rules", "schedule_default", "schedule_fallback", "schedule_inline_blocks"]
