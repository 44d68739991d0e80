"""One frozen description for each chip, and the limits that a TVM target states."""

from __future__ import annotations

from dataclasses import dataclass, replace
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

HVX_BYTES = 128  # in a vector register (TVM's tags: +hvx-length128b)
HVX_REGISTERS = 32  # for each thread (Hexagon HVX Programmer's Reference Manual)


@dataclass(frozen=True)
class Hexagon:
    """What the planner knows of a Hexagon DSP."""

    version: int  # of the instruction set
    vtcm_bytes: int  # TVM's tags: vtcm-capacity
    threads: int = 4  # that can use HVX at once (TVM's tags: num-cores)

    @property
    def has_float_vectors(self) -> bool:
        return self.version >= 68


HEXAGONS = {
    f"hexagon-v{chip.version}": chip
    for chip in (
        Hexagon(66, 256 << 10),
        Hexagon(68, 4 << 20),
        Hexagon(69, 8 << 20),
        Hexagon(73, 8 << 20),
        Hexagon(75, 8 << 20),
    )
}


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
_LEAST_HEXAGON_LIMITS = {"num-cores": 1, "vtcm-capacity": 0}  # 0 is no VTCM at all


def is_adreno(target: Target) -> bool:
    return target.kind.name == "opencl" and (
        "adreno" in target.keys or target.attrs.get("device") == "adreno"
    )


def chip_of(target: Target) -> Chip:
    """TVM's own tags name no chip, and are planned for as the default one."""
    return CHIPS.get(str(target.attrs.get("model")), CHIPS[DEFAULT_TARGET.removeprefix("adreno-")])


def is_hexagon(target: Target) -> bool:
    return target.kind.name == "hexagon"


def hexagon_of(target: Target) -> Hexagon:
    """The chip, with the threads and the VTCM that the target's attributes give it."""
    attrs = target.attrs
    chip = HEXAGONS.get(str(attrs.get("mcpu")).replace("hexagon", "hexagon-"))
    if chip is None:
        raise TargetError(f"unknown Hexagon {attrs.get('mcpu')!r}; choose from {', '.join(HEXAGONS)}")
    return replace(
        chip,
        vtcm_bytes=int(attrs.get("vtcm-capacity", chip.vtcm_bytes)),
        threads=int(attrs.get("num-cores", chip.threads)),
    )


def target(name: str | Target = DEFAULT_TARGET, **attributes: Any) -> Target:
    """The TVM target for a chip such as "adreno-740" or "hexagon-v68", for TVM's tag, or for a `Target`.

    `attributes` replace the target's own, as in `target("adreno-740", texture_spatial_limit=4096)` or
    `target("hexagon-v68", vtcm_capacity=65536, num_cores=2)`.
    """
    from tvm.target import Target  # not at the top: the command line starts without TVM

    config = _config_of(name)
    if config["kind"] == "hexagon":
        config |= {key.replace("_", "-"): value for key, value in attributes.items()}
        config["host"] = _hexagon_host(config)
    else:
        config = {"host": {"kind": "llvm"}, **config, **attributes}
    try:
        made = Target(config)
    except (ValueError, TypeError) as error:
        raise TargetError(f"bad target attribute: {str(error).splitlines()[0]}") from error
    if is_hexagon(made):
        hexagon_of(made)
    elif not is_adreno(made):
        raise TargetError(f"{name} is not an Adreno OpenCL target or a Hexagon one")
    for attribute, least in (_LEAST_HEXAGON_LIMITS if is_hexagon(made) else _LEAST_LIMITS).items():
        if made.attrs.get(attribute, least) < least:
            raise TargetError(f"{attribute} must be at least {least}, not {made.attrs[attribute]}")
    return made


def _config_of(name: str | Target) -> dict[str, Any]:
    from tvm.target import Target, list_tags

    if isinstance(name, Target):
        return dict(name.export())
    if isinstance(name, str):
        if name.startswith("adreno-") and (chip := CHIPS.get(name.removeprefix("adreno-"))):
            return {
                "kind": "opencl",
                "device": "adreno",
                "model": chip.model,
                "keys": ["adreno", "opencl", "gpu", "texture"],
                "max_shared_memory_per_block": chip.local_bytes,
            }
        if dsp := HEXAGONS.get(name):
            own = {"num-cores": dsp.threads, "vtcm-capacity": dsp.vtcm_bytes}
            return dict(Target(f"qcom/{name}").export()) | own
        if name in list_tags():
            return dict(Target(name).export())
    known = ", ".join([*(f"adreno-{model}" for model in CHIPS), *HEXAGONS])
    raise TargetError(f"unknown target {name!r}; choose from {known}, or one of TVM's tags for them")


# These hold only during a build.
_HEXAGON_LLVM_OPTIONS = (
    "-hexagon-vector-combine:bool=0",  # its realigning of vector accesses adds instructions to inner loops
    "-rotation-max-header-size:uint=64",  # or a loop with over 16 accumulators is no hardware loop
    "-rdf-bb-limit:uint=40",  # spares the argument checks two slow passes that gain nothing there
)


def _hexagon_host(config: dict[str, Any]) -> dict[str, Any]:
    """The DSP is its own host, through LLVM's plain back end.

    Works around TVM, which compiles Hexagon functions for the target's host: x86 if it has none. A host of
    kind "hexagon" needs the SDK's linker, fails on scalar `exp`, and changes LLVM's options for the process.
    """
    return {"kind": "llvm", "mtriple": "hexagon", "cl-opt": list(_HEXAGON_LLVM_OPTIONS)} | {
        key: config[key] for key in ("mcpu", "mattr") if key in config
    }
