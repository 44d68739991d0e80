"""One frozen description for each chip, and the limits that a TVM target states."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snaplight.errors import TargetError

if TYPE_CHECKING:
    from tvm.target import Target


@dataclass(frozen=True)
class Chip:
    """What the planner knows of an Adreno GPU. Rates are for one compute unit and one clock."""

    model: str
    compute_units: int  # LiteRT's gpu_info.cc up to the 730, then Mesa's freedreno_devices.py
    megahertz: int  # nominal; it only sets the balance between arithmetic and DRAM
    dram_gb_per_s: float  # the phone's peak
    wide_waves: bool = True  # whether waves of 128 exist beside those of 64 (Mesa)
    local_bytes: int = 32768  # Mesa
    float32_lanes: int = 256  # Qualcomm's figure for the X1-85; float16 has twice as many
    texels: int = 16  # 64-bit ones (the same source); 128-bit texels come at half the rate
    register_file: int = 96  # four-component 32-bit registers for each lane of a wave pair (Mesa)
    most_waves: int = 32  # resident at once: 16 in each of two register files (Mesa)


CHIPS = {
    chip.model: chip
    for chip in (
        Chip("630", 2, 710, 30, float32_lanes=128, texels=8),
        Chip("640", 2, 585, 34),
        Chip("650", 3, 587, 44, register_file=64),
        Chip("660", 3, 840, 51, register_file=64),
        Chip("730", 4, 818, 51),
        Chip("740", 6, 680, 67),
        Chip("750", 6, 903, 77),
        Chip("830", 6, 1100, 85, wide_waves=False),  # three slices of two units
    )
}
DEFAULT_TARGET = "adreno-740"


@dataclass(frozen=True)
class Limits:
    """What a kernel may use. These come from the target's attributes, so a user can lower them."""

    image_side: int  # texels
    image_depth: int  # layers
    threads: int  # in a work-group
    local_bytes: int  # for a work-group
    arguments: int  # of a kernel

    @classmethod
    def of(cls, target: Target) -> Limits:
        attrs = target.attrs
        return cls(
            image_side=int(attrs.get("texture_spatial_limit", 0)),
            image_depth=int(attrs.get("texture_depth_limit", 0)),
            threads=int(min(attrs["max_num_threads"], attrs["max_threads_per_block"])),
            local_bytes=int(attrs["max_shared_memory_per_block"]),
            arguments=int(attrs["max_function_args"]),
        )


_LEAST_LIMITS = {
    "texture_spatial_limit": 0,  # no textures at all
    "texture_depth_limit": 0,
    "max_num_threads": 1,
    "max_threads_per_block": 1,
    "max_shared_memory_per_block": 0,
    "max_function_args": 1,
}


def is_adreno(target: Target) -> bool:
    return target.kind.name == "opencl" and (
        "adreno" in target.keys or target.attrs.get("device") == "adreno"
    )


def chip_of(target: Target) -> Chip:
    """TVM's own tags name no chip, and are planned for as the default one."""
    return CHIPS.get(str(target.attrs.get("model")), CHIPS[DEFAULT_TARGET.removeprefix("adreno-")])


def target(name: str | Target = DEFAULT_TARGET, **attributes: Any) -> Target:
    """The TVM target for a chip such as "adreno-740", for one of TVM's Adreno tags, or for a `Target`.

    `attributes` replace the target's own, as in `target("adreno-740", texture_spatial_limit=4096)`.
    """
    from tvm.target import Target, list_tags  # not at the top: the command line starts without TVM

    if isinstance(name, Target):
        config = dict(name.export())
    elif (
        isinstance(name, str)
        and name.startswith("adreno-")
        and (chip := CHIPS.get(name.removeprefix("adreno-")))
    ):
        config = {
            "kind": "opencl",
            "device": "adreno",
            "model": chip.model,
            "keys": ["adreno", "opencl", "gpu", "texture"],
            "max_shared_memory_per_block": chip.local_bytes,
        }
    elif isinstance(name, str) and name in list_tags():
        config = dict(Target(name).export())
    else:
        known = ", ".join(f"adreno-{model}" for model in CHIPS)
        raise TargetError(f"unknown target {name!r}; choose from {known}, or one of TVM's Adreno tags")
    try:
        made = Target({"host": {"kind": "llvm"}, **config, **attributes})
    except (ValueError, TypeError) as error:
        raise TargetError(f"bad target attribute: {str(error).splitlines()[0]}") from error
    if not is_adreno(made):
        raise TargetError(f"{name} is not an Adreno OpenCL target")
    for attribute, least in _LEAST_LIMITS.items():
        if made.attrs[attribute] < least:
            raise TargetError(f"{attribute} must be at least {least}, not {made.attrs[attribute]}")
    return made
