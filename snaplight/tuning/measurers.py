"""What gives a plan its cost: an OpenCL device, a phone, an RPC server, the emulator, or your own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from tvm.target import Target

from snaplight.errors import InputError
from snaplight.runtime.hexagon import emulator
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.rpc.connecting import devices_under, is_rpc
from snaplight.runtime.runners import device_of, open_runner
from snaplight.schedule_rules.recorded import name_of
from snaplight.targets import Hexagon, hexagon_of, is_hexagon


@dataclass(frozen=True)
class Identity:
    device: str  # equal for devices whose measurements can be pooled
    chip: str | None  # whose builds the records steer, such as "adreno-740"; None for no build at all
    unit: str = "us"
    exact: bool = False  # whether a plan always costs the same, so that one measurement is enough


class Loaded(Protocol):
    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs. A measurer that cannot run a plan returns none, and its plans go unchecked."""

    def profile(self, inputs: Sequence[np.ndarray], repeat: int) -> list[float]:
        """The cost of each launch: the median of `repeat` runs after a warm-up."""


class Measurer(Protocol):
    """It is copied to a worker process, and used only there."""

    def identify(self) -> Identity: ...

    def load(self, plan: LaunchPlan) -> Loaded: ...


class DeviceMeasurer:
    """Times launches by their events. `device` is as for `--device`."""

    def __init__(self, device: str | None = None, timeout: float | None = None) -> None:
        self._device, self._timeout = device, timeout
        self._identity: str | None = None
        self._latest: Loaded | None = None

    def identify(self) -> Identity:
        device = device_of(self._device)
        self._identity = device.identity
        # Over RPC, many Adrenos give no number. They steer the target that they were tuned for.
        is_adreno = "adreno" in device.name.lower()
        return Identity(device.identity, f"adreno-{device.adreno or 'unknown'}" if is_adreno else None)

    def load(self, plan: LaunchPlan) -> Loaded:
        # An open runner keeps its server from going back to the tracker between trials.
        self._latest = runner = open_runner(plan, self._device, timeout=self._timeout)
        if self._identity not in (None, runner.device.identity):
            both = f"{self._identity} and {runner.device.identity}"
            raise InputError(f"{self._device} is both {both}: give each kind of device a key of its own")
        return runner


@dataclass(frozen=True)
class PacketCounter:
    chip: Hexagon
    name: str

    def identify(self) -> Identity:
        return Identity(f"{emulator.DEVICE}:{self.name}", self.name, "packets", exact=True)

    def load(self, plan: LaunchPlan) -> Loaded:
        return _Emulated(emulator.Emulator(plan, self.chip))


class _Emulated:
    """One run gives both outputs and packets."""

    def __init__(self, qemu: emulator.Emulator) -> None:
        self._qemu = qemu
        self._result: emulator.Result | None = None

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self._result = self._qemu.run(inputs)
        return self._result.outputs

    def profile(self, inputs: Sequence[np.ndarray], repeat: int) -> list[float]:
        return list((self._result or self._qemu.run(inputs)).packets)


def measurers_for(target: Target, device: str | None, timeout: float) -> list[Measurer]:
    """One for each device that `device` names. A missing one is refused here, before the compile."""
    if is_hexagon(target):
        emulator.check_device(device)
        return [PacketCounter(hexagon_of(target), name_of(target))]
    if device and is_rpc(device):
        devices: Sequence[str | None] = devices_under(device)
    else:
        device_of(device)
        devices = [device]
    # A remote runner must give up before its worker is killed, since only it can end the remote kernel.
    return [DeviceMeasurer(one, timeout / 2) for one in devices]
