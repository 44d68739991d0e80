"""Runs ONNX's operator cases: `python -m tests.onnx_suite [OPERATOR_OR_CASE ...]`.

A run of them all with no failure writes the table in docs/onnx-operators.md.
"""

import multiprocessing
import sys
from collections import Counter
from pathlib import Path

from tests.onnx_suite.cases import FAILED, Outcome, all_cases, operator_of, outcome_of
from tests.onnx_suite.table import page

PATIENCE = 120  # seconds for one case
CASES_A_PROCESS = 300  # OpenCL drivers keep what they compile
PAGE = Path(__file__).parents[2] / "docs" / "onnx-operators.md"


def outcomes_of(names):
    """In another process, so that a crash or a hang fails only its own case."""
    pending = list(names)
    while pending:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=CASES_A_PROCESS) as pool:
            while pending:
                name = pending.pop(0)
                try:
                    yield name, pool.apply_async(outcome_of, [name]).get(PATIENCE)
                except multiprocessing.TimeoutError:
                    yield name, Outcome(FAILED, "it crashed or hung")
                    break


def main(wanted):
    names = [name for name in all_cases() if not wanted or {name, operator_of(name)} & set(wanted)]
    outcomes = {}
    for name, outcome in outcomes_of(names):
        outcomes[name] = outcome
        if outcome.reason:
            print(f"{outcome.kind} {name}: {outcome.reason}", flush=True)
    counts = Counter(outcome.kind for outcome in outcomes.values())
    print(", ".join(f"{count} {kind}" for kind, count in counts.items()) or "no such cases")
    if not wanted and not counts[FAILED]:
        PAGE.write_text(page(outcomes), encoding="utf-8")
    return int(bool(counts[FAILED]) or not counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
