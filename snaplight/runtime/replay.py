"""Replays a launch plan through a backend's OpenCL calls."""

from __future__ import annotations

import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

import numpy as np
import pyopencl as cl

from snaplight.errors import DeviceError, InputError
from snaplight.runtime.backend import Backend, Built, DriverError, Handle
from snaplight.runtime.checks import check_built, check_plan, sharing_on
from snaplight.runtime.devices import Device
from snaplight.runtime.inputs import checked_inputs
from snaplight.runtime.memory import Allocation, allocate
from snaplight.runtime.plan import LaunchPlan, Scalar

Progress = Callable[[int, int], None]

_RUNS_IN_FLIGHT = 32  # a phone's GPU slows its clock if it waits for the cable between timed runs


class Replay:
    """A plan that is built, allocated and ready to run. Threads may share one: their runs take turns.

    `progress` is called with (built, total) after each kernel is built. `poison` fills all memory but the
    constants with NaN before each run, which exposes a kernel that reads or leaves what nothing wrote.
    """

    def __init__(self, plan: LaunchPlan, backend: Backend, progress: Progress | None, poison: bool) -> None:
        self.plan, self.device = plan, backend.device
        self._backend, self._poison = backend, poison
        self._lock = threading.Lock()
        check_plan(plan, self.device)
        self.sharing = sharing_on(plan, self.device)
        with reporting(self.device, "load the model"):
            self._kernels = self._build(progress)
            self._memories = self._allocate()
            self._bind_arguments()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Takes and returns arrays in the order of the plan's ports. Each output is a new array."""
        arrays = checked_inputs(self.plan.inputs, inputs)
        with self._lock, reporting(self.device, "run the model"):
            self._enqueue(self._stage(arrays))
            self._backend.finish()
            return [self._memories[port.memory].read(port) for port in self.plan.outputs]

    def profile(self, inputs: Sequence[np.ndarray], repeat: int) -> list[float]:
        """The median microseconds that the device spends on each launch, over `repeat` runs."""
        if not isinstance(repeat, Integral) or repeat < 1:
            raise InputError(f"repeat must be a whole number of at least 1, not {repeat}")
        arrays = checked_inputs(self.plan.inputs, inputs)
        runs: list[list[float]] = []
        with self._lock, reporting(self.device, "profile the model"):
            staged = self._stage(arrays)
            while left := repeat + 1 - len(runs):  # the first is a warm-up
                started = [self._enqueue(staged) for _ in range(min(left, _RUNS_IN_FLIGHT))]
                self._backend.finish()
                runs += [times() for times in started]
        medians = (statistics.median(times) for times in zip(*runs[1:], strict=True))
        return [next(medians) if all(launch.global_size) else 0.0 for launch in self.plan.launches]

    def _build(self, progress: Progress | None) -> list[Built]:
        """One kernel object for each launch, so that each keeps its own arguments."""
        programs = []
        for kernel in self.plan.kernels:
            programs.append(self._backend.program(kernel))
            if progress:
                progress(len(programs), len(self.plan.kernels))
        built = []
        for launch in self.plan.launches:
            name = self.plan.kernels[launch.kernel].name
            with reporting(self.device, f"create kernel {name}"):
                built.append(self._backend.kernel(programs[launch.kernel], name))
            check_built(built[-1], launch, self.device)
        return built

    def _allocate(self) -> dict[int, Allocation]:
        memories = allocate(self._backend, self.plan, self.sharing)
        for index, array in self.plan.constants.items():
            memories[index].write(memories[index].stage(array, constant=True))
        self._backend.finish()
        return memories

    def _bind_arguments(self) -> None:
        for kernel, launch in zip(self._kernels, self.plan.launches, strict=True):
            arguments = [
                np.array(one.value, one.dtype).tobytes()
                if isinstance(one, Scalar)
                else self._memories[one].handle
                for one in launch.arguments
            ]
            with reporting(self.device, f"set the arguments of kernel {kernel.name}"):
                self._backend.bind(kernel.handle, arguments)

    def _stage(self, arrays: list[np.ndarray]) -> list[Handle]:
        ports = zip(self.plan.inputs, arrays, strict=True)
        return [self._memories[port.memory].stage(array) for port, array in ports]

    def _enqueue(self, staged: list[Handle]) -> Callable[[], list[float]]:
        """Uploads the inputs, whose memory the last run reused, and starts the launches with work-items."""
        if self._poison:
            for index, memory in self._memories.items():
                if index not in self.plan.constants:
                    memory.poison()
        for port, data in zip(self.plan.inputs, staged, strict=True):
            self._memories[port.memory].write(data)
        launches = zip(self._kernels, self.plan.launches, strict=True)
        return self._backend.launch(
            [(kernel.handle, one) for kernel, one in launches if all(one.global_size)]
        )


@contextmanager
def reporting(device: Device, action: str) -> Iterator[None]:
    try:
        yield
    except (cl.Error, DriverError) as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"device {device.id} could not {action}: {cause}") from error
