"""The target for a device, where the user names none."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from snaplight import targets
from snaplight.runtime.adb.client import is_adb
from snaplight.runtime.devices import Device
from snaplight.runtime.rpc.connecting import is_rpc
from snaplight.runtime.runners import check_spec, device_of

if TYPE_CHECKING:
    from tvm.target import Target


def nearest_chip(device: Device, models: Iterable[str] = targets.CHIPS) -> str:
    """Such as "740". One of the same series is nearer than any other. Other GPUs get the default."""
    number = device.adreno or targets.DEFAULT_TARGET.removeprefix("adreno-")
    return min(models, key=lambda model: (model[0] != number[0], abs(int(model) - int(number))))


def _is_remote(device: str | None) -> bool:
    return is_adb(device) or is_rpc(device)


def target_name(device: str | None) -> str:
    """Only a phone is asked: a device of this machine stands in for one."""
    return f"adreno-{nearest_chip(device_of(device))}" if _is_remote(device) else targets.DEFAULT_TARGET


def target_for(named: str | Target | None, device: str | None) -> Target:
    """The named target as it is. Otherwise the phone's chip, with no limit above the phone's own."""
    check_spec(device)
    if named is not None:
        return targets.target(named)
    chip = targets.target(target_name(device))
    if not _is_remote(device):
        return chip
    phone = device_of(device)
    width, height, layers = phone.limits.image_extents if phone.images else (0, 0, 0)
    limits = {
        "texture_spatial_limit": min(width, height),
        "texture_depth_limit": layers,
        "max_num_threads": phone.limits.work_group_size,
        "max_shared_memory_per_block": phone.limits.local_bytes,
    }
    return targets.target(chip, **{name: min(most, int(chip.attrs[name])) for name, most in limits.items()})
