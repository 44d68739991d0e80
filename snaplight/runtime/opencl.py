"""Replays a launch plan on an OpenCL device."""

from __future__ import annotations

import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

import numpy as np
import pyopencl as cl

from snaplight.errors import DeviceError, InputError
from snaplight.runtime.checks import check_built, check_plan, sharing_on
from snaplight.runtime.devices import find_device
from snaplight.runtime.inputs import checked_inputs
from snaplight.runtime.memory import Allocation, allocate
from snaplight.runtime.plan import LaunchPlan, Scalar
from snaplight.runtime.programs import build_program, shared_context

Progress = Callable[[int, int], None]


class OpenCLRunner:
    """A plan that is built, allocated and ready to run. Threads may share one: their runs take turns.

    `progress` is called with (built, total) after each kernel is built. `poison` fills all memory but the
    constants with NaN before each run, which exposes a kernel that reads or leaves what nothing wrote.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        device: str | None = None,
        *,
        progress: Progress | None = None,
        poison: bool = False,
    ) -> None:
        self.plan = plan
        self.device = find_device(device)
        self._poison = poison
        self._lock = threading.Lock()
        check_plan(plan, self.device)
        self.sharing = sharing_on(plan, self.device)
        with self._reporting("load the model"):
            self._context = shared_context(self.device.handle)
            self._queue = cl.CommandQueue(self._context)
            self._kernels = self._build(progress)
            self._memories = self._allocate()
            self._bind_arguments()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Takes and returns arrays in the order of the plan's ports. Each output is a new array."""
        arrays = checked_inputs(self.plan.inputs, inputs)
        with self._lock, self._reporting("run the model"):
            self._enqueue(self._queue, arrays)
            self._queue.finish()
            return [self._memories[port.memory].read(self._queue, port) for port in self.plan.outputs]

    def profile(self, inputs: Sequence[np.ndarray], repeat: int) -> list[float]:
        """The median microseconds that the device spends on each launch, over `repeat` runs."""
        if not isinstance(repeat, Integral) or repeat < 1:
            raise InputError(f"repeat must be a whole number of at least 1, not {repeat}")
        arrays = checked_inputs(self.plan.inputs, inputs)
        with self._lock, self._reporting("profile the model"):
            queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            _warm_up, *runs = [self._timed_run(queue, arrays) for _ in range(repeat + 1)]
        return [statistics.median(times) for times in zip(*runs, strict=True)]

    def _build(self, progress: Progress | None) -> list[cl.Kernel]:
        """One kernel object for each launch, so that each keeps its own arguments."""
        programs = []
        for kernel in self.plan.kernels:
            programs.append(build_program(self._context, self.device, kernel))
            if progress:
                progress(len(programs), len(self.plan.kernels))
        built = []
        for launch in self.plan.launches:
            name = self.plan.kernels[launch.kernel].name
            with self._reporting(f"create kernel {name}"):
                built.append(cl.Kernel(programs[launch.kernel], name))
            check_built(built[-1], launch, self.device)
        return built

    def _allocate(self) -> dict[int, Allocation]:
        memories = allocate(self._context, self.plan, self.sharing)
        for index, array in self.plan.constants.items():
            memories[index].write(self._queue, array)
        return memories

    def _bind_arguments(self) -> None:
        for kernel, launch in zip(self._kernels, self.plan.launches, strict=True):
            with self._reporting(f"set the arguments of kernel {kernel.function_name}"):
                for position, argument in enumerate(launch.arguments):
                    if isinstance(argument, Scalar):
                        kernel.set_arg(position, np.array(argument.value, argument.dtype).tobytes())
                    else:
                        kernel.set_arg(position, self._memories[argument].handle)

    def _enqueue(self, queue: cl.CommandQueue, arrays: list[np.ndarray]) -> list[cl.Event | None]:
        """Uploads the inputs and starts every launch. One with no work-items has no event."""
        if self._poison:
            for index, memory in self._memories.items():
                if index not in self.plan.constants:
                    memory.poison(queue)
        for port, array in zip(self.plan.inputs, arrays, strict=True):
            self._memories[port.memory].write(queue, array)
        return [
            cl.enqueue_nd_range_kernel(queue, kernel, launch.global_size, launch.local_size)
            if all(launch.global_size)
            else None
            for kernel, launch in zip(self._kernels, self.plan.launches, strict=True)
        ]

    def _timed_run(self, queue: cl.CommandQueue, arrays: list[np.ndarray]) -> list[float]:
        events = self._enqueue(queue, arrays)
        queue.finish()
        return [0.0 if event is None else (event.profile.end - event.profile.start) / 1e3 for event in events]

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            cause = str(error).partition("\n")[0]
            raise DeviceError(f"device {self.device.id} could not {action}: {cause}") from error
