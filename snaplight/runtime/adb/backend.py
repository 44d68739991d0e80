"""A `Backend` whose OpenCL calls are made by the runner on a phone."""

from __future__ import annotations

import hashlib
import struct
import threading
from collections.abc import Callable, Sequence

import numpy as np
import pyopencl as cl

from snaplight.errors import DeviceError
from snaplight.runtime.adb.building import cache_folder
from snaplight.runtime.adb.client import Phone
from snaplight.runtime.adb.describing import best_device
from snaplight.runtime.adb.installing import install
from snaplight.runtime.adb.session import Operation, Session, Slot, status_name
from snaplight.runtime.backend import Built, DriverError
from snaplight.runtime.memory import CHANNEL_TYPES, region_of
from snaplight.runtime.plan import Image, Kernel, Launch, Triple
from snaplight.runtime.programs import build_failure, options_for, source_for
from snaplight.runtime.sharing import row_bytes

_WORTH_A_FILE = 32 << 10  # bytes; a smaller constant is sent in less time than asking for it takes
_KEPT_INPUTS, _KEPT_INPUT_BYTES = 256, 64 << 20  # so that a tuner's candidates share one upload


class AdbBackend:
    """All runners on a phone share one. Hold `turn` while calling it."""

    def __init__(self, phone: Phone) -> None:
        installation = install(phone)
        self.session, self.turn = Session(phone, installation.command), threading.RLock()
        self._inputs: dict[bytes, tuple[Slot, int]] = {}  # with their sizes, the least recently used first
        try:
            self.device = best_device(self.session)
            self.session.call(Operation.OPEN_DEVICE, self.device.handle.index)
        except DriverError as error:
            raise DeviceError(f"OpenCL does not start on {phone.id} ({error}): restart the phone") from error
        handle = self.device.handle
        self._driver = repr((handle.name, handle.version, handle.driver_version, installation.firmware))

    def program(self, kernel: Kernel) -> Slot:
        source = source_for(self.device, kernel)
        recipe = b"\0".join((options_for(self.device), source.encode()))
        key = _key("program", self._driver.encode() + recipe)
        slot = self.session.new_slot()
        request = self.session.post(Operation.BUILD, slot, data=b"\0".join((key, recipe)), required=False)
        self.finish()
        if request.status:
            log = request.reply.rstrip(b"\0").decode(errors="replace").strip() or status_name(request)
            (report := cache_folder() / "failed-build.txt").write_text(f"{log}\n\n{source}")
            raise DeviceError(
                f"{build_failure(self.device, kernel, log)}; see its log and source in {report}"
            )
        return slot

    def kernel(self, program: Slot, name: str) -> Built:
        slot = self.session.new_slot()
        facts = self.session.call(Operation.MAKE_KERNEL, slot, program, data=name.encode())
        return Built(slot, name, *struct.unpack("<3Q", facts))

    def buffer(self, nbytes: int, flags: cl.mem_flags) -> Slot:
        return self._make(Operation.MAKE_BUFFER, flags, nbytes)

    def sub_buffer(self, buffer: Slot, offset: int, nbytes: int) -> Slot:
        return self._make(Operation.MAKE_SUB_BUFFER, buffer, offset, nbytes)

    def image(self, image: Image, flags: cl.mem_flags, over: Slot | None = None) -> Slot:
        kind = cl.mem_object_type.IMAGE2D_ARRAY if image.is_array else cl.mem_object_type.IMAGE2D
        texel = cl.channel_order.RGBA, CHANNEL_TYPES[image.dtype]
        rows = (0, 0) if over is None else (row_bytes(image), over)
        return self._make(Operation.MAKE_IMAGE, flags, *texel, kind, *region_of(image), *rows)

    def stage(self, data: np.ndarray, constant: bool) -> Slot:
        return self._stage_constant(data.data) if constant else self._stage_input(data.data)

    def write(self, memory: Slot, staged: Slot, region: Triple | None) -> None:
        self.session.post(Operation.WRITE, memory, staged, *region or ())

    def read(self, memory: Slot, nbytes: int, region: Triple | None) -> np.ndarray:
        return np.frombuffer(self.session.call(Operation.READ, memory, nbytes, *region or ()), np.uint8)

    def bind(self, kernel: Slot, position: int, argument: Slot | np.generic) -> None:
        if isinstance(argument, Slot):
            self.session.post(Operation.BIND, kernel, position, argument)
        else:
            self.session.post(Operation.BIND, kernel, position, data=argument.tobytes())

    def launch(self, launches: Sequence[tuple[Slot, Launch]]) -> Callable[[], list[float]]:
        words = (
            word for kernel, one in launches for word in (kernel.number, *one.global_size, *one.local_size)
        )
        request = self.session.post(Operation.LAUNCH, *words)
        return lambda: [(end - start) / 1e3 for start, end in struct.iter_unpack("<2Q", request.reply)]

    def finish(self) -> None:
        self.session.flush()

    def _make(self, operation: Operation, *words: int | Slot, data: bytes | memoryview = b"") -> Slot:
        slot = self.session.new_slot()
        self.session.post(operation, slot, *words, data=data)
        return slot

    def _stage_constant(self, data: memoryview) -> Slot:
        """A large one stays in the phone's cache, for later processes too."""
        if len(data) < _WORTH_A_FILE:
            return self._make(Operation.STAGE, data=data)
        key, slot = _key("constant", data), self.session.new_slot()
        if not self.session.call(Operation.RECALL, slot, data=key):
            self.session.post(Operation.STAGE, slot, data=data)
            self.session.post(Operation.SAVE, slot, data=key)
        return slot

    def _stage_input(self, data: memoryview) -> Slot:
        """Recent ones stay in the runner's memory. They are never written to the phone's storage."""
        key, kept = _key("input", data), self._inputs
        slot = kept.pop(key)[0] if key in kept else self._make(Operation.STAGE, data=data)
        kept[key] = slot, len(data)
        while len(kept) > _KEPT_INPUTS or sum(size for _, size in kept.values()) > _KEPT_INPUT_BYTES:
            del kept[next(iter(kept))]
        return slot


def _key(sort: str, content: bytes | memoryview) -> bytes:
    return f"{sort}-{hashlib.sha256(content).hexdigest()}".encode()
