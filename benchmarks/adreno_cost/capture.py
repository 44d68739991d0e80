"""Runs a command under the recording layer and turns its trace into launches."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from .launch import Argument, Launch, Memory, Program


def layer_library() -> Path:
    """The compiled layer, built into the cache on first use."""
    source = Path(__file__).with_name("layer.c")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "adreno-cost"
    library = cache / f"layer-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", partial], check=True)
        partial.rename(library)
    return library


def record(command: list[str], trace: Path, dry: bool) -> int:
    """Runs the command, with its output on stderr, and returns its exit status."""
    trace.write_text("")
    layers = [str(layer_library()), *filter(None, [os.environ.get("OPENCL_LAYERS")])]
    env = dict(
        os.environ,
        OPENCL_LAYERS=":".join(layers),
        ADRENO_COST_TRACE=str(trace.resolve()),
        PYOPENCL_NO_CACHE="1",
    )
    if dry:
        env["ADRENO_COST_DRY"] = "1"
    return subprocess.run(command, env=env, stdout=sys.stderr).returncode


def read_trace(trace: Path) -> list[Launch]:
    try:
        return replay(trace.read_text().splitlines())
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{trace} is not a complete trace ({error})") from error


def replay(lines: list[str]) -> list[Launch]:
    """Follows the events. Handles are reused once released, so only the latest meaning of each one counts."""
    programs: dict[tuple[str, str], Program | None] = {}
    imported: set[tuple[str, str]] = set()
    binaries: dict[str, Program | None] = {}
    memories: dict[tuple[str, int], Memory] = {}
    arguments: dict[tuple[str, str], dict[int, Argument]] = defaultdict(dict)
    launches = []
    for line in lines:
        pid, event, handle, *fields = line.split(" ")
        key = pid, handle
        if event == "source":
            programs[key] = Program(bytes.fromhex(fields[0]).decode(errors="replace").rstrip("\0"))
            imported.discard(key)
        elif event == "build":
            if (program := programs.get(key)) and key not in imported:
                programs[key] = replace(program, options=bytes.fromhex(fields[0]).decode())
        elif event == "export":
            binaries[fields[0]] = programs.get(key)
        elif event == "import":
            programs[key] = binaries.get(fields[0])
            imported.add(key)
        elif event == "memory":
            memories[pid, int(handle)] = Memory(*map(int, fields), handle=int(handle))
        elif event == "argument":
            value = bytes.fromhex(fields[2])
            memory = memories.get((pid, int.from_bytes(value, "little"))) if len(value) == 8 else None
            arguments[key][int(fields[0])] = Argument(int(fields[1]), b"" if memory else value, memory)
        elif event == "launch":
            size, local, offset = (tuple(map(int, fields[2 + i :: 3])) for i in range(3))
            given = tuple(arguments[key].get(i) for i in range(max(arguments[key], default=-1) + 1))
            launches.append(
                Launch(
                    programs.get((pid, fields[0])),
                    fields[1],
                    size,
                    local if all(local) else None,
                    offset,
                    given,
                )
            )
        else:
            raise ValueError(f"unknown event {event!r}")
    return launches


def last_pass(launches: list[Launch]) -> list[Launch]:
    """One period of the longest run of repeats that ends the list; the whole list if nothing repeats."""
    ids: dict[tuple, int] = {}
    tail = [
        ids.setdefault((x.program, x.kernel, x.global_size, x.local_size), len(ids))
        for x in reversed(launches)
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
