"""Checks a launch plan against a device's limits, so that a driver never has to refuse it."""

from __future__ import annotations

import math
import re

import numpy as np

from snaplight.errors import DeviceError
from snaplight.runtime.backend import Built
from snaplight.runtime.devices import Device
from snaplight.runtime.plan import Image, Kernel, Launch, LaunchPlan, Memory, Scalar
from snaplight.runtime.sharing import Arena, Pool


def check_plan(plan: LaunchPlan, device: Device) -> None:
    """Raises DeviceError for the first limit that is broken, of those known before building."""
    for memory in plan.memories:
        _check_memory(memory, device)
    total = sharing_on(plan, device).nbytes + sum(plan.memories[number].nbytes for number in plan.lasting)
    _at_most(device, "the model", total, "bytes of memory", device.limits.memory_bytes)
    for kernel in plan.kernels:
        _check_kernel(kernel, device)
    for launch in (launch for route in plan.routes for launch in route.launches):
        _check_launch(launch, f"kernel {plan.kernels[launch.kernel].name}", device)


def sharing_on(plan: LaunchPlan, device: Device) -> Arena | Pool:
    """Whichever takes less memory, of those that the device allows."""
    pool = Pool.of(plan)
    if not device.images_over_buffers or any(
        isinstance(one, Image) and one.is_array for one in plan.memories
    ):
        return pool
    arena = Arena.of(plan)
    return arena if arena.nbytes <= min(pool.nbytes, device.limits.allocation_bytes) else pool


def check_built(kernel: Built, launch: Launch, device: Device) -> None:
    """Checks what only the compiler knows: a kernel that uses many registers gets smaller work-groups."""
    subject = f"kernel {kernel.name}"
    if (items := math.prod(launch.local_size)) > (most := kernel.largest_group):
        raise DeviceError(
            f"{subject} needs {items} work-items in a group, but device {device.id} allows {most} for it: "
            f"compile for snaplight.target(..., max_num_threads={most})"
        )
    _at_most(device, subject, kernel.local_bytes, "bytes of local memory", device.limits.local_bytes)
    if kernel.arguments != len(launch.arguments):
        raise DeviceError(
            f"{subject} takes {kernel.arguments} arguments, but the plan gives it {len(launch.arguments)}"
        )


def parameters_of(kernel: Kernel) -> str:
    """The text between the brackets of its signature."""
    signature = re.search(rf"\bvoid\s+{re.escape(kernel.name)}\s*\(([^)]*)", kernel.source)
    return signature[1] if signature else ""


def _check_memory(memory: Memory, device: Device) -> None:
    if isinstance(memory, Image):
        if not device.images:
            raise DeviceError(f"the model needs images, which device {device.id} does not support")
        extents = memory.width, memory.height, memory.depth
        units = "texels of width", "texels of height", "layers"
        for extent, unit, limit in zip(extents, units, device.limits.image_extents, strict=True):
            _at_most(device, "an image", extent, unit, limit)
    _at_most(device, "a tensor", memory.nbytes, "bytes in one allocation", device.limits.allocation_bytes)


def _check_kernel(kernel: Kernel, device: Device) -> None:
    subject, limits = f"kernel {kernel.name}", device.limits
    for precision, supported in (("fp16", device.fp16), ("fp64", device.fp64)):
        if not supported and f"cl_khr_{precision}" in kernel.source:
            raise DeviceError(f"{subject} needs {precision}, which device {device.id} does not support")
    _at_most(device, subject, kernel.local_bytes, "bytes of local memory", limits.local_bytes)
    # A plan does not say which images a kernel writes, but its signature does.
    parameters = parameters_of(kernel)
    images = len(re.findall(r"\bimage2d(?:_array)?_t\b", parameters))
    written = len(re.findall(r"\b(?:__)?write_only\b", parameters))
    _at_most(device, subject, images - written, "images to read", limits.read_images)
    _at_most(device, subject, written, "images to write", limits.write_images)


def _check_launch(launch: Launch, subject: str, device: Device) -> None:
    limits = device.limits
    _at_most(device, subject, math.prod(launch.local_size), "work-items in a group", limits.work_group_size)
    for axis, size, limit in zip("xyz", launch.local_size, limits.work_item_sizes, strict=False):
        _at_most(device, subject, size, f"work-items along a group's {axis} axis", limit)
    argument_bytes = sum(
        np.dtype(argument.dtype).itemsize if isinstance(argument, Scalar) else limits.pointer_bytes
        for argument in launch.arguments
    )
    _at_most(device, subject, argument_bytes, "bytes of arguments", limits.argument_bytes)


def _at_most(device: Device, subject: str, needed: int, unit: str, limit: int) -> None:
    if needed > limit:
        raise DeviceError(f"{subject} needs {needed} {unit}, but device {device.id} allows {limit}")
