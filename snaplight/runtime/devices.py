"""The OpenCL devices of this machine, and the choice of one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pyopencl as cl

from snaplight.errors import DeviceError
from snaplight.runtime.drivers import load_platforms
from snaplight.runtime.plan import Triple

Kind = Literal["gpu", "cpu", "accelerator", "simulator"]

_KINDS_BY_PREFERENCE: tuple[Kind, ...] = ("gpu", "cpu", "accelerator", "simulator")


@dataclass(frozen=True)
class Limits:
    image_extents: Triple  # width and height in texels, and layers of an image array
    work_group_size: int
    work_item_sizes: tuple[int, ...]
    read_images: int  # for each kernel
    write_images: int
    argument_bytes: int
    pointer_bytes: int
    local_bytes: int
    allocation_bytes: int
    memory_bytes: int


@dataclass(frozen=True)
class Device:
    id: str  # short and unique, such as "intel-cpu"
    name: str
    driver: str  # one word, such as "intel" or "pocl"
    kind: Kind
    images: bool
    images_over_buffers: bool
    fp16: bool
    fp64: bool
    limits: Limits
    handle: Any = field(repr=False, compare=False)  # a `cl.Device`, unless it is on a phone

    @property
    def identity(self) -> str:
        """The same for equal chips, wherever and however they are attached."""
        return f"{self.driver}:{' '.join(self.name.split())}"

    @property
    def adreno(self) -> str | None:
        """The number of an Adreno, such as "740"."""
        found = re.search(r"adreno\D*(\d{3})", self.name, re.IGNORECASE)
        return found[1] if found else None


def list_devices() -> list[Device]:
    """Every device, the default first."""
    return describe_all([handle for platform in load_platforms() for handle in platform.get_devices()])


def describe_all(handles: Sequence[Any]) -> list[Device]:
    """The best first. A handle is a `cl.Device`, or has the same attributes."""
    seen: Counter[str] = Counter()
    devices = []
    for handle in sorted(handles, key=_preference):
        stem = _driver(handle) if _kind(handle) == "simulator" else f"{_driver(handle)}-{_kind(handle)}"
        seen[stem] += 1
        devices.append(_describe(handle, stem if seen[stem] == 1 else f"{stem}-{seen[stem]}"))
    return devices


def find_device(spec: str | None = None) -> Device:
    """The device with this id, or the only one with `spec` in its id or name. The default for None."""
    devices = list_devices()
    if not devices:
        raise DeviceError(
            "no OpenCL device was found: install a GPU driver, snaplight[cpu] (x86-64 Linux) or PoCL"
        )
    if spec is None:
        return devices[0]
    piece = spec.lower()
    # Ids come before names, because on an Intel processor PoCL's device is named "Intel" too.
    matches = (
        [device for device in devices if piece == device.id]
        or [device for device in devices if piece in device.id]
        or [device for device in devices if piece in device.name.lower()]
    )
    if not matches:
        raise DeviceError(f"no OpenCL device matches {spec!r}; the devices are {_ids(devices)}")
    if len(matches) > 1:
        raise DeviceError(f"several OpenCL devices match {spec!r}: {_ids(matches)}")
    return matches[0]


def _ids(devices: list[Device]) -> str:
    return ", ".join(device.id for device in devices)


def _driver(handle: cl.Device) -> str:
    platform = handle.platform.name.lower().replace("portable computing language", "pocl")
    return re.split(r"\W", platform.strip())[0]


def _name(handle: cl.Device) -> str:
    """Some Adreno drivers give the chip's number only in their version."""
    name = handle.name.strip()
    if name.endswith("Adreno(TM)") and (number := re.search(r"Adreno\(TM\)( \d+)", handle.version)):
        return name + number[1]
    return name


def _kind(handle: cl.Device) -> Kind:
    if _driver(handle) == "oclgrind":  # it claims to be of every type
        return "simulator"
    if handle.type & cl.device_type.GPU:
        return "gpu"
    return "cpu" if handle.type & cl.device_type.CPU else "accelerator"


def _preference(handle: cl.Device) -> tuple[int, bool]:
    # Intel's CPU runtime has fp16, which PoCL lacks.
    return _KINDS_BY_PREFERENCE.index(_kind(handle)), _kind(handle) == "cpu" and _driver(handle) != "intel"


def _describe(handle: cl.Device, device_id: str) -> Device:
    extensions = handle.extensions.split()
    return Device(
        id=device_id,
        name=_name(handle),
        driver=_driver(handle),
        kind=_kind(handle),
        images=bool(handle.image_support),
        images_over_buffers="cl_khr_image2d_from_buffer" in extensions,
        fp16="cl_khr_fp16" in extensions,
        fp64="cl_khr_fp64" in extensions,
        limits=Limits(
            image_extents=(handle.image2d_max_width, handle.image2d_max_height, handle.image_max_array_size),
            work_group_size=handle.max_work_group_size,
            work_item_sizes=tuple(handle.max_work_item_sizes),
            read_images=handle.max_read_image_args,
            write_images=handle.max_write_image_args,
            argument_bytes=handle.max_parameter_size,
            pointer_bytes=handle.address_bits // 8,
            local_bytes=handle.local_mem_size,
            allocation_bytes=handle.max_mem_alloc_size,
            memory_bytes=handle.global_mem_size,
        ),
        handle=handle,
    )
