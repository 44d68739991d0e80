"""Images and buffers on a device, and copies between them and numpy arrays."""

from __future__ import annotations

import math

import numpy as np
import pyopencl as cl

from snaplight.runtime.backend import Backend, Handle
from snaplight.runtime.plan import Image, LaunchPlan, Memory, Port, Triple
from snaplight.runtime.sharing import Arena, Pool, span_bytes

CHANNEL_TYPES = {"float16": cl.channel_type.HALF_FLOAT, "float32": cl.channel_type.FLOAT}


def allocate(backend: Backend, plan: LaunchPlan, sharing: Arena | Pool) -> dict[int, Allocation]:
    """Storage for each memory that the plan uses."""
    flags = cl.mem_flags
    lasting = dict.fromkeys(plan.constants, flags.READ_ONLY)
    lasting |= dict.fromkeys(plan.caches.values(), flags.READ_WRITE)
    made = {number: Allocation.new(backend, plan.memories[number], one) for number, one in lasting.items()}
    if isinstance(sharing, Pool):
        objects = [Allocation.new(backend, memory, flags.READ_WRITE) for memory in sharing.objects]
        return made | {number: objects[slot] for number, slot in sharing.slots.items()}
    arena = backend.buffer(sharing.nbytes, flags.READ_WRITE)
    for number, offset in sharing.offsets.items():
        memory = plan.memories[number]
        part = backend.sub_buffer(arena, offset, span_bytes(memory))
        handle = backend.image(memory, flags.READ_WRITE, part) if isinstance(memory, Image) else part
        made[number] = Allocation(backend, handle, memory, backing=(part, arena))
    return made


def region_of(image: Image) -> Triple:
    """OpenCL has no empty objects, but a kernel may still take an empty tensor as an argument."""
    return max(image.width, 1), max(image.height, 1), max(image.depth, 1)


class Allocation:
    """A device object, whose first bytes hold a tensor."""

    def __init__(
        self, backend: Backend, handle: Handle, memory: Memory, backing: tuple[Handle, ...] = ()
    ) -> None:
        self.handle, self._backend, self._memory, self._backing = handle, backend, memory, backing
        self._region = region_of(memory) if isinstance(memory, Image) else None

    @classmethod
    def new(cls, backend: Backend, memory: Memory, flags: cl.mem_flags) -> Allocation:
        if isinstance(memory, Image):
            return cls(backend, backend.image(memory, flags), memory)
        return cls(backend, backend.buffer(max(memory.nbytes, 1), flags), memory)

    def stage(self, array: np.ndarray, constant: bool = False) -> Handle | None:
        """What `write` takes to put this array here."""
        if array.size == 0:
            return None
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if self._region and data.size < self._memory.nbytes:
            data = np.pad(data, (0, self._memory.nbytes - data.size))
        return self._backend.stage(data, constant)

    def write(self, staged: Handle | None) -> None:
        if staged is not None:
            self._backend.write(self.handle, staged, self._region)

    def read(self, port: Port) -> np.ndarray:
        if port.nbytes == 0:
            return np.empty(port.shape, port.dtype)
        nbytes = self._memory.nbytes if self._region else port.nbytes
        data = self._backend.read(self.handle, nbytes, self._region)
        return np.frombuffer(data.data, port.dtype, math.prod(port.shape)).reshape(port.shape)

    def poison(self) -> None:
        """Sets every bit, which is NaN in floats of any width."""
        self.write(self.stage(np.full(self._memory.nbytes, 0xFF, np.uint8)))
