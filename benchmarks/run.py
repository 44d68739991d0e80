"""Runs engines on workloads. A failure is recorded, and does not cost the run its other results."""

from __future__ import annotations

import functools
import subprocess
from collections.abc import Callable, Iterable

from benchmarks.adreno_cost.roofline import GPUS
from benchmarks.clock import Clock
from benchmarks.engines import mnn, ours, stock_tvm, tinygrad, yardstick
from benchmarks.floors import Work
from benchmarks.results import OURS_FP16, OURS_FP32, Floor, Row, Timing
from benchmarks.workloads import Workload

ENGINES: dict[str, Callable[[Workload, Clock], Timing | None]] = {
    OURS_FP16: functools.partial(ours.measure, accumulate="float16"),
    OURS_FP32: functools.partial(ours.measure, accumulate="float32"),
    "mnn": mnn.measure,
    "yardstick": yardstick.measure,
    "tinygrad": tinygrad.measure,
    "tvm": stock_tvm.measure,
}


def run_row(workload: Workload, engines: Iterable[str], clock: Clock) -> Row:
    row = Row(workload.name, floor=_floor(workload, clock))
    for engine in engines:
        try:
            timing = ENGINES[engine](workload, clock)
        except Exception as error:  # other projects' compilers raise anything
            row.failures[engine] = describe(error)
        else:
            if timing:
                row.timings[engine] = timing
    return row


def _floor(workload: Workload, clock: Clock) -> Floor | None:
    """A conv has none, since Winograd's method can beat its count of multiplies."""
    if workload.is_convolutional or not clock.modelled:
        return None
    return Work.of(workload.model, workload.inputs).floor(GPUS[clock.gpu])


def describe(error: Exception) -> str:
    """One line. For a child process, the last that it printed."""
    if isinstance(error, subprocess.CalledProcessError) and error.stderr and error.stderr.strip():
        return str(error.stderr).strip().splitlines()[-1]
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
