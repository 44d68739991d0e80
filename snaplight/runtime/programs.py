"""Builds OpenCL programs from source."""

from __future__ import annotations

import functools
import re

import pyopencl as cl
from pyopencl._cl import _Program as Program

from snaplight.errors import DeviceError
from snaplight.runtime.devices import Device
from snaplight.runtime.plan import Kernel

# Intel's CPU compiler vectorises across work-items, which takes it 10 s or more on an unrolled image kernel
# and gains nothing. It leaves a kernel alone that says it is vectorised already.
_ALREADY_VECTORISED = "__kernel __attribute__((vec_type_hint(float4)))"

# Its optimiser may give every work-item the last one's copy of a total that is kept across barriers, unless
# the total stays in memory.
_TOTAL = re.compile(r"^ +(float4?) (total\w*)\[\d+\];", re.MULTILINE)
_IN_MEMORY = r"\g<0> \1* volatile \2_address = \2;"

# Oclgrind ignores the -w option, and prints its count of warnings on stderr.
_NO_WARNINGS = '#pragma clang diagnostic ignored "-Weverything"\n#line 1\n'


@functools.cache
def shared_context(handle: cl.Device) -> cl.Context:
    """One context for each device, so that runners can share built programs."""
    return cl.Context([handle])


def source_for(device: Device, kernel: Kernel) -> str:
    """The text that this device compiles."""
    if (device.driver, device.kind) == ("intel", "cpu"):
        source = (
            _TOTAL.sub(_IN_MEMORY, kernel.source) if kernel.source.count("barrier(") > 1 else kernel.source
        )
        return re.sub(r"\b__kernel\b", _ALREADY_VECTORISED, source)
    if device.driver == "oclgrind":
        return _NO_WARNINGS + kernel.source
    return kernel.source


def options_for(device: Device) -> bytes:
    options = b"-w"  # some drivers print warnings on stderr
    if device.driver == "oclgrind":
        options += b" -cl-opt-disable"  # its optimiser makes 2-bit integers, which it then runs wrongly
    return options


@functools.lru_cache(maxsize=256)
def build_program(context: cl.Context, device: Device, kernel: Kernel) -> Program:
    # pyopencl's public Program turns every build log into a warning, and locks a cache on disk.
    program = Program(context, source_for(device, kernel))
    try:
        program._build(options_for(device))
    except cl.Error as error:
        log = program.get_build_info(device.handle, cl.program_build_info.LOG)
        raise DeviceError(build_failure(device, kernel, f"{log}\n{error}")) from error
    return program


def build_failure(device: Device, kernel: Kernel, log: str) -> str:
    return f"kernel {kernel.name} does not build on device {device.id}: {first_error(log)}"


def first_error(log: str) -> str:
    lines = log.strip().splitlines() or ["no message"]
    return next((line for line in lines if re.search(r"\berror\b", line, re.IGNORECASE)), lines[0]).strip()
