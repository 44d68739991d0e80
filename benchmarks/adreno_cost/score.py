"""Scores one launch: compile it, bind its arguments, walk it, price it."""

from __future__ import annotations

import contextlib
import functools
import math
import struct
from typing import NamedTuple

from . import Unsupported, frontend, ir3, isa
from .launch import Argument, Launch, Program, Triple
from .roofline import Cost, Gpu, price
from .translate import GLOBAL_OFFSET_AT, GLOBAL_SIZE_AT, is_image, slots
from .walk import walk

DEFAULT_GROUP, LARGEST_GROUP = 128, 1024
LOCAL_POINTER = "ptr addrspace(3)"


def default_local_size(global_size: Triple) -> Triple:
    """For a launch that leaves it to the driver: the largest group up to DEFAULT_GROUP that divides the grid."""
    xs, ys, zs = ([n for n in range(1, DEFAULT_GROUP + 1) if total % n == 0] for total in global_size)
    return max(
        ((x, y, z) for x in xs for y in ys for z in zs if x * y * z <= DEFAULT_GROUP),
        key=lambda s: (math.prod(s), s),
    )


@functools.cache
def function(program: Program, kernel: str, unroll: int = frontend.UNROLL) -> frontend.Function:
    return frontend.find_kernel(frontend.to_llvm(program, unroll), kernel)


@functools.cache
def compiled(
    gpu: Gpu,
    program: Program,
    kernel: str,
    unroll: int,
    local_size: Triple,
    has_offset: bool,
    local_bytes: int,
) -> tuple[ir3.Shader, list[isa.Block]]:
    shader = ir3.compile_kernel(
        gpu.gpu_id, gpu.chip_id, function(program, kernel, unroll), local_size, has_offset, local_bytes
    )
    return shader, isa.parse(shader)


def uniforms(launch: Launch, arguments: list[tuple[str, Argument | None]]) -> dict[int, int]:
    """The known 16-bit pieces of the uniform buffer. Pointers get made-up addresses, for loops that run on them."""
    known = {
        GLOBAL_SIZE_AT: struct.pack("<3I", *launch.global_size),
        GLOBAL_OFFSET_AT: struct.pack("<3I", *launch.offset),
    }
    for i, ((type_, argument), at) in enumerate(
        zip(arguments, slots(function(launch.program, launch.kernel)), strict=False)
    ):
        if type_.startswith("ptr"):
            is_null = argument and not argument.memory and not any(argument.value)
            known[at] = struct.pack("<I", 0 if is_null else (i % 63 + 1) << 24)
        elif is_image(type_):
            if argument and argument.memory and argument.memory.width:
                known[at] = struct.pack("<2I", argument.memory.width, argument.memory.height)
        elif argument:
            known[at] = argument.value + bytes(-len(argument.value) % 4)
    return {
        (at + i) // 2: int.from_bytes(data[i : i + 2], "little")
        for at, data in known.items()
        for i in range(0, len(data), 2)
    }


class Score(NamedTuple):
    cost: Cost
    shader: ir3.Shader


def score_with(gpu: Gpu, launch: Launch, unroll: int) -> Score:
    local_size = launch.local_size or default_local_size(launch.global_size)
    if math.prod(local_size) > LARGEST_GROUP:
        raise Unsupported(f"a work-group of more than {LARGEST_GROUP}")
    types = [type_ for type_, _ in function(launch.program, launch.kernel).parameters]
    arguments = list(zip(types, launch.arguments + (None,) * len(types), strict=False))
    local_bytes = sum(x.size for type_, x in arguments if x and type_ == LOCAL_POINTER)
    shader, blocks = compiled(
        gpu, launch.program, launch.kernel, unroll, local_size, any(launch.offset), local_bytes
    )
    profile = walk(blocks, uniforms(launch, arguments), launch.global_size, local_size, shader.wave_size)
    images = [x and x.memory for type_, x in arguments if is_image(type_)]
    buffers = [x and x.memory for type_, x in arguments if type_.startswith("ptr")]
    return Score(price(gpu, shader, blocks, profile, images, buffers), shader)


def score(gpu: Gpu, launch: Launch) -> Score:
    if not launch.program:
        raise Unsupported(
            "its source was not seen (a cached binary, SPIR-V or a linked program); turn the engine's cache off"
        )
    if 0 in launch.global_size:
        raise Unsupported("an empty grid")
    attempts = [score_with(gpu, launch, frontend.UNROLL)]
    if attempts[0].shader.array_bytes:
        with contextlib.suppress(Unsupported):
            attempts.append(score_with(gpu, launch, frontend.UNROLL_HARDER))
    return min(attempts, key=lambda attempt: attempt.cost.microseconds)
