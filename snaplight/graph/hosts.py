"""The machines that an exported OpenCL model's host code can be for."""

from __future__ import annotations

from tvm.target import Target

from snaplight import targets
from snaplight.errors import InputError
from snaplight.runtime.plan_file import SUFFIX

_HOSTS = {"android": {"kind": "llvm", "mtriple": "aarch64-linux-android"}, "native": {"kind": "llvm"}}


def export_target(target: Target, host: str | None, path: str) -> Target:
    """None keeps the target's own host, which is this machine unless the user chose one."""
    if host is None:
        return target
    if path.endswith(SUFFIX):
        raise InputError(f"a {SUFFIX} file holds no host code, and takes no host")
    if targets.is_hexagon(target):
        raise InputError("a Hexagon library runs on the DSP itself, and takes no host")
    if host not in _HOSTS:
        raise InputError(f"host must be {' or '.join(map(repr, _HOSTS))}, not {host!r}")
    return targets.target(target, host=_HOSTS[host])


def is_android(target: Target) -> bool:
    triple = str(target.host.attrs.get("mtriple", ""))
    return triple.startswith("aarch64") and "android" in triple
