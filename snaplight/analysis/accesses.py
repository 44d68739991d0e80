"""A function's buffers, and which of them it reads and writes."""

from __future__ import annotations

from tvm import ir, s_tir, tirx

from snaplight.analysis.expressions import Buffer, find, is_call


def scratch_of(func: tirx.PrimFunc) -> list[Buffer]:
    return [buffer for block in find(func.body, s_tir.SBlock) for buffer in block.alloc_buffers]


def buffers_of(func: tirx.PrimFunc) -> list[Buffer]:
    return [*filter(tirx.is_buffer_var, func.params), *scratch_of(func)]


def written_params(func: tirx.PrimFunc) -> list[Buffer]:
    written = {buffer for buffer, is_store in _accesses(func) if is_store}
    return [param for param in func.params if param in written]


def overwritten_params(func: tirx.PrimFunc) -> list[Buffer]:
    """Those that are written before they are read, so that what they held does not matter."""
    stored_first = dict(reversed(_accesses(func)))
    return [param for param in func.params if stored_first.get(param)]


def _accesses(func: tirx.PrimFunc) -> list[tuple[Buffer, bool]]:
    """Each access in order, and whether it is a store. One through a view counts for the viewed buffer."""
    blocks = find(func.body, s_tir.SBlock)
    views = {view.buffer: view.source.source for block in blocks for view in block.match_buffers}
    # A reduction reads what its own `init` has just stored.
    started = {
        at
        for block in blocks
        for store in find(block.init, tirx.BufferStore)
        for at in find(block.body, ir.TensorLoad)
        if at.source.same_as(store.buffer)
    }
    found = []
    for access in find(func.body, (ir.TensorLoad, tirx.BufferStore, ir.Call)):
        if isinstance(access, ir.Call):
            found += [(access.args[0], True)] if is_call(access, "masked_store") else []
        elif access not in started:
            is_store = isinstance(access, tirx.BufferStore)
            buffer = access.buffer if is_store else access.source
            while buffer in views:
                buffer = views[buffer]
            found.append((buffer, is_store))
    return found
