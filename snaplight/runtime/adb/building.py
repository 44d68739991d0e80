"""Compiles runner.c for a device, once."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from snaplight.errors import DeviceError
from snaplight.runtime.adb.client import sdk_folders
from snaplight.runtime.hexagon.tools import find_zig
from snaplight.runtime.programs import first_error

SOURCE = Path(__file__).with_name("runner.c")

_NDK_VARIABLES = ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT", "ANDROID_NDK", "NDK_HOME")
_API = 24  # Android 7, the first whose adb shell keeps standard error apart
_ANDROID_TRIPLES = {
    "arm64-v8a": "aarch64-linux-android",
    "armeabi-v7a": "armv7a-linux-androideabi",
    "x86_64": "x86_64-linux-android",
    "x86": "i686-linux-android",
}


@dataclass(frozen=True)
class System:
    android: bool
    machine: str  # Android's ABI, or `uname -m`

    @property
    def runner_name(self) -> str:
        """It changes with the source, so a file of this name is never stale."""
        machine = re.sub(r"\W", "_", self.machine)
        return f"runner-{'android' if self.android else 'linux'}-{machine}-{_source_hash()}"


def cache_folder() -> Path:
    return user_cache_path("snaplight", ensure_exists=True)


def built_runner(system: System) -> Path:
    program = cache_folder() / system.runner_name
    if program.exists():
        return program
    compiler = _ndk_compiler(system.machine) if system.android else _linux_compiler(system.machine)
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        draft = Path(folder, "runner")
        command = [*compiler, "-std=c11", "-O2", "-s", str(SOURCE), "-o", str(draft), "-ldl"]
        try:
            done = subprocess.run(command, capture_output=True, errors="replace")
            cause = first_error(done.stderr) if done.returncode else None
        except OSError as error:
            cause = error.strerror
        if cause:
            advice = "set ANDROID_NDK_HOME to a whole NDK" if system.android else "set CC to a C compiler"
            raise DeviceError(f"{compiler[0]} could not build the runner ({cause}): {advice}")
        draft.replace(program)
    return program


@functools.cache
def _source_hash() -> str:
    return hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]


def _ndk_compiler(abi: str) -> list[str]:
    if abi not in _ANDROID_TRIPLES:
        raise DeviceError(f"the phone's ABI is {abi!r}: use one with {', '.join(_ANDROID_TRIPLES)}")
    ndks = [Path(named) for name in _NDK_VARIABLES if (named := os.environ.get(name))]
    for sdk in sdk_folders():
        ndks += [*sorted(sdk.glob("ndk/*"), key=_version, reverse=True), sdk / "ndk-bundle"]
    for ndk in ndks:
        for clang in ndk.glob("toolchains/llvm/prebuilt/*/bin/clang"):
            return [str(clang), f"--target={_ANDROID_TRIPLES[abi]}{_API}"]
    raise DeviceError(
        "no Android NDK was found to build the phone's runner: install one, and set ANDROID_NDK_HOME to it"
    )


def _version(ndk: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", ndk.name)]


def _linux_compiler(machine: str) -> list[str]:
    if named := shlex.split(os.environ.get("CC", "")):
        return named
    if (platform.system(), platform.machine()) == ("Linux", machine):
        return ["cc"]
    try:
        return [find_zig(), "cc", "-target", f"{machine}-linux-gnu"]
    except DeviceError:
        raise DeviceError(
            f"the device's runner needs a compiler for {machine}: set CC to one, or `pip install ziglang`"
        ) from None
