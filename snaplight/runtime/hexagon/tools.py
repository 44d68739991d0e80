"""Finds and calls the linker and the emulator."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from snaplight.errors import DeviceError


def find_qemu() -> str:
    if found := shutil.which("qemu-hexagon") or shutil.which("qemu-hexagon-static"):
        return found
    raise DeviceError("running Hexagon code needs qemu-hexagon: install it with `apt install qemu-user`")


def find_zig(extra: str = "hexagon") -> str:
    spec = importlib.util.find_spec("ziglang")
    if spec and spec.origin and (found := shutil.which("zig", path=Path(spec.origin).parent)):
        return found
    raise DeviceError(f"linking needs zig: install it with `pip install 'snaplight[{extra}]'`")


def link(objects: Sequence[bytes], command: Sequence[str | Path]) -> bytes:
    """What a zig command makes of these objects. Zig caches, under a lock, the C that it compiles."""
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{number}.o" for number in range(len(objects))]
        for name, code in zip(names, objects, strict=True):
            Path(folder, name).write_bytes(code)
        done = subprocess.run(
            [find_zig(), *command, *names, "-o", "linked"], cwd=folder, capture_output=True, text=True
        )
        if done.returncode:
            cause = done.stderr.partition("error: ")[2] or done.stderr
            raise DeviceError(f"zig could not link the kernels: {cause.partition(os.linesep)[0]}")
        return Path(folder, "linked").read_bytes()
