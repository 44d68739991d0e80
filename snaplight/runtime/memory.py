"""Images and buffers on a device, and copies between them and numpy arrays."""

from __future__ import annotations

import math

import numpy as np
import pyopencl as cl

from snaplight.runtime.plan import Image, LaunchPlan, Memory, Port, Triple
from snaplight.runtime.sharing import Arena, Pool, row_bytes, span_bytes

_CHANNEL_TYPES = {"float16": cl.channel_type.HALF_FLOAT, "float32": cl.channel_type.FLOAT}


def allocate(context: cl.Context, plan: LaunchPlan, sharing: Arena | Pool) -> dict[int, Allocation]:
    """Storage for each memory that the plan uses."""
    flags = cl.mem_flags
    made = {
        number: Allocation.new(context, plan.memories[number], flags.READ_ONLY) for number in plan.constants
    }
    if isinstance(sharing, Pool):
        objects = [Allocation.new(context, memory, flags.READ_WRITE) for memory in sharing.objects]
        return made | {number: objects[slot] for number, slot in sharing.slots.items()}
    arena = cl.Buffer(context, flags.READ_WRITE, sharing.nbytes)
    for number, offset in sharing.offsets.items():
        memory = plan.memories[number]
        part = arena.get_sub_region(offset, span_bytes(memory))
        if isinstance(memory, Image):
            made[number] = Allocation(_image_over(part, memory), memory, part)
        else:
            made[number] = Allocation(part, memory)
    return made


def _image_over(buffer: cl.Buffer, image: Image) -> cl.Image:
    """`cl.create_image` refuses a row pitch without a host array."""
    layout = cl.ImageDescriptor()
    layout.image_type, layout.buffer = cl.mem_object_type.IMAGE2D, buffer
    layout.shape, layout.pitches = _region(image), (row_bytes(image), 0)
    flags = cl.mem_flags.READ_WRITE
    return cl.Image(buffer.context, flags, _texel(image), desc=layout, _through_create_image=True)


def _texel(image: Image) -> cl.ImageFormat:
    return cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[image.dtype])


def _region(image: Image) -> Triple:
    """OpenCL has no empty objects, but a kernel may still take an empty tensor as an argument."""
    return max(image.width, 1), max(image.height, 1), max(image.depth, 1)


class Allocation:
    """A device object, whose first bytes hold a tensor. Every copy blocks."""

    def __init__(
        self, handle: cl.Image | cl.Buffer, memory: Memory, backing: cl.Buffer | None = None
    ) -> None:
        self.handle, self._memory, self._backing = handle, memory, backing
        self._region = _region(memory) if isinstance(memory, Image) else (0, 0, 0)

    @classmethod
    def new(cls, context: cl.Context, memory: Memory, flags: cl.mem_flags) -> Allocation:
        if not isinstance(memory, Image):
            return cls(cl.Buffer(context, flags, max(memory.nbytes, 1)), memory)
        shape = _region(memory)[: 3 if memory.is_array else 2]
        return cls(cl.create_image(context, flags, _texel(memory), shape, is_array=memory.is_array), memory)

    def write(self, queue: cl.CommandQueue, array: np.ndarray) -> None:
        if array.size == 0:
            return
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if isinstance(self.handle, cl.Image):
            if data.size < self._memory.nbytes:
                data = np.pad(data, (0, self._memory.nbytes - data.size))
            cl.enqueue_copy(queue, self.handle, data, origin=(0, 0, 0), region=self._region)
        else:
            cl.enqueue_copy(queue, self.handle, data)

    def read(self, queue: cl.CommandQueue, port: Port) -> np.ndarray:
        if port.nbytes == 0:
            return np.empty(port.shape, port.dtype)
        if isinstance(self.handle, cl.Image):
            data = np.empty(self._memory.nbytes, np.uint8)
            cl.enqueue_copy(queue, data, self.handle, origin=(0, 0, 0), region=self._region)
        else:
            data = np.empty(port.nbytes, np.uint8)
            cl.enqueue_copy(queue, data, self.handle)
        return np.frombuffer(data.data, port.dtype, math.prod(port.shape)).reshape(port.shape)

    def poison(self, queue: cl.CommandQueue) -> None:
        """Sets every bit, which is NaN in floats of any width."""
        self.write(queue, np.full(self._memory.nbytes, 0xFF, np.uint8))
