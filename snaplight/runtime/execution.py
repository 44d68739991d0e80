"""Runs one launch plan on named inputs, on whichever device each call asks for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from snaplight.errors import InputError
from snaplight.runtime.hexagon.emulator import Emulator
from snaplight.runtime.inputs import named_arrays, ordered_inputs
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.replay import Progress
from snaplight.runtime.runners import Runner, check_spec, id_of, open_runner
from snaplight.targets import Hexagon

Inputs = Mapping[str, ArrayLike]


class Executor:
    """The first run on a device loads the plan there, and it stays loaded."""

    def __init__(self, plan: LaunchPlan, hexagon: Hexagon | None, progress: Progress | None) -> None:
        self.plan, self.progress, self._hexagon = plan, progress, hexagon
        self.packets: Sequence[int] | None = None  # of each launch in the emulator's last run
        self._ids: dict[str | None, str] = {}  # of each device, as it was named
        self._runners: dict[str, Runner] = {}  # by id
        self._emulators: dict[str | None, Emulator] = {}
        self._loading = threading.Lock()
        # Or two threads could each start the caches on a device of their own.
        self._growing = threading.Lock() if plan.caches else contextlib.nullcontext()

    @property
    def cached(self) -> int:
        return max((runner.cached for runner in list(self._runners.values())), default=0)

    def reset(self) -> None:
        for runner in list(self._runners.values()):
            runner.reset()

    def run(self, inputs: Inputs, device: str | None, tables: Mapping[str, str] | None) -> list[np.ndarray]:
        check_spec(device)
        arrays = self._arrays(inputs)
        memories = {port.name: port.memory for port in self.plan.inputs}
        if tables and not (self._hexagon and {*tables, *tables.values()} <= set(memories)):
            raise InputError("tables must map inputs to inputs of a model for Hexagon")
        if not self._hexagon:
            with self._growing:
                return self._runner(device).run(arrays)
        for name in self.plan.tables:
            if name not in (tables or {}):
                raise InputError(f"input {name!r} is a pointer table: name its storage with tables=")
        pointers = {memories[table]: memories[storage] for table, storage in (tables or {}).items()}
        result = self._emulator(self._hexagon, device).run(arrays, tables=pointers)
        self.packets = result.packets
        return result.outputs

    def profile(self, inputs: Inputs, repeat: int, device: str | None) -> list[float]:
        check_spec(device)
        arrays = self._arrays(inputs)
        runner = self._emulator(self._hexagon, device) if self._hexagon else self._runner(device)
        return runner.profile(arrays, repeat)

    def _arrays(self, inputs: Inputs) -> list[np.ndarray]:
        """Checked before a device is opened, which takes long."""
        inputs = named_arrays(inputs)
        for name in inputs:
            if name in self.plan.caches:
                raise InputError(f"input {name!r} is a cache, which stays on the device: leave it out")
        arrays = ordered_inputs(self.plan.inputs, inputs)
        self.plan.route(self.plan.sizes_of([array.shape for array in arrays], self.cached))
        return arrays

    def _runner(self, device: str | None) -> Runner:
        with self._loading:
            if device not in self._ids:
                self._ids[device] = id_of(device)
            wanted = self._ids[device]
            for other, runner in self._runners.items():
                if runner.cached and other != wanted:
                    raise InputError(f"the caches are on device {other}, not {wanted}: call reset() first")
            if wanted not in self._runners:
                self._runners[wanted] = open_runner(self.plan, wanted, progress=self.progress)
            return self._runners[wanted]

    def _emulator(self, chip: Hexagon, device: str | None) -> Emulator:
        with self._loading:
            if device not in self._emulators:
                self._emulators[device] = Emulator(self.plan, chip, device)
            return self._emulators[device]
