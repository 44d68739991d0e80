"""What stays in float32 when the rest of a model is stored as float16."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import ir, tirx
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import Buffer, find, is_call, loads
from snaplight.analysis.stages import Stage, moving
from snaplight.analysis.widths import FLOAT16_MAX
from snaplight.graph.contractions import find_contraction, is_product_of_loads
from snaplight.graph.movements import is_movement
from snaplight.graph.region import Region

FLOAT16_LEAST = 2.0**-14  # smaller values lose precision, and a GPU may flush them to zero


def largest_magnitude(array: np.ndarray) -> float:
    """Without the copy that `abs` would make."""
    return float(max(array.max(), -array.min()))


def suits_float16(constant: np.ndarray) -> bool:
    if constant.dtype == np.float16 or constant.dtype.kind != "f":
        return True
    largest = largest_magnitude(constant)
    return largest == 0 or FLOAT16_LEAST <= largest <= FLOAT16_MAX


def keep_wide(region: Region) -> None:
    """Make temporaries, which are stored in float32, of the tensors that float16 may not hold."""
    learned = _learned(region)
    angles = _leading_to(("sin", "cos"), region) - learned
    wide = _sums_of_squares(region) | _scores(region, learned) | angles
    for buffer in wide - {*region.inputs, *region.outputs, *region.caches}:
        region.declared.pop(buffer, None)


def _learned(region: Region) -> set[Buffer]:
    """What depends on a conv or a matmul. The rest is bookkeeping, such as positions and masks."""
    found: set[Buffer] = set()
    for stage in region.stages:
        if (moving(stage.reduce_axes) and isinstance(stage.value, tirx.Mul)) or not found.isdisjoint(
            stage.sources
        ):
            found.add(stage.buffer)
    return found


def _leading_to(functions: Sequence[str], region: Region) -> set[Buffer]:
    """What the arguments of these functions are computed from, back to the last reduction."""
    found: set[Buffer] = set()
    for stage in reversed(region.stages):
        if stage.buffer in found and not moving(stage.reduce_axes):
            found.update(stage.sources)
        calls = (one for one in find(stage.value, ir.Call) if any(is_call(one, name) for name in functions))
        found.update(at.source for call in calls for at in loads(call))
    return found


def _scores(region: Region, learned: set[Buffer]) -> set[Buffer]:
    """Masks and products of activations on their way to a softmax, and all that they go into."""
    path, wide = _leading_to(["exp"], region), _huge(region)

    def may_be_huge(source: Buffer) -> bool:
        if source in region.constants:
            return not suits_float16(region.constants[source])
        return source in wide or source not in learned

    for stage in region.stages:
        if stage.buffer in path:
            is_product = stage.fold and is_product_of_loads(stage.value)
            is_score = is_product and not any(one in region.weights for one in stage.sources)
            if (
                is_score
                or stage.buffer not in learned
                or (not stage.fold and any(map(may_be_huge, stage.sources)))
            ):
                wide.add(stage.buffer)
    return wide


def _huge(region: Region) -> set[Buffer]:
    """What holds a number past float16's range for "never", and moves of that."""
    wide: set[Buffer] = set()
    for stage in region.stages:
        is_huge = any(FLOAT16_MAX < abs(one.value) < math.inf for one in find(stage.value, tirx.FloatImm))
        is_mask = is_huge and not find(stage.value, (tirx.Min, tirx.Max))
        if not stage.fold and (is_mask or (is_movement(stage.value) and not wide.isdisjoint(stage.sources))):
            wide.add(stage.buffer)
    return wide


def _sums_of_squares(region: Region) -> set[Buffer]:
    """The steps of a norm that is written out: squares pass 65,504 from 256 up.

    Those are the squares, their sum, and what is computed from that alone.
    """
    squares = {stage.buffer for stage in region.stages if _is_power(stage)}
    wide: set[Buffer] = set()
    for stage in region.stages:
        sources = {one for one in stage.sources if one not in region.constants}
        if not sources or stage.buffer in region.outputs:
            continue
        if not stage.fold and sources <= wide:
            wide.add(stage.buffer)
        elif stage.fold and sources <= squares and not find_contraction(stage, region.constants):
            wide |= {stage.buffer, *sources}
    return wide


def _is_power(stage: Stage) -> bool:
    """A square, or a higher one."""
    value = stage.value
    if is_call(value, "pow"):
        return isinstance(value.args[1], tirx.FloatImm) and value.args[1].value >= 2
    return not stage.fold and isinstance(value, tirx.Mul) and structural_equal(value.a, value.b)
