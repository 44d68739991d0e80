"""Images and buffers on a device, and copies between them and numpy arrays."""

from __future__ import annotations

import math

import numpy as np
import pyopencl as cl

from snaplight.runtime.plan import Image, Memory, Port

_CHANNEL_TYPES = {"float16": cl.channel_type.HALF_FLOAT, "float32": cl.channel_type.FLOAT}


class Allocation:
    """One of a plan's memories. A tensor occupies its first bytes. Every copy blocks."""

    def __init__(self, context: cl.Context, memory: Memory, *, constant: bool) -> None:
        self._memory = memory
        flags = cl.mem_flags.READ_ONLY if constant else cl.mem_flags.READ_WRITE
        self.handle: cl.Image | cl.Buffer
        # OpenCL has no empty objects, but a kernel may still take an empty tensor as an argument.
        if isinstance(memory, Image):
            texel = cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[memory.dtype])
            self._region = max(memory.width, 1), max(memory.height, 1), max(memory.depth, 1)
            self.handle = cl.create_image(context, flags, texel, self._region, is_array=True)
        else:
            self.handle = cl.Buffer(context, flags, max(memory.nbytes, 1))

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
