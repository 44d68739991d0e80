"""Finds the schedule that a dlight `SBlockInfo` describes."""

from __future__ import annotations

import gc

from tvm import s_tir
from tvm.s_tir.dlight.analysis import SBlockInfo

from snaplight.errors import InputError


def schedule_of(block_info: SBlockInfo) -> s_tir.Schedule:
    """The live schedule that knows this block.

    Works around TVM: an `SBlockInfo` keeps no reference to its schedule, and cannot reach its buffers
    without one. The search takes some milliseconds, which passing the schedule saves.
    """
    for candidate in gc.get_referrers(s_tir.Schedule):
        if isinstance(candidate, s_tir.Schedule):
            try:
                candidate.get(block_info.block_rv)
            except (IndexError, ValueError):
                continue
            return candidate
    raise InputError(f"the schedule of block {block_info.name!r} no longer exists, or no longer holds it")
