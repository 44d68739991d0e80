"""Replays a launch plan in qemu, and counts each launch's packets."""

from __future__ import annotations

import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from snaplight.errors import DeviceError, InputError
from snaplight.runtime.hexagon import elf
from snaplight.runtime.hexagon.image import BASE, Image
from snaplight.runtime.hexagon.tools import find_qemu, find_zig, link
from snaplight.runtime.inputs import checked_inputs
from snaplight.runtime.plan import HexagonKernel, LaunchPlan
from snaplight.targets import Hexagon

DEVICE = "qemu"
_HARNESS = Path(__file__).with_name("harness.c")
_LINK = ("cc", "-target", "hexagon-linux-musl", "-mcpu=hexagonv66", "-O2", "-Wl,--no-gc-sections", _HARNESS)


@dataclass(frozen=True)
class Result:
    outputs: list[np.ndarray]
    packets: list[int]  # of each launch, summed over its threads; not cycles
    tensors: list[list[np.ndarray]]  # if they were kept: each launch's arguments when the run ended


def check_device(device: str | None) -> None:
    """Refuses another device than the emulator, and says what to install for that."""
    if device not in (None, DEVICE):
        raise DeviceError(f"Hexagon code runs only on the device {DEVICE!r}, not on {device!r}")
    find_qemu()
    find_zig()


class Emulator:
    """A plan that is linked and ready to run. Each run is one qemu process, on memory that starts dirty."""

    def __init__(self, plan: LaunchPlan, chip: Hexagon, device: str | None = None) -> None:
        check_device(device)
        self.plan, self._chip, self._qemu = plan, chip, find_qemu()
        self._kernels = cast(Sequence[HexagonKernel], plan.kernels)
        for kernel in self._kernels:
            if not kernel.code:
                raise DeviceError(f"kernel {kernel.name} is {kernel.stand_in}")
        self._program = bytearray(link([kernel.code for kernel in self._kernels], _LINK))
        self._program[elf.FLAGS_OFFSET] = 0x67  # qemu 7.2 refuses later versions, whatever the code holds
        symbols = elf.symbols(bytes(self._program))
        self._entries = [cast(int, symbols[f"__tvm_ffi_{kernel.name}"]) for kernel in self._kernels]

    def run(
        self, inputs: Sequence[np.ndarray], *, keep: bool = False, tables: Mapping[int, int] | None = None
    ) -> Result:
        """Takes and returns arrays in the order of the plan's ports.

        `keep` gives each tensor memory of its own, and returns them all.
        `tables` maps each memory that is a pointer table to the memory that it points into. Its 32-bit
        entries are byte offsets or `image.NULL`, and become addresses when they are loaded.
        """
        plan = self.plan
        ports = (port.memory for port in plan.inputs)
        contents = {**plan.constants, **dict(zip(ports, checked_inputs(plan.inputs, inputs), strict=True))}
        image = Image(plan, self._chip, self._entries, share=not (keep or tables) and len(plan.launches) > 1)
        with tempfile.TemporaryDirectory() as folder:
            data = np.memmap(Path(folder, "image"), np.uint8, "w+", shape=image.nbytes)
            image.fill(data, contents, tables or {})
            self._execute(Path(folder), image, data)
            outputs = [image.read(data, port.memory, port.shape, port.dtype) for port in plan.outputs]
            return Result(outputs, image.packets(data), self._tensors(image, data) if keep else [])

    def profile(self, inputs: Sequence[np.ndarray], repeat: int) -> list[float]:
        raise InputError("the Hexagon emulator has no clock: a run counts each kernel's packets instead")

    def _execute(self, folder: Path, image: Image, data: np.ndarray) -> None:
        program = folder / "harness"
        program.write_bytes(self._program)
        program.chmod(0o700)
        command = [self._qemu, program.name, "image", str(BASE), str(image.nbytes)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        names = [self._kernels[launch.kernel].name for launch in self.plan.launches]
        if done.returncode:
            cause = (
                signal.strsignal(-done.returncode) if done.returncode < 0 else " ".join(done.stderr.split())
            )
            name = [*names, "none"][len(image.packets(data))]
            raise DeviceError(f"kernel {name} failed in qemu: {cause}")
        if (number := image.overrun(data)) is not None:
            users = (
                name for name, one in zip(names, self.plan.launches, strict=True) if number in one.arguments
            )
            raise DeviceError(f"a kernel wrote past the end of a tensor of {', '.join(users) or 'the model'}")

    def _tensors(self, image: Image, data: np.ndarray) -> list[list[np.ndarray]]:
        return [
            [
                image.read(data, cast(int, number), *param)
                for number, param in zip(launch.arguments, self._kernels[launch.kernel].params, strict=True)
            ]
            for launch in self.plan.launches
        ]
