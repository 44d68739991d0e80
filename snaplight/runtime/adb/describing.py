"""Reads a phone's OpenCL devices and their limits."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace

import pyopencl as cl

from snaplight.errors import DeviceError
from snaplight.runtime.adb.session import Operation, Session
from snaplight.runtime.devices import Device, describe_all

_TEXTS = ("name", "version", "driver_version", "extensions")
_NUMBERS = (
    "type",
    "address_bits",
    "global_mem_size",
    "local_mem_size",
    "image_support",
    "image2d_max_width",
    "image2d_max_height",
    "image_max_array_size",
    "max_mem_alloc_size",
    "max_parameter_size",
    "max_read_image_args",
    "max_write_image_args",
    "max_work_group_size",
    "max_work_item_dimensions",
)


def best_device(session: Session) -> Device:
    """Its handle has a `cl.Device`'s attributes, and the `index` that the runner knows it by."""
    if not (count := _number(session.call(Operation.LIST_DEVICES))):
        raise DeviceError(f"the OpenCL library of {session.phone.id} finds no device: install its GPU driver")
    best = describe_all([_handle(session, index) for index in range(count)])[0]
    return replace(best, id=session.phone.id)


def _handle(session: Session, index: int) -> SimpleNamespace:
    asked = {
        name: session.post(Operation.DESCRIBE, index, False, getattr(cl.device_info, name.upper()))
        for name in (*_TEXTS, *_NUMBERS, "max_work_item_sizes")
    }
    platform = session.call(Operation.DESCRIBE, index, True, cl.platform_info.NAME)
    sizes = asked["max_work_item_sizes"].reply
    step = len(sizes) // _number(asked["max_work_item_dimensions"].reply)  # the phone's size_t
    return SimpleNamespace(
        index=index,
        platform=SimpleNamespace(name=_text(platform)),
        max_work_item_sizes=[_number(sizes[start : start + step]) for start in range(0, len(sizes), step)],
        **{name: _text(asked[name].reply) for name in _TEXTS},
        **{name: _number(asked[name].reply) for name in _NUMBERS},
    )


def _number(value: bytes | bytearray) -> int:
    return int.from_bytes(value, "little")


def _text(value: bytes | bytearray) -> str:
    return value.partition(b"\0")[0].decode(errors="replace")
