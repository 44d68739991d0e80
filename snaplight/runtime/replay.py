"""Replays a launch plan through a backend's OpenCL calls."""

from __future__ import annotations

import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

import numpy as np
import pyopencl as cl

from snaplight.errors import DeviceError, InputError, first_line
from snaplight.runtime.backend import Backend, Built, DriverError, Handle
from snaplight.runtime.binding import BoundLaunches
from snaplight.runtime.checks import check_built, check_plan, sharing_on
from snaplight.runtime.devices import Device
from snaplight.runtime.formulas import evaluate
from snaplight.runtime.inputs import checked_inputs
from snaplight.runtime.memory import Allocation, allocate
from snaplight.runtime.plan import LaunchPlan, Scalar
from snaplight.runtime.sharing import Arena, Pool

Progress = Callable[[int, int], None]

_RUNS_IN_FLIGHT = 32  # a phone's GPU slows its clock if it waits for the cable between timed runs


class Replay:
    """A plan that is built, allocated and ready to run. Threads may share one: their runs take turns.

    `progress` is called with (built, total) after each kernel is built. `poison` fills all memory but the
    constants and what the caches hold with NaN before each run, which exposes a kernel that reads or leaves
    what nothing wrote.
    """

    def __init__(self, plan: LaunchPlan, backend: Backend, progress: Progress | None, poison: bool) -> None:
        self.plan, self.device = plan, backend.device
        self.cached = 0  # positions in the caches
        self._backend, self._poison = backend, poison
        self._lock = threading.Lock()
        check_plan(plan, self.device)
        self.sharing = sharing_on(plan, self.device)
        with reporting(self.device, "load the model"):
            programs = self._build(progress)
            kernels = {route: self._kernels(route, programs) for route in plan.routes}
            self._memories = self._allocate()
            self._bound = {route: self._bind(route, kernels[route]) for route in plan.routes}

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Takes and returns arrays in the order of the plan's ports. Each output is a new array."""
        arrays = checked_inputs(self.plan.inputs, inputs)
        with self._lock, reporting(self.device, "run the model"):
            route, sizes = self._resize(arrays)
            self._enqueue(route, self._stage(route, arrays))
            self._backend.finish()
            outputs = [self._memories[port.memory].read(port.at(sizes)) for port in route.outputs]
            # Kernels only append, so what a failed run wrote is past the end and counts for nothing.
            self.cached += evaluate(self.plan.sizing.added, sizes)
            return outputs

    def profile(self, inputs: Sequence[np.ndarray], repeat: int) -> list[float]:
        """The median microseconds of each launch, over `repeat` runs. The caches do not grow."""
        if not isinstance(repeat, Integral) or repeat < 1:
            raise InputError(f"repeat must be a whole number of at least 1, not {repeat!r}")
        arrays = checked_inputs(self.plan.inputs, inputs)
        runs: list[list[float]] = []
        with self._lock, reporting(self.device, "profile the model"):
            route, _ = self._resize(arrays)
            staged = self._stage(route, arrays)
            while left := repeat + 1 - len(runs):  # the first is a warm-up
                started = [self._enqueue(route, staged) for _ in range(min(left, _RUNS_IN_FLIGHT))]
                self._backend.finish()
                runs += [times() for times in started]
            medians = (statistics.median(times) for times in zip(*runs[1:], strict=True))
            return [next(medians) if all(one.global_size) else 0.0 for _, one in self._bound[route].launches]

    def reset(self) -> None:
        """Empties the caches."""
        with self._lock:
            self.cached = 0

    def _build(self, progress: Progress | None) -> list[Handle]:
        programs = []
        for kernel in self.plan.kernels:
            programs.append(self._backend.program(kernel))
            if progress:
                progress(len(programs), len(self.plan.kernels))
        return programs

    def _kernels(self, route: LaunchPlan, programs: Sequence[Handle]) -> list[Built]:
        """One kernel object for each launch, so that each keeps its own arguments."""
        built = []
        for launch in route.launches:
            name = self.plan.kernels[launch.kernel].name
            with reporting(self.device, f"create kernel {name}"):
                built.append(self._backend.kernel(programs[launch.kernel], name))
            check_built(built[-1], launch, self.device)
        return built

    def _allocate(self) -> dict[int, Allocation]:
        try:
            memories = allocate(self._backend, self.plan, self.sharing)
            self._backend.finish()
        except (cl.Error, DriverError):
            if not isinstance(self.sharing, Arena):
                raise
            # A device may align images over buffers more coarsely than an arena, and pyopencl cannot ask it.
            self.sharing = Pool.of(self.plan)
            memories = allocate(self._backend, self.plan, self.sharing)
        for index, array in self.plan.constants.items():
            memories[index].write(memories[index].stage(array, constant=True))
        self._backend.finish()
        return memories

    def _bind(self, route: LaunchPlan, kernels: Sequence[Built]) -> BoundLaunches:
        for kernel, launch in zip(kernels, route.launches, strict=True):
            with reporting(self.device, f"set the arguments of kernel {kernel.name}"):
                for position, one in enumerate(launch.arguments):
                    if isinstance(one, Scalar):
                        self._backend.bind(kernel.handle, position, np.dtype(one.dtype).type(one.value))
                    else:
                        self._backend.bind(kernel.handle, position, self._memories[one].handle)
                self._backend.finish()
        return BoundLaunches(self._backend, [kernel.handle for kernel in kernels], route.launches)

    def _resize(self, arrays: list[np.ndarray]) -> tuple[LaunchPlan, dict[str, int]]:
        sizes = self.plan.sizes_of([array.shape for array in arrays], self.cached)
        route = self.plan.route(sizes)
        self._bound[route].resize(sizes)
        return route, sizes

    def _stage(self, route: LaunchPlan, arrays: list[np.ndarray]) -> list[Handle]:
        ports = zip(route.inputs, arrays, strict=True)
        return [self._memories[port.memory].stage(array) for port, array in ports]

    def _enqueue(self, route: LaunchPlan, staged: list[Handle]) -> Callable[[], list[float]]:
        """Uploads the inputs, whose memory the last run reused, and starts the launches with work-items."""
        if self._poison:
            kept = self.plan.lasting if self.cached else self.plan.constants
            for index, memory in self._memories.items():
                if index not in kept:
                    memory.poison()
        for port, data in zip(route.inputs, staged, strict=True):
            self._memories[port.memory].write(data)
        return self._backend.launch([one for one in self._bound[route].launches if all(one[1].global_size)])


@contextmanager
def reporting(device: Device, action: str) -> Iterator[None]:
    try:
        yield
    except (cl.Error, DriverError) as error:
        raise DeviceError(f"device {device.id} could not {action}: {first_line(error)}") from error
