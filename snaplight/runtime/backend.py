"""The OpenCL calls that replaying a plan takes, whether they are made in this process or on a phone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyopencl as cl

from snaplight.runtime.devices import Device
from snaplight.runtime.plan import Image, Kernel, Launch, Triple

Handle = Any  # an object of the backend's, which lives until the handle is dropped


class DriverError(Exception):
    """An OpenCL call failed."""


@dataclass(frozen=True)
class Built:
    """A kernel object, and what only the compiler knows of it."""

    handle: Handle
    name: str
    largest_group: int
    local_bytes: int
    arguments: int


class Backend(Protocol):
    """Calls take effect in order. One that returns no data may report its failure as late as `finish`."""

    device: Device

    def program(self, kernel: Kernel) -> Handle: ...

    def kernel(self, program: Handle, name: str) -> Built: ...

    def buffer(self, nbytes: int, flags: cl.mem_flags) -> Handle: ...

    def sub_buffer(self, buffer: Handle, offset: int, nbytes: int) -> Handle: ...

    def image(self, image: Image, flags: cl.mem_flags, over: Handle = None) -> Handle:
        """`over` is a buffer that holds the rows, `sharing.row_bytes` apart."""

    def stage(self, data: np.ndarray, constant: bool) -> Handle:
        """Brings bytes to where `write` can copy them from, any number of times."""

    def write(self, memory: Handle, staged: Handle, region: Triple | None) -> None:
        """`region` is None for a buffer."""

    def read(self, memory: Handle, nbytes: int, region: Triple | None) -> np.ndarray: ...

    def bind(self, kernel: Handle, position: int, argument: Handle | np.generic) -> None: ...

    def launch(self, launches: Sequence[tuple[Handle, Launch]]) -> Callable[[], list[float]]:
        """After `finish`, the result gives each launch's microseconds."""

    def finish(self) -> None: ...
