"""What every device that replays OpenCL kernels offers, and the choice of one by its `--device` text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from snaplight.errors import InputError
from snaplight.runtime.adb.client import is_adb
from snaplight.runtime.adb.runner import AdbRunner, connect
from snaplight.runtime.devices import Device, find_device
from snaplight.runtime.opencl import OpenCLRunner
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.replay import Progress
from snaplight.runtime.rpc.connecting import is_rpc
from snaplight.runtime.rpc.runner import RpcRunner
from snaplight.runtime.rpc.session import Session


class Measurer(Protocol):
    """As much of a device as a tuning record needs."""

    @property
    def id(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def identity(self) -> str:
        """The same for equal chips, wherever and however they are attached."""


class Runner(Protocol):
    """A plan that is built, allocated and ready to run. Dropping it frees the device's memory."""

    @property
    def device(self) -> Measurer: ...

    @property
    def cached(self) -> int:
        """How many positions the caches hold."""

    def reset(self) -> None:
        """Empties the caches."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Takes and returns arrays in the order of the plan's ports."""

    def profile(self, inputs: Sequence[np.ndarray], repeat: int) -> list[float]:
        """The median microseconds of each launch, over `repeat` runs after a warm-up."""


def check_spec(spec: object) -> None:
    if not isinstance(spec, str | None):
        raise InputError(
            f"device must be text, such as 'adb' or an id from `snaplight devices`, not {spec!r}"
        )


def id_of(spec: str | None) -> str:
    """The same for every way to name one device."""
    return spec if spec and is_rpc(spec) else device_of(spec).id  # asking a server would take it from others


def device_of(spec: str | None) -> Device:
    """The device that `open_runner` would use, with its limits."""
    if spec and is_rpc(spec):
        return Session.of(spec).device
    return connect(spec).device if spec and is_adb(spec) else find_device(spec)


def open_runner(
    plan: LaunchPlan,
    device: str | None = None,
    *,
    progress: Progress | None = None,
    poison: bool = False,
    timeout: float | None = None,
) -> Runner:
    """`device` is `adb[:SERIAL]`, `rpc://HOST:PORT[/KEY]` or an OpenCL device of this machine.

    A phone that takes over `timeout` seconds for one step has its process killed, and raises DeviceError.
    A device of this machine runs inside this process, so only ending the process stops it.
    To tune on every server under a tracker's key, see `rpc.connecting.devices_under`.
    """
    if device and is_rpc(device):
        return RpcRunner(plan, device, progress=progress, poison=poison, timeout=timeout)
    if device and is_adb(device):
        return AdbRunner(plan, device, progress=progress, poison=poison, timeout=timeout)
    return OpenCLRunner(plan, device, progress=progress, poison=poison)
