"""A launch plan: everything that a device needs to run a model, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from snaplight.errors import InputError
from snaplight.runtime.formulas import Extent, evaluate, format_shape
from snaplight.runtime.sizing import Sizing

Triple = tuple[int, int, int]
Grid = tuple[Extent, Extent, Extent]
Sizes = Mapping[str, int]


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
    formulas: tuple[Extent, ...] | None = None  # of `shape`, if it follows the sizes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def declared(self) -> tuple[Extent, ...]:
        return self.formulas or self.shape

    def at(self, sizes: Sizes) -> Port:
        return replace(self, shape=tuple(evaluate(one, sizes) for one in self.declared), formulas=None)


@dataclass(frozen=True)
class Scalar:
    """A kernel argument that is passed by value."""

    value: int | float
    dtype: str
    formula: Extent | None = None  # of `value`, if it follows the sizes

    def at(self, sizes: Sizes) -> Scalar:
        return self if self.formula is None else Scalar(evaluate(self.formula, sizes), self.dtype)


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
    grid: Grid | None = None  # the formulas of `global_size`, if it follows the sizes

    def at(self, sizes: Sizes) -> Launch:
        arguments = tuple(one.at(sizes) if isinstance(one, Scalar) else one for one in self.arguments)
        global_size = global_size_at(self.grid or self.global_size, sizes)
        return Launch(self.kernel, arguments, global_size, self.local_size)


def global_size_at(grid: Grid, sizes: Sizes) -> Triple:
    x, y, z = (max(0, evaluate(one, sizes)) for one in grid)
    return x, y, z


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    """Each tensor has a memory of its own here. The runner decides which of them share storage.

    With bounds, memories suit any sizes, and shapes, scalars and global sizes are those of `sizing.largest`.
    """

    kernels: tuple[Kernel, ...]
    memories: tuple[Memory, ...]
    constants: Mapping[int, np.ndarray]  # by memory
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    launches: tuple[Launch, ...]
    sizing: Sizing = field(default_factory=Sizing)
    caches: Mapping[str, int] = field(default_factory=dict)  # the memory of each, by its input's name
    # For a run that adds one position to the caches. It has the same kernels, memories and constants.
    step: LaunchPlan | None = None
    tables: tuple[str, ...] = ()  # on Hexagon, the inputs whose entries a kernel follows as pointers

    @property
    def routes(self) -> tuple[LaunchPlan, ...]:
        """The lists of launches, of which a run takes one."""
        return (self,) if self.step is None else (self, self.step)

    @property
    def lasting(self) -> set[int]:
        """The memories whose contents outlive a run."""
        return {*self.constants, *self.caches.values()}

    def route(self, sizes: Sizes) -> LaunchPlan:
        """The one that these sizes take. Raises InputError if the model cannot take them."""
        self.sizing.check(sizes)
        if self.step is None or evaluate(self.sizing.added, sizes) != 1:
            return self
        return self.step.route({name: sizes[name] for name in self.step.sizing.bounds})

    def at(self, sizes: Sizes) -> LaunchPlan:
        """The fixed plan that a run with these sizes replays."""
        route = self.route(sizes)
        return LaunchPlan(
            self.kernels,
            self.memories,
            self.constants,
            tuple(port.at(sizes) for port in route.inputs),
            tuple(port.at(sizes) for port in route.outputs),
            tuple(launch.at(sizes) for launch in route.launches),
            caches=self.caches,
        )

    def sizes_of(self, shapes: Sequence[tuple[int, ...]], cached: int = 0) -> dict[str, int]:
        """From the shape of each input and the caches' length. Raises InputError if they disagree."""
        given = [(port.name, port.declared, shape) for port, shape in zip(self.inputs, shapes, strict=True)]
        sizes = self.sizing.read(given, cached)
        for name, declared, shape in given:
            if (wanted := tuple(evaluate(one, sizes) for one in declared)) != shape:
                raise InputError(
                    f"input {name!r} has shape {format_shape(shape)}, "
                    f"but the model takes {format_shape(declared)}, which is {format_shape(wanted)}"
                )
        return sizes
