"""Links the shared object of an OpenCL model, for a phone or for this machine, with no NDK."""

from __future__ import annotations

from collections.abc import Sequence

from snaplight.runtime.hexagon.tools import link

PAGE_BYTES = 16384  # the larger of Android's two page sizes; a library aligned to it loads under both
# Android's loader looks for a symbol only in the libraries that are named as needed.
ANDROID_NEEDS = ("libtvm_ffi.so", "libm.so", "libc.so")

_SHARED = ("ld.lld", "-shared", "-z", "text", "-z", "now", "-z", "noexecstack", "--eh-frame-hdr")


def link_host_library(objects: Sequence[bytes], name: str, android: bool) -> bytes:
    # An empty library puts its name in the result, and the phone has the real one.
    needed = ANDROID_NEEDS if android else ()
    stubs = [link([b""], [*_SHARED, "-m", "aarch64linux", f"-soname={one}"]) for one in needed]
    pages = ("-z", f"max-page-size={PAGE_BYTES}", "-z", f"common-page-size={PAGE_BYTES}") if android else ()
    return link([*objects, *stubs], [*_SHARED, *pages, "--hash-style=both", f"-soname={name}"])
