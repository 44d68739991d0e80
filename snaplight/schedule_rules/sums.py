"""Makes a function's float16 sums float32 ones."""

from __future__ import annotations

from tvm import s_tir, tirx

from snaplight.analysis.accesses import scratch_of
from snaplight.analysis.expressions import dtype_of, find, new_buffer
from snaplight.analysis.widths import widen_floats
from snaplight.schedule_rules.inlining import top_blocks


def with_float32_sums(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """If the function sums in float16, all but its parameters become float32.

    Widening only the accumulator would not do: a mean's sum overflows before it is divided.
    """
    blocks = find(func.body, s_tir.SBlock)
    sums = {
        store.buffer
        for block in blocks
        if block.init is not None
        for store in find(block.body, tirx.BufferStore)
        if dtype_of(store.buffer) == "float16" and not isinstance(store.value, tirx.Min | tirx.Max)
    }
    if not sums or any(block.match_buffers for block in blocks):
        return func
    sch, outputs = s_tir.Schedule(func), sums & set(func.params)
    for block in top_blocks(sch):
        for position, region in enumerate(sch.get(block).writes):
            if region.source in outputs and len(_writers(blocks, region.source)) == 1:
                sch.cache_write(block, position, "global")
    func = sch.mod["main"]
    wider = {
        buffer: new_buffer(buffer.name, buffer.shape, "float32", buffer.scope())
        for buffer in scratch_of(func)
        if dtype_of(buffer) == "float16"
    }
    return func.with_body(widen_floats(func.body, wider))


def _writers(blocks: list[s_tir.SBlock], buffer: tirx.Var) -> list[s_tir.SBlock]:
    stores = [block for block in blocks if not find(block.body, s_tir.SBlock)]
    return [block for block in stores if any(region.source.same_as(buffer) for region in block.writes)]
