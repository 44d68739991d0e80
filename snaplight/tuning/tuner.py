"""`snaplight.tune`."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from numbers import Integral, Real

from tvm.target import Target

from snaplight.device_target import target_for
from snaplight.errors import InputError
from snaplight.graph.compiling import compile_source
from snaplight.graph.options import Options
from snaplight.graph.pipeline import rules_for
from snaplight.graph.shapes import Bounds, Caches, Shapes
from snaplight.graph.sources import AnyModel, source_of
from snaplight.graph.variants import Variants
from snaplight.model import StepProgress
from snaplight.schedule_rules.recorded import name_of
from snaplight.tuning.kernels import kernels_of
from snaplight.tuning.log import Log
from snaplight.tuning.measurers import Measurer, measurers_for
from snaplight.tuning.results import DeviceResult, TunedKernel, Tuning
from snaplight.tuning.search import Search

TRIALS_A_KERNEL = 16
LONGEST_TIMEOUT = 86400  # seconds


def tune(
    model: AnyModel,
    target: str | Target | None = None,
    dtype: str | None = None,
    accumulate: str = "float32",
    *,
    records: str | os.PathLike[str],
    trials: int | None = None,
    seconds: float | None = None,
    timeout: float = 60.0,
    shapes: Shapes | None = None,
    bounds: Bounds | None = None,
    caches: Caches | None = None,
    device: str | None = None,
    measurer: Measurer | Sequence[Measurer] | None = None,
    fuse_conversions: bool = True,
    progress: StepProgress | None = None,
) -> Tuning:
    """Measure other plans for a model's kernels, and add them to the file that `compile(records=...)` takes.

    `trials` is for the whole model and counts those already on file, so the same call resumes. No trial
    starts after `seconds`. With neither, the budget is 16 trials a kernel. One that takes over `timeout`
    seconds fails. A `measurer`, or one for each of several devices, takes the place of `device`.
    The other arguments are those of `compile`, and must be the same there for the records to apply.
    Kernels are measured with each size at its bound.
    """
    _check_budget(trials, seconds, timeout)
    deadline = time.monotonic() + (seconds or math.inf)
    target, source = target_for(target, device), source_of(model)
    options = Options.of(dtype, accumulate, fuse_conversions)
    variants = Variants(source, shapes, bounds, caches, target)
    shapes = dict(variants.largest())
    if measurer is None:
        measurer = measurers_for(target, device, timeout)
    elif device is not None or not measurer:
        raise InputError("give a device or at least one measurer, but not both")
    log = Log(records)

    scheduling = (lambda done, total: progress("Scheduling", done, total)) if progress else None
    calls = compile_source(
        source, shapes, target, options, scheduling, variants.bounds, variants.caches
    ).calls
    kernels = kernels_of(calls, rules_for(target, options), target)
    if not kernels:
        return Tuning(name_of(target), log.path, 0, ())
    others = [len(kernel.space) - 1 for kernel in kernels]
    if trials is None:
        trials = sum(others) if seconds else sum(min(count, TRIALS_A_KERNEL) for count in others)
    search = Search(kernels, log, min(int(trials), sum(others)), deadline, timeout, progress)
    losses = search.run(measurer if isinstance(measurer, Sequence) else [measurer])
    devices = tuple(
        DeviceResult(one.device, one.chip, one.unit, tuple(map(TunedKernel.of, search.histories(one))))
        for one in search.blanks
    )
    return Tuning(name_of(target), log.path, len(search.added), devices, tuple(losses))


def _check_budget(trials: object, seconds: object, timeout: object) -> None:
    if trials is not None and not (isinstance(trials, Integral) and int(trials) >= 0):
        raise InputError(f"trials must be a whole number of at least 0, not {trials!r}")
    if seconds is not None and not (isinstance(seconds, Real) and float(seconds) > 0):
        raise InputError(f"seconds must be a number above 0, not {seconds!r}")
    if not (isinstance(timeout, Real) and 0 < float(timeout) <= LONGEST_TIMEOUT):
        raise InputError(f"timeout must be above 0 and at most {LONGEST_TIMEOUT} seconds, not {timeout!r}")
