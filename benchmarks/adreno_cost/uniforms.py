"""The uniform buffer, in which a kernel finds its global size, its global offset and then its arguments."""

from __future__ import annotations

import struct

from .launch import Argument, Launch
from .llvm import Function, is_image, is_pointer, layout, round_up

GLOBAL_SIZE_AT, GLOBAL_OFFSET_AT, PARAMETERS_AT = 0, 16, 32


def parameter_offsets(function: Function) -> list[int]:
    offsets = [PARAMETERS_AT]
    for parameter in function.parameters:
        offsets.append(offsets[-1] + round_up(layout(parameter.type, {}).size, 8))
    return offsets[:-1]


def bound_arguments(function: Function, launch: Launch) -> list[tuple[str, Argument | None]]:
    """Each parameter's type, and its argument if the launch gave one."""
    given = dict(enumerate(launch.arguments))
    return [(parameter.type, given.get(i)) for i, parameter in enumerate(function.parameters)]


def known_uniforms(function: Function, launch: Launch) -> dict[int, int]:
    """The known 16-bit pieces of the buffer. Pointers get made-up addresses, for loops that run on them."""
    known = {
        GLOBAL_SIZE_AT: struct.pack("<3I", *launch.global_size),
        GLOBAL_OFFSET_AT: struct.pack("<3I", *launch.offset),
    }
    offsets = parameter_offsets(function)
    for i, (type_, argument) in enumerate(bound_arguments(function, launch)):
        if is_pointer(type_):
            is_null = argument and not argument.memory and not any(argument.value)
            known[offsets[i]] = struct.pack("<I", 0 if is_null else (i % 63 + 1) << 24)
        elif is_image(type_):
            if argument and argument.memory and argument.memory.width:
                known[offsets[i]] = struct.pack("<2I", argument.memory.width, argument.memory.height)
        elif argument:
            known[offsets[i]] = argument.value + bytes(-len(argument.value) % 4)
    return {
        (at + i) // 2: int.from_bytes(data[i : i + 2], "little")
        for at, data in known.items()
        for i in range(0, len(data), 2)
    }
