"""How kernels and targets appear in a records file, and which record steers a build."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import s_tir, tirx
from tvm.target import Target

from snaplight.analysis.expressions import dtype_of, find
from snaplight.records import Data, Record
from snaplight.targets import CHIPS, Limits, chip_of, hexagon_of, is_hexagon
from snaplight.texture.scopes import is_texture


def interface_of(func: tirx.PrimFunc) -> Data:
    """A problem as any function states it: its tensors, and the extents that it sums over."""
    axes = (axis for block in find(func.body, s_tir.SBlock) for axis in block.iter_vars)
    summed = (_extent(axis.dom.extent) for axis in axes if axis.iter_type == tirx.IterVar.CommReduce)
    return {
        "tensors": [
            [dtype_of(one), "texture" if is_texture(one.scope()) else "buffer", *map(_extent, one.shape)]
            for one in filter(tirx.is_buffer_var, func.params)
        ],
        "summed": [extent for extent in summed if extent != 1],
    }


def dtypes_of(func: tirx.PrimFunc) -> str:
    return ",".join(sorted({dtype_of(one) for one in filter(tirx.is_buffer_var, func.params)}))


def name_of(target: Target) -> str:
    if is_hexagon(target):
        return f"hexagon-v{hexagon_of(target).version}"
    return f"adreno-{chip_of(target).model}"


def limits_of(target: Target) -> Data:
    """Those that decide which plans are valid."""
    if is_hexagon(target):
        return {"threads": hexagon_of(target).threads, "vtcm_bytes": hexagon_of(target).vtcm_bytes}
    return {"threads": Limits.of(target).threads, "local_bytes": Limits.of(target).local_bytes}


def steered_target(chip: str | None, tuned_for: str) -> str | None:
    """An Adreno that has no target of its own steers the one that stood in for it."""
    is_unlisted = chip and chip.startswith("adreno-") and chip.removeprefix("adreno-") not in CHIPS
    return tuned_for if is_unlisted else chip


def steering(records: Sequence[Record], target: Target) -> list[Record]:
    """The records of the target's chip, and of those the ones made within the same limits, if any were."""
    name, limits = name_of(target), limits_of(target)
    own = [record for record in records if record.chip == name] or [
        record for record in records if steered_target(record.chip, record.target) == name
    ]
    return [record for record in own if record.limits == limits] or own


def _extent(extent: tirx.Expr) -> int | None:
    return extent.value if isinstance(extent, tirx.IntImm) else None
