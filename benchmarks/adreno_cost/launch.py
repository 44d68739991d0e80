"""What the model needs to know about one kernel launch."""

from __future__ import annotations

from dataclasses import dataclass, field

Triple = tuple[int, int, int]
HANDLE_BYTES = 8  # of a cl_mem argument


@dataclass(frozen=True)
class Program:
    source: str
    options: str = ""


@dataclass(frozen=True)
class Memory:
    """A buffer, or an image when `texel` (bytes per texel) is not zero."""

    size: int
    texel: int = 0
    width: int = 0
    height: int = 0
    handle: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Argument:
    """One clSetKernelArg: a memory object, a scalar's bytes, or only a size for __local memory."""

    size: int
    value: bytes = b""
    memory: Memory | None = None


@dataclass(frozen=True)
class Launch:
    program: Program | None  # None when its source was never seen
    kernel: str
    global_size: Triple
    local_size: Triple | None
    offset: Triple = (0, 0, 0)
    arguments: tuple[Argument | None, ...] = ()


@dataclass(frozen=True)
class Variant:
    """What a kernel's machine code depends on, besides its source and the GPU."""

    local_size: Triple
    has_offset: bool
    local_bytes: int  # of __local arguments
