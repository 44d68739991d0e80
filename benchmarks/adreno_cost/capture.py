"""Runs a command under the recording layer and turns its trace into launches."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from .launch import HANDLE_BYTES, Argument, Launch, Memory, Program, Triple

Handle = tuple[str, str]  # a process, and an OpenCL object in it


def layer_library() -> Path:
    """The compiled layer, built into the user's cache on first use."""
    source = Path(__file__).with_name("layer.c")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "snaplight"
    library = cache / f"capture-layer-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["gcc", "-O2", "-shared", "-fPIC", str(source), "-o", str(partial)]
        try:
            subprocess.run(command, check=True)
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            raise OSError(
                "capturing needs gcc and the OpenCL headers: apt install gcc opencl-c-headers"
            ) from error
        partial.rename(library)
    return library


def start_trace(trace: Path, dry: bool = False) -> dict[str, str]:
    """Empties the trace, and returns the environment variables that make a process record into it."""
    trace.write_text("")
    layers = filter(None, [str(layer_library()), os.environ.get("OPENCL_LAYERS")])
    variables = {
        "OPENCL_LAYERS": ":".join(layers),
        "ADRENO_COST_TRACE": str(trace.resolve()),
        "PYOPENCL_NO_CACHE": "1",
    }
    return variables | {"ADRENO_COST_DRY": "1"} if dry else variables


def record(command: list[str], trace: Path, dry: bool) -> int:
    """Runs the command, with its output on stderr, and returns its exit status."""
    return subprocess.run(command, env=os.environ | start_trace(trace, dry), stdout=sys.stderr).returncode


def read_trace(trace: Path) -> list[Launch]:
    replay = _Replay()
    try:
        for line in trace.read_text().splitlines():
            process, event, handle, *fields = line.split(" ")
            getattr(replay, f"on_{event}")((process, handle), *fields)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{trace} is not a complete trace ({error})") from error
    return replay.launches


class _Replay:
    """Follows the events of layer.c. Handles are reused once released, so the latest meaning counts."""

    def __init__(self) -> None:
        self.programs: dict[Handle, Program | None] = {}
        self.imported: set[Handle] = set()
        self.binaries: dict[str, Program | None] = {}  # by digest
        self.memories: dict[Handle, Memory] = {}
        self.arguments: defaultdict[Handle, dict[int, Argument]] = defaultdict(dict)
        self.launches: list[Launch] = []

    def on_source(self, program: Handle, text: str) -> None:
        self.programs[program] = Program(bytes.fromhex(text).decode(errors="replace").rstrip("\0"))
        self.imported.discard(program)

    def on_build(self, program: Handle, options: str) -> None:
        if (known := self.programs.get(program)) and program not in self.imported:
            self.programs[program] = replace(known, options=bytes.fromhex(options).decode())

    def on_export(self, program: Handle, digest: str) -> None:
        self.binaries[digest] = self.programs.get(program)

    def on_import(self, program: Handle, digest: str) -> None:
        self.programs[program] = self.binaries.get(digest)
        self.imported.add(program)

    def on_memory(self, memory: Handle, *sizes: str) -> None:
        size, texel_bytes, width, height = map(int, sizes)
        self.memories[memory] = Memory(size, texel_bytes, width, height, handle=int(memory[1]))

    def on_argument(self, kernel: Handle, position: str, size: str, data: str) -> None:
        value = bytes.fromhex(data)
        as_handle = kernel[0], str(int.from_bytes(value, "little"))
        memory = self.memories.get(as_handle) if len(value) == HANDLE_BYTES else None
        self.arguments[kernel][int(position)] = Argument(int(size), b"" if memory else value, memory)

    def on_launch(self, kernel: Handle, program: str, name: str, *sizes: str) -> None:
        grid, group, offset = (_triple(sizes[i::3]) for i in range(3))
        given = self.arguments[kernel]
        arguments = tuple(given.get(i) for i in range(max(given, default=-1) + 1))
        source = self.programs.get((kernel[0], program))
        self.launches.append(Launch(source, name, grid, group if all(group) else None, offset, arguments))


def _triple(fields: tuple[str, ...]) -> Triple:
    x, y, z = map(int, fields)
    return x, y, z


def last_pass(launches: list[Launch]) -> list[Launch]:
    """One period of the longest run of repeats that ends the list; the whole list if nothing repeats."""
    numbers: dict[Launch, int] = {}
    tail = [
        numbers.setdefault(replace(launch, offset=(0, 0, 0), arguments=()), len(numbers))
        for launch in reversed(launches)
    ]
    best, covered = len(tail), 0
    for period in range(1, len(tail) // 2 + 1):
        end = period
        while end < len(tail) and tail[end] == tail[end - period]:
            end += 1
        if end >= 2 * period and end > covered:
            best, covered = period, end
        if covered == len(tail):
            break
    return launches[len(launches) - best :]
