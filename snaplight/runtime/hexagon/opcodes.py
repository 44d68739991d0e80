"""Finds the instructions that qemu lacks. It decodes some of them as others, without a word."""

from __future__ import annotations

import re
from dataclasses import dataclass

NEWEST_EMULATED = "hexagon-v66"  # the newest chip that qemu 7.2 has in full; it has no float vectors


@dataclass(frozen=True)
class Unemulated:
    what: str
    build: str  # what a build for `NEWEST_EMULATED` amounts to
    pattern: str  # of the assembly, or of LLVM's name for the intrinsic


# From LLVM's HexagonDepInstrInfo.td: the instructions that need v68 or later.
_UNEMULATED = (
    Unemulated(
        "float HVX",
        "scalar",
        r"\b[vV]\d+(:\d+)?\.(qf16|qf32|hf|sf|bf|f8)\b|hexagon\.V6\.[\w.]*(qf16|qf32|hf|sf|bf|f8)\b",
    ),
    Unemulated(
        "instructions newer than v66",
        "v66",
        r"\bv6mpy|\bvasr\(v\d+:\d+\.u?[hw],\s*v\d+\.u[bh]\)|\bvmpy\(v\d+\.uh,\s*v\d+\.uh\):>>16"
        r"|\.tmp = (v\d|vcombine)|\bmem[wd]_(aq|rl)\(|\brelease\(|\b(callrh|jumprh)\b"
        r"|\bdm(start|link|poll|wait|pause|resume)\b|hexagon\.V6\.(vasrv[uw]|vmpyuhvs)",
    ),
)
_NOT_CODE = re.compile(r"^\s*\.(ascii|asciz|string|file)\b.*$|//.*$", re.MULTILINE)


def unemulated(assembly: str) -> Unemulated | None:
    code = _NOT_CODE.sub("", assembly)
    return next((one for one in _UNEMULATED if re.search(one.pattern, code)), None)
