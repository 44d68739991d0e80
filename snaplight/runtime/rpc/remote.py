"""The OpenCL calls of a replay, made through TVM's runtime on a server.

A kernel goes there as one of TVM's OpenCL modules, which the server's own driver builds, and is launched from
here. So no host code is involved, and the server may be of any architecture.
"""

from __future__ import annotations

import math
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from snaplight.errors import DeviceError
from snaplight.runtime.backend import Built, Handle
from snaplight.runtime.checks import parameters_of
from snaplight.runtime.devices import Device
from snaplight.runtime.dlpack import POINTER_TYPE, data_type
from snaplight.runtime.memory import region_of
from snaplight.runtime.plan import Image, Kernel, Launch, Scalar, Triple
from snaplight.runtime.replay import Progress, reporting
from snaplight.runtime.rpc.wire import Channel, Code, Type, Value, pointer, sized

_OPENCL = 4, 0  # DLPack's device type, and the first such device
DEVICE = Value(Type.DEVICE, struct.pack("<ii", *_OPENCL))
_LAUNCH_TAGS = [f"{level}.{axis}".encode() for level in ("blockIdx", "threadIdx") for axis in "xyz"]
_DELIMITER = "// Function: "  # TVM's runtime drops what comes before it
# One sample of one launch, with no least time, retries, pauses, cache flush or preparing function.
_TIMER_OPTIONS = 1, 1, 0, 0, 0, 1, 0, ""


@dataclass(frozen=True)
class Tensor:
    address: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def encode(self) -> bytes:
        layout = f"<Qiii4s{len(self.shape)}qQ"
        return struct.pack(
            layout, self.address, *_OPENCL, len(self.shape), data_type(self.dtype), *self.shape, 0
        )


@dataclass
class _Call:
    kernel: Kernel
    arguments: list[Any]


class RemoteBackend:
    """A `Backend` on one connection. TVM builds a kernel at its first launch, so `progress` is told then.

    Once it is dropped, `garbage` gets the requests that free what it made.
    """

    def __init__(
        self, channel: Channel, device: Device, garbage: list[tuple[Any, ...]], progress: Progress | None
    ) -> None:
        self.device = device
        self.timed = False  # only on request, since TVM's timer launches a kernel twice
        self._channel, self._progress = channel, progress
        self._programs = 0
        self._functions: dict[Kernel, tuple[int, int]] = {}  # to launch it, and to time it
        self._releases: list[tuple[Any, ...]] = []
        weakref.finalize(self, garbage.extend, self._releases)

    def program(self, kernel: Kernel) -> Handle:
        self._programs += 1
        return kernel

    def kernel(self, program: Handle, name: str) -> Built:
        count = len(parameters.split(",")) if (parameters := parameters_of(program).strip()) else 0
        call = _Call(program, [None] * count)
        return Built(call, name, self.device.limits.work_group_size, program.local_bytes, count)

    def buffer(self, nbytes: int, flags: int) -> Handle:
        return self._allocate(Tensor(0, (nbytes,), "uint8"), "global")

    def sub_buffer(self, buffer: Handle, offset: int, nbytes: int) -> Handle:
        raise NotImplementedError("the device says that it has no images over buffers")

    def image(self, image: Image, flags: int, over: Handle = None) -> Handle:
        return self._allocate(Tensor(0, (*region_of(image)[::-1], 4), image.dtype), "global.texture")

    def stage(self, data: np.ndarray, constant: bool) -> Handle:
        return data

    def write(self, memory: Handle, staged: Handle, region: Triple | None) -> None:
        part = memory if region else replace(memory, shape=staged.shape)
        data = staged.tobytes().ljust(part.nbytes, b"\0")
        self._channel.exchange(Code.UPLOAD, part.encode(), sized(data))

    def read(self, memory: Handle, nbytes: int, region: Triple | None) -> np.ndarray:
        part = memory if region else replace(memory, shape=(nbytes,))
        data = self._channel.exchange(Code.DOWNLOAD, part.encode(), struct.pack("<Q", nbytes))
        return np.frombuffer(data, np.uint8)

    def bind(self, kernel: Handle, position: int, argument: Handle) -> None:
        is_memory = isinstance(argument, Tensor)
        kernel.arguments[position] = pointer(argument.address) if is_memory else argument.item()

    def launch(self, launches: Sequence[tuple[Handle, Launch]]) -> Callable[[], list[float]]:
        results = [self._launch(call, launch) for call, launch in launches]
        return lambda: [struct.unpack("<d", seconds)[0] * 1e6 for seconds in results]

    def finish(self) -> None:
        self._channel.request(Code.SYNC, DEVICE, pointer(0))

    def _launch(self, call: _Call, launch: Launch) -> Any:
        groups = (total // local for total, local in zip(launch.global_size, launch.local_size, strict=True))
        with reporting(self.device, f"run kernel {call.kernel.name}"):
            if call.kernel not in self._functions:
                self._load(call.kernel, launch)
            function = self._functions[call.kernel][self.timed]
            return self._channel.call(function, *call.arguments, *groups, *launch.local_size)

    def _load(self, kernel: Kernel, launch: Launch) -> None:
        made = self._make("ffi.Module.load_from_bytes.opencl", module_bytes(kernel, launch.arguments))
        module = pointer(made, Type.MODULE)
        self._functions[kernel] = (
            self._make("tvm.rpc.server.ModuleGetFunction", module, kernel.name, 0),
            self._make("runtime.RPCTimeEvaluator", module, kernel.name, *_OPENCL, *_TIMER_OPTIONS),
        )
        if self._progress:
            self._progress(len(self._functions), self._programs)

    def _allocate(self, tensor: Tensor, scope: str) -> Tensor:
        address = self._channel.request(Code.ALLOCATE, Value(Type.TENSOR, tensor.encode()), scope)
        self._releases.append((Code.FREE_DATA, DEVICE, pointer(address)))
        return replace(tensor, address=address)

    def _make(self, name: str, *arguments: Any) -> int:
        if not (function := self._channel.function(name)):
            raise DeviceError(f"the RPC server's TVM has no {name}: it must be version 0.27")
        handle = self._channel.call(function, *arguments)
        self._releases.append((Code.FREE_HANDLE, pointer(handle)))
        return handle


def module_bytes(kernel: Kernel, arguments: Sequence[int | Scalar]) -> bytes:
    """An OpenCL module as TVM saves it: its format, the signature of each function, and the source."""

    def array(items: Sequence[bytes]) -> bytes:
        return struct.pack("<Q", len(items)) + b"".join(items)

    # TVM's runtime allocates only arrays. A flat image becomes one layer, which its kernels call 0.
    source = kernel.source.replace("image2d_t", "image2d_array_t").replace("(coord).xy", "(coord)")
    source = f"{_DELIMITER}{kernel.name}\n{source.replace(_DELIMITER, '// ')}"
    name = sized(kernel.name.encode())
    types = [data_type(one.dtype) if isinstance(one, Scalar) else POINTER_TYPE for one in arguments]
    no_extras = [bytes(4)] * len(types)
    signature = name + array(types) + array([sized(tag) for tag in _LAUNCH_TAGS]) + array(no_extras)
    return sized(b"cl") + array([name + signature]) + sized(source.encode())
