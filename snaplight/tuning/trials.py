"""One trial: build a plan, check its outputs, and measure it against the best so far."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from snaplight.errors import DeviceError
from snaplight.records import Data, canonical
from snaplight.runtime.plan import LaunchPlan
from snaplight.tuning.kernels import Kernel
from snaplight.tuning.measurers import Identity, Loaded, Measurer
from snaplight.tuning.timing import time_against, time_alone

# Of the largest value. Plans sum in different orders; a term that is lost or doubled costs far more.
TOLERANCES = {"float16": 2e-2, "float32": 1e-4}
LEAST_COST = 1e-3  # a coarse timer can say 0


class Trials:
    """Lives in the worker. It keeps each kernel's reference outputs, and what it knows of its best plan."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._expected: dict[str, list[np.ndarray]] = {}
        self._best: dict[str, tuple[str, LaunchPlan]] = {}
        self._exact_costs: dict[str, float] = {}

    @functools.cached_property
    def _identity(self) -> Identity:
        return self._measurer.identify()

    def identify(self) -> Identity:
        return self._identity

    def measure(self, kernel: Kernel, settings: Data, best: Data | None) -> tuple[float, float]:
        """The plan's cost, and that over the cost of `best`. Without one, it is measured alone."""
        is_exact, inputs = self._identity.exact, kernel.inputs()
        if kernel.key not in self._expected and settings != kernel.space[0]:
            self._expected[kernel.key] = self._load_best(kernel, kernel.space[0]).run(inputs)
        loaded = self._measurer.load(kernel.launches(settings)) if best else self._load_best(kernel, settings)
        outputs = loaded.run(inputs)
        _check(outputs, self._expected.setdefault(kernel.key, outputs), "float16" in kernel.key)
        timer = functools.partial(_cost, loaded, inputs)
        if is_exact:
            cost = self._exact_costs[canonical(kernel.key, settings)] = timer(1)
            return cost, cost / self._exact_cost(kernel, best or settings, inputs)
        if best is None:
            return time_alone(timer), 1.0
        return time_against(timer, functools.partial(_cost, self._load_best(kernel, best), inputs))

    def _exact_cost(self, kernel: Kernel, settings: Data, inputs: Sequence[np.ndarray]) -> float:
        """Not the recorded cost, which another release may have measured."""
        if (key := canonical(kernel.key, settings)) not in self._exact_costs:
            self._exact_costs[key] = _cost(self._load_best(kernel, settings), inputs, 1)
        return self._exact_costs[key]

    def _load_best(self, kernel: Kernel, settings: Data) -> Loaded:
        if kernel.key not in self._best or self._best[kernel.key][0] != canonical(settings):
            self._best[kernel.key] = canonical(settings), kernel.launches(settings)
        return self._measurer.load(self._best[kernel.key][1])


def _cost(loaded: Loaded, inputs: Sequence[np.ndarray], repeat: int) -> float:
    cost = float(sum(loaded.profile(inputs, repeat)))
    if not 0 <= cost < math.inf:
        raise DeviceError(f"the device gave a cost of {cost}")
    return max(cost, LEAST_COST)


def _check(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], has_halves: bool) -> None:
    tolerance = TOLERANCES["float16" if has_halves else "float32"]
    for actual, wanted in zip(outputs, expected, strict=True):
        if wanted.dtype.kind == "f":
            largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            agrees = np.allclose(actual, wanted, rtol=0, atol=tolerance * largest, equal_nan=True)
        else:
            agrees = np.array_equal(actual, wanted)
        if not agrees:
            raise DeviceError("its output differs from the default plan's")
