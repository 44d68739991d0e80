"""What stays in float32 when the rest of a model is stored as float16."""

from __future__ import annotations

import math

import numpy as np
from tvm import tirx
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import Buffer, find, is_call, is_constant
from snaplight.analysis.stages import Stage
from snaplight.analysis.widths import FLOAT16_MAX
from snaplight.graph.contractions import find_contraction, is_product_of_loads
from snaplight.graph.movements import is_movement
from snaplight.graph.region import Region

FLOAT16_LEAST = 2.0**-14  # smaller values lose precision, and a GPU may flush them to zero
MOST_SCORE_STEPS = 8  # between a product and its softmax


def largest_magnitude(array: np.ndarray) -> float:
    """Without the copy that `abs` would make."""
    return float(max(array.max(), -array.min()))


def suits_float16(constant: np.ndarray) -> bool:
    if constant.dtype == np.float16:
        return True
    largest = largest_magnitude(constant)
    return largest == 0 or FLOAT16_LEAST <= largest <= FLOAT16_MAX


def keep_wide(region: Region) -> None:
    """Make temporaries, which are stored in float32, of the tensors that float16 may not hold."""
    for buffer in (_sums_of_squares(region) | _scores_and_masks(region)) - region.caches.keys():
        region.declared.pop(buffer, None)


def _scores_and_masks(region: Region) -> set[Buffer]:
    """What a softmax takes from a product of activations, and masks that hold a huge number for "never"."""
    wide: set[Buffer] = set()
    scores: dict[Buffer, set[Buffer]] = {}  # with the steps that led to each
    for stage in region.stages:
        steps = set().union(*(scores.get(one, ()) for one in stage.sources))
        if stage.buffer in region.outputs:
            continue
        if not stage.fold:
            is_huge = any(FLOAT16_MAX < abs(one.value) < math.inf for one in find(stage.value, tirx.FloatImm))
            is_mask = is_huge and not find(stage.value, (tirx.Min, tirx.Max))
            if is_mask or (is_movement(stage.value) and not wide.isdisjoint(stage.sources)):
                wide.add(stage.buffer)
            if steps and len(steps) < MOST_SCORE_STEPS:
                scores[stage.buffer] = steps | {stage.buffer}
        elif stage.fold.combine is tirx.Max:
            wide |= steps
        elif is_product_of_loads(stage.value) and not any(one in region.weights for one in stage.sources):
            scores[stage.buffer] = {stage.buffer}
    return wide


def _sums_of_squares(region: Region) -> set[Buffer]:
    """The steps of a norm that is written out: squares pass 65,504 from 256 up.

    Those are the squares, their sum, and what is computed from that alone.
    """
    squares = {stage.buffer for stage in region.stages if _is_square(stage)}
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


def _is_square(stage: Stage) -> bool:
    value = stage.value
    if is_call(value, "pow"):
        return is_constant(value.args[1], 2)
    return not stage.fold and isinstance(value, tirx.Mul) and structural_equal(value.a, value.b)
