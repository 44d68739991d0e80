"""A launch plan: everything that a device needs to run a model, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Image:
    """An RGBA `image2d_array_t`. Its tensor's elements fill it in row-major order."""

    width: int
    height: int
    depth: int
    dtype: str  # "float16" or "float32"

    @property
    def nbytes(self) -> int:
        return self.width * self.height * self.depth * 4 * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Buffer:
    """Plain global memory. A tensor may be smaller than the buffer that holds it."""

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
    """One OpenCL program that defines the kernel `name`."""

    name: str
    source: str
    local_bytes: int = 0


@dataclass(frozen=True)
class Launch:
    """One enqueue. `kernel` indexes `LaunchPlan.kernels`, and an integer argument its `memories`."""

    kernel: int
    arguments: tuple[int | Scalar, ...]
    global_size: Triple
    local_size: Triple


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    kernels: tuple[Kernel, ...]
    memories: tuple[Memory, ...]
    constants: Mapping[int, np.ndarray]  # by memory
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    launches: tuple[Launch, ...]
