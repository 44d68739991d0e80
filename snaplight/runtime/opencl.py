"""Replays a launch plan on an OpenCL device of this machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyopencl as cl

from snaplight.runtime.backend import Built, Handle
from snaplight.runtime.devices import Device, find_device
from snaplight.runtime.memory import CHANNEL_TYPES, region_of
from snaplight.runtime.plan import Image, Kernel, Launch, LaunchPlan, Triple
from snaplight.runtime.programs import build_program, shared_context
from snaplight.runtime.replay import Progress, Replay, reporting
from snaplight.runtime.sharing import row_bytes


class OpenCLRunner(Replay):
    """A `Replay` on the device that `find_device` gives for `device`."""

    def __init__(
        self,
        plan: LaunchPlan,
        device: str | None = None,
        *,
        progress: Progress | None = None,
        poison: bool = False,
    ) -> None:
        super().__init__(plan, _LocalBackend(find_device(device)), progress, poison)


class _LocalBackend:
    """A `Backend` on pyopencl. Every copy blocks."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._unfinished: list[cl.Event] = []
        with reporting(device, "load the model"):
            self._context = shared_context(device.handle)
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = cl.CommandQueue(self._context, properties=profiling)

    def program(self, kernel: Kernel) -> Handle:
        return build_program(self._context, self.device, kernel)

    def kernel(self, program: Handle, name: str) -> Built:
        kernel, info = cl.Kernel(program, name), cl.kernel_work_group_info
        largest_group = kernel.get_work_group_info(info.WORK_GROUP_SIZE, self.device.handle)
        local_bytes = kernel.get_work_group_info(info.LOCAL_MEM_SIZE, self.device.handle)
        return Built(kernel, name, largest_group, local_bytes, kernel.num_args)

    def buffer(self, nbytes: int, flags: cl.mem_flags) -> Handle:
        return cl.Buffer(self._context, flags, nbytes)

    def sub_buffer(self, buffer: Handle, offset: int, nbytes: int) -> Handle:
        return buffer.get_sub_region(offset, nbytes)

    def image(self, image: Image, flags: cl.mem_flags, over: Handle = None) -> Handle:
        texel = cl.ImageFormat(cl.channel_order.RGBA, CHANNEL_TYPES[image.dtype])
        if over is None:
            shape = region_of(image)[: 3 if image.is_array else 2]
            return cl.create_image(self._context, flags, texel, shape, is_array=image.is_array)
        layout = cl.ImageDescriptor()  # `cl.create_image` refuses a row pitch without a host array
        layout.image_type, layout.buffer = cl.mem_object_type.IMAGE2D, over
        layout.shape, layout.pitches = region_of(image), (row_bytes(image), 0)
        return cl.Image(self._context, flags, texel, desc=layout, _through_create_image=True)

    def stage(self, data: np.ndarray, constant: bool) -> Handle:
        return data

    def write(self, memory: Handle, staged: Handle, region: Triple | None) -> None:
        self._copy(memory, staged, region)

    def read(self, memory: Handle, nbytes: int, region: Triple | None) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        self._copy(data, memory, region)
        return data

    def bind(self, kernel: Handle, position: int, argument: Handle | np.generic) -> None:
        kernel.set_arg(position, argument.tobytes() if isinstance(argument, np.generic) else argument)

    def launch(self, launches: Sequence[tuple[Handle, Launch]]) -> Callable[[], list[float]]:
        events = [
            cl.enqueue_nd_range_kernel(self._queue, kernel, launch.global_size, launch.local_size)
            for kernel, launch in launches
        ]
        self._unfinished += events
        return lambda: [(event.profile.end - event.profile.start) / 1e3 for event in events]

    def finish(self) -> None:
        events, self._unfinished = self._unfinished, []
        self._queue.finish()
        if events:
            cl.wait_for_events(events)  # `finish` may succeed after the driver has aborted a kernel

    def _copy(self, to: Handle, source: Handle, region: Triple | None) -> None:
        if region:
            cl.enqueue_copy(self._queue, to, source, origin=(0, 0, 0), region=region)
        else:
            cl.enqueue_copy(self._queue, to, source)
