"""Asks a server for the name and the limits of its OpenCL device."""

from __future__ import annotations

import json
from typing import Any

from snaplight.errors import DeviceError
from snaplight.runtime.devices import Device, Limits
from snaplight.runtime.rpc.remote import DEVICE
from snaplight.runtime.rpc.wire import Channel, Code

_EXISTS, _THREADS, _LOCAL_BYTES, _NAME, _THREAD_SIZES, _MEMORY_BYTES = 0, 1, 3, 5, 8, 14  # DeviceAttrKind
_UNKNOWN = 2**53 - 1  # a limit that TVM does not report, and which the driver is left to enforce


def describe(channel: Channel, spec: str) -> Device:
    def attribute(kind: int) -> Any:
        return channel.request(Code.GET_ATTRIBUTE, DEVICE, kind)

    if not attribute(_EXISTS):
        raise DeviceError(
            f"the RPC server behind {spec} has no OpenCL device: it needs a TVM that is built with "
            "USE_OPENCL, and an OpenCL driver"
        )
    limits = Limits(
        image_extents=(_UNKNOWN, _UNKNOWN, _UNKNOWN),
        work_group_size=attribute(_THREADS) or _UNKNOWN,
        work_item_sizes=tuple(json.loads(attribute(_THREAD_SIZES) or "[]")),
        read_images=_UNKNOWN,
        write_images=_UNKNOWN,
        argument_bytes=_UNKNOWN,
        pointer_bytes=8,
        local_bytes=attribute(_LOCAL_BYTES) or _UNKNOWN,
        allocation_bytes=_UNKNOWN,
        memory_bytes=attribute(_MEMORY_BYTES) or _UNKNOWN,
    )
    name = (attribute(_NAME) or "unnamed").strip()
    is_adreno = "adreno" in name.lower()  # TVM reports neither the driver nor the kind
    return Device(
        spec,
        name,
        "qualcomm" if is_adreno else "rpc",
        "gpu" if is_adreno else "accelerator",
        images=True,
        images_over_buffers=False,
        fp16=True,
        fp64=True,
        limits=limits,
        handle=None,
    )
