"""Loads the OpenCL drivers: the system's, and two that install without registering themselves."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import pyopencl as cl

_OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")  # Debian ships no .icd file for it
_EXTRA_DRIVERS = "OCL_ICD_FILENAMES"
_environment_lock = threading.Lock()


@functools.cache
def load_platforms() -> tuple[cl.Platform, ...]:
    """Every platform. A user who sets OCL_ICD_VENDORS gets those drivers and none of ours."""
    ours = [] if os.environ.get("OCL_ICD_VENDORS") else [*_intel_runtime(), _OCLGRIND]
    with _environment_lock, _offered_to_loader([str(path) for path in ours if path.exists()]):
        try:
            return tuple(cl.get_platforms())
        except cl.LogicError:  # how the loader reports that it has no drivers
            return ()


def _intel_runtime() -> list[Path]:
    """The library in Intel's wheel, whose own .icd file holds a placeholder path."""
    return [
        Path(str(file.locate())).resolve()
        for wheel in metadata.distributions(name="intel-opencl-rt")
        for file in wheel.files or ()
        if file.name == "libintelocl.so"
    ][:1]


@contextmanager
def _offered_to_loader(libraries: list[str]) -> Iterator[None]:
    """The loader reads its variables once, so they are restored before a child process can inherit them."""
    before = os.environ.get(_EXTRA_DRIVERS)
    if libraries:
        theirs = before.split(os.pathsep) if before else []
        os.environ[_EXTRA_DRIVERS] = os.pathsep.join(dict.fromkeys(theirs + libraries))
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_EXTRA_DRIVERS, None)
        else:
            os.environ[_EXTRA_DRIVERS] = before
