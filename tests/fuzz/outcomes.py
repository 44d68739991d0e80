"""What came of one graph."""

import re
from dataclasses import dataclass, field

# A vague graph ran and was within its tolerances, but those were too wide to count it as passed.
VERDICTS = ("passed", "vague", "refused", "wrong", "crashed")


@dataclass(frozen=True)
class Outcome:
    verdict: str
    cause: str = ""
    hit: list = field(default_factory=list)  # the steps, rules, scopes and devices that it used
    details: str = ""

    @property
    def is_failure(self):
        return self.verdict in ("wrong", "crashed")

    @property
    def kind(self):
        """Equal for outcomes that probably have one cause."""
        return "wrong" if self.verdict == "wrong" else re.sub(r"\w*\d\w*|\w+_\w+", "#", self.cause)[:90]
