"""What stays in float32 when the rest of a model is stored as float16."""

from __future__ import annotations

import numpy as np
from tvm import tirx
from tvm_ffi import structural_equal

from snaplight.analysis.expressions import Buffer, is_call, is_constant
from snaplight.analysis.stages import Stage
from snaplight.analysis.widths import FLOAT16_MAX
from snaplight.graph.contractions import find_contraction
from snaplight.graph.region import Region

FLOAT16_LEAST = 2.0**-14  # smaller values lose precision, and a GPU may flush them to zero


def largest_magnitude(array: np.ndarray) -> float:
    """Without the copy that `abs` would make."""
    return float(max(array.max(), -array.min()))


def suits_float16(constant: np.ndarray) -> bool:
    if constant.dtype == np.float16:
        return True
    largest = largest_magnitude(constant)
    return largest == 0 or FLOAT16_LEAST <= largest <= FLOAT16_MAX


def widen_sums_of_squares(region: Region) -> None:
    """Make temporaries of the steps of a norm that is written out: squares pass 65,504 from 256 up.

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
    for buffer in wide:
        region.declared.pop(buffer, None)


def _is_square(stage: Stage) -> bool:
    value = stage.value
    if is_call(value, "pow"):
        return is_constant(value.args[1], 2)
    return not stage.fold and isinstance(value, tirx.Mul) and structural_equal(value.a, value.b)
