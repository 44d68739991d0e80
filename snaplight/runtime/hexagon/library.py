"""Links a shared object for a real DSP."""

from __future__ import annotations

from collections.abc import Sequence

from snaplight.runtime.hexagon.tools import link


def link_library(objects: Sequence[bytes]) -> bytes:
    """As TVM links with the SDK. The C library and the compiler's helpers are the device's own."""
    return link(objects, ["ld.lld", "-shared", "--export-dynamic", "--hash-style=sysv", "-z", "text"])
