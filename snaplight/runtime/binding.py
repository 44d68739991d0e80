"""Keeps the arguments and grids of a plan's launches in step with the sizes of each run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from snaplight.runtime.backend import Backend, Handle
from snaplight.runtime.formulas import Extent, evaluate
from snaplight.runtime.plan import Grid, Launch, Scalar, Triple, global_size_at


class BoundLaunches:
    """Launches whose kernel objects hold their arguments.

    A model has hundreds of launches but few formulas. So each formula is evaluated once a run, and only the
    launches whose values changed are touched.
    """

    def __init__(self, backend: Backend, kernels: Sequence[Handle], launches: Sequence[Launch]) -> None:
        self._backend = backend
        self.launches = list(zip(kernels, launches, strict=True))
        self._scalars: dict[tuple[Extent, str], list[tuple[Handle, int]]] = defaultdict(list)
        self._grids: dict[Grid, list[int]] = defaultdict(list)
        self._values: dict[object, int | Triple] = {}  # as the kernel objects and `launches` have them
        for number, (kernel, launch) in enumerate(self.launches):
            if launch.grid is not None:
                self._grids[launch.grid].append(number)
            for position, argument in enumerate(launch.arguments):
                if isinstance(argument, Scalar) and argument.formula is not None:
                    self._scalars[argument.formula, argument.dtype].append((kernel, position))

    def resize(self, sizes: Mapping[str, int]) -> None:
        before, self._values, values = self._values, {}, {}  # after a failure, everything is set again
        for (formula, dtype), places in self._scalars.items():
            values[formula, dtype] = value = evaluate(formula, sizes)
            if value != before.get((formula, dtype)):
                scalar = np.dtype(dtype).type(value)
                for kernel, position in places:
                    self._backend.bind(kernel, position, scalar)
        self._values = values | self._regrid(sizes, before)

    def _regrid(self, sizes: Mapping[str, int], before: Mapping[object, int | Triple]) -> dict:
        grids = {grid: global_size_at(grid, sizes) for grid in self._grids}
        for grid, global_size in grids.items():
            if global_size != before.get(grid):
                for number in self._grids[grid]:
                    kernel, launch = self.launches[number]
                    self.launches[number] = kernel, replace(launch, global_size=global_size)
        return grids
