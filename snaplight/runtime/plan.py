"""A launch plan: everything that a device needs to run a model, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Image:
    """An RGBA `image2d_array_t` or `image2d_t`. The elements of a port or constant fill it row by row."""

    width: int
    height: int
    depth: int
    dtype: str  # "float16" or "float32"
    is_array: bool = True

    @property
    def texel_bytes(self) -> int:
        return 4 * np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.width * self.height * self.depth * self.texel_bytes


@dataclass(frozen=True)
class Buffer:
    """Plain global memory."""

    nbytes: int


Memory = Image | Buffer


@dataclass(frozen=True)
class Port:
    """An input or output of the model. `memory` indexes `LaunchPlan.memories`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    memory: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Scalar:
    """A kernel argument that is passed by value."""

    value: int | float
    dtype: str


@dataclass(frozen=True)
class Kernel:
    """One program that defines the kernel `name`, in OpenCL C unless a subclass says otherwise."""

    name: str
    source: str
    local_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class HexagonKernel(Kernel):
    """A packed function. `source` is its assembly for the chip, and `code` what the emulator runs."""

    code: bytes  # an ELF object
    params: tuple[tuple[tuple[int, ...], str], ...]  # the shape and dtype of each
    stand_in: str = ""  # if `code` is not `source`: which build it is, and why


@dataclass(frozen=True)
class Launch:
    """One enqueue. `kernel` indexes `LaunchPlan.kernels`, and an integer argument its `memories`."""

    kernel: int
    arguments: tuple[int | Scalar, ...]
    global_size: Triple
    local_size: Triple


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    """Each tensor has a memory of its own here. The runner decides which of them share storage."""

    kernels: tuple[Kernel, ...]
    memories: tuple[Memory, ...]
    constants: Mapping[int, np.ndarray]  # by memory
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    launches: tuple[Launch, ...]
