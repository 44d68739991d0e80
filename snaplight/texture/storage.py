"""Chooses where a tensor is stored: one of the three texture scopes, or a buffer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvm import s_tir, tirx
from tvm.s_tir.dlight.analysis import SBlockInfo
from tvm.target import Target

from snaplight import targets
from snaplight.analysis.block_info import schedule_of
from snaplight.analysis.expressions import Buffer, Var, analyzer_for, dtype_of, variables
from snaplight.analysis.extents import BOUNDS, INT32_MAX
from snaplight.analysis.reads import Reads, reads_of
from snaplight.analysis.reductions import LANES
from snaplight.targets import Limits
from snaplight.texture.scopes import (
    GLOBAL,
    LEAST_RANK,
    TEXEL_DTYPES,
    TEXTURE,
    TEXTURE_SCOPES,
    TEXTURE_WEIGHT,
    image_axes,
    image_extents,
)

Merits = tuple[int, int, int, bool, int]


@dataclass(frozen=True)
class Storage:
    scope: str
    reason: str


@dataclass(frozen=True)
class Tensor:
    """What the choice rests on. An extent is its upper bound if it is symbolic, or None without one."""

    shape: tuple[int | None, ...]
    dtype: str
    reads: Reads = field(default_factory=Reads)

    @classmethod
    def of(cls, buffer: Buffer, reads: Reads | None, bounds: Mapping[str, int] | None = None) -> Tensor:
        shape = [_upper_bound(extent, bounds or {}) for extent in buffer.shape]
        if shape and not isinstance(buffer.shape[-1], tirx.IntImm):
            shape[-1] = None  # a bound says nothing of whether the lanes are exactly four
        return cls(tuple(shape), dtype_of(buffer), reads or Reads())

    def with_unbounded_as_one(self) -> Tensor:
        """For checks that leave symbolic extents to the runtime. The lanes must still be known."""
        leading = tuple(1 if extent is None else extent for extent in self.shape[:-1])
        return replace(self, shape=leading + self.shape[-1:])


def get_texture_storage(
    block_info: SBlockInfo, sch: s_tir.Schedule | None = None, target: Target | None = None
) -> str:
    """The scope for the buffers that a block writes: a texture scope, or "global".

    `target` defaults to the current one. Passing the block's schedule saves looking it up.
    """
    return explain_texture_storage(block_info, sch, target).scope


def explain_texture_storage(
    block_info: SBlockInfo, sch: s_tir.Schedule | None = None, target: Target | None = None
) -> Storage:
    """As `get_texture_storage`, with the reason."""
    sch = sch or schedule_of(block_info)
    funcs = [func for func in sch.mod.functions.values() if isinstance(func, tirx.PrimFunc)]
    reads = reads_of(funcs)
    bounds = {name: int(n) for f in funcs for name, n in f.attrs.get(BOUNDS, {}).items()}
    written = [region.source for region in sch.get(block_info.block_rv).writes]
    target = target or Target.current(allow_none=True) or targets.target()
    if target.kind.name != "opencl":
        return Storage(GLOBAL, "the target is not OpenCL")
    return choose_storage([Tensor.of(one, reads.get(one), bounds) for one in written], Limits.of(target))


def choose_storage(tensors: Sequence[Tensor], limits: Limits) -> Storage:
    """The best scope that holds each of `tensors`."""
    if not tensors:
        return Storage(GLOBAL, "nothing is written")
    if reason := next(filter(None, map(why_not_an_image, tensors)), None):
        return Storage(GLOBAL, reason)
    refusals: list[str] = []
    for scope in sorted(TEXTURE_SCOPES, key=lambda scope: _merits(tensors, scope), reverse=True):
        excess = next(filter(None, (why_too_large(one, scope, limits) for one in tensors)), None)
        if excess is None:
            return Storage(scope, "; ".join(refusals) or _why_best(_merits(tensors, scope)))
        refusals.append(excess)
    return Storage(GLOBAL, "; ".join(refusals))


def why_not_an_image(tensor: Tensor) -> str | None:
    if tensor.dtype not in TEXEL_DTYPES:
        return f"texels hold float16 or float32, not {tensor.dtype}"
    if len(tensor.shape) < LEAST_RANK:
        return f"an image needs at least {LEAST_RANK} axes"
    if None in tensor.shape:
        return "a symbolic extent has no upper bound"
    if tensor.shape[-1] != LANES:
        return f"the last axis is not the {LANES} lanes of a texel"
    if 0 in tensor.shape:
        return "the tensor is empty"
    return None


def why_too_large(tensor: Tensor, scope: str, limits: Limits) -> str | None:
    shape = _known(tensor)
    extents = image_extents(shape, scope)
    if max(extents.width, extents.height) > limits.image_side:
        return f"{scope} would be {extents}, with a side over {limits.image_side}"
    if extents.depth > limits.image_depth:
        return f"{scope} would be {extents}, with over {limits.image_depth} layers"
    if math.prod(shape) > INT32_MAX:
        return f"{scope} would be {extents}, with more elements than 32-bit indices reach"
    return None


def _merits(tensors: Sequence[Tensor], scope: str) -> Merits:
    """What speaks for a scope, weightiest first."""
    bordered = weights = planes = narrowest = 0
    for tensor in tensors:
        bordered += len(tensor.reads.sliding & image_axes(len(tensor.shape), scope).bordered)
        weights += tensor.reads.as_weights and scope == TEXTURE_WEIGHT
        # Caches hold patches of one layer, so layers of a single texel share nothing.
        sides = image_extents(_known(tensor), scope)[:2]
        planes += sides != (1, 1)
        narrowest += min(sides)  # and an image of one row fills only a row of each patch
    return bordered, weights, planes, scope == TEXTURE, narrowest


def _why_best(merits: Merits) -> str:
    bordered, weights, _, is_plain, _ = merits
    if bordered:
        return "a window slides along the image's sides, where the border pads it"
    if weights:
        return "each output slice reads its weights along one row"
    return "neighbouring pixels are neighbouring texels" if is_plain else "it avoids layers of one texel"


def _known(tensor: Tensor) -> list[int]:
    return [extent for extent in tensor.shape if extent is not None]


def _upper_bound(extent: tirx.Expr, bounds: Mapping[str, int]) -> int | None:
    if isinstance(extent, tirx.IntImm):
        return extent.value
    names: set[Var] = variables(extent)
    if any(var.name not in bounds for var in names):
        return None
    return analyzer_for({var: bounds[var.name] + 1 for var in names}).const_int_bound(extent).max_value
