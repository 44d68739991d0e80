"""Gives a kernel a buffer in place of a texture that it cannot use as an image.

An image is written a whole texel at a time, and one kernel cannot both read and write it. Schedules
from other rules, scatters and updates in place need more, so they work on a copy.
"""

from __future__ import annotations

import math

from tvm import tirx

from snaplight.analysis.expressions import (
    Buffer,
    dtype_of,
    find,
    index,
    is_constant,
    loads,
    new_buffer,
    rewrite,
    substitute,
    unflatten,
)
from snaplight.analysis.parsing import statements
from snaplight.analysis.reductions import LANES
from snaplight.texture.lowering import texel_stores
from snaplight.texture.scopes import GLOBAL, is_texture


def stage_through_buffers(body: tirx.Stmt, threads: int) -> tirx.Stmt:
    steps = (step for statement in statements(body) for step in _with_scratch_placed(statement))
    return tirx.stmt_seq(*(step for kernel in steps for step in _staged(kernel, threads)))


def _with_scratch_placed(kernel: tirx.Stmt) -> list[tirx.Stmt]:
    """A kernel cannot allocate global memory. A lone work-item gets the host's, and many use their own."""
    launches = [one for one in find(kernel, tirx.AttrStmt) if one.attr_key == "thread_extent"]
    scratch = [one for one in find(kernel, tirx.AllocBuffer) if one.buffer.scope().startswith(GLOBAL)]
    if not launches or not scratch:
        return [kernel]
    if all(is_constant(one.value, 1) for one in launches):
        return [
            *scratch,
            rewrite(kernel, tirx.AllocBuffer, lambda one: tirx.Evaluate(0) if one in scratch else one),
        ]
    buffers = [one.buffer for one in scratch]
    return [
        substitute(kernel, {one: new_buffer(one.name, one.shape, dtype_of(one), "local") for one in buffers})
    ]


def _staged(kernel: tirx.Stmt, threads: int) -> list[tirx.Stmt]:
    stores = [store for store in find(kernel, tirx.BufferStore) if is_texture(store.buffer.scope())]
    if not stores:
        return [kernel]
    whole = {store for loop in find(kernel, tirx.For) for store in texel_stores(loop)}
    read = {at.source for at in loads(kernel)}
    unfit = dict.fromkeys(store.buffer for store in stores if store not in whole or store.buffer in read)
    copies = {one: new_buffer(f"{one.name}_copy", one.shape, dtype_of(one)) for one in unfit}
    return [
        *(tirx.AllocBuffer(copy) for copy in copies.values()),
        *(_copy_kernel(texture, copy, threads) for texture, copy in copies.items()),
        substitute(kernel, copies) if copies else kernel,
        *(_copy_kernel(copy, texture, threads) for texture, copy in copies.items()),
    ]


def _copy_kernel(source: Buffer, destination: Buffer, threads: int) -> tirx.Stmt:
    group, item, lane = (tirx.Var(name, "int32") for name in ("group", "item", "lane"))
    extents = [extent.astype("int32") for extent in source.shape[:-1]]
    texel, count = group * threads + item, math.prod(extents)
    indices = [*unflatten(texel, extents), lane]
    copy = tirx.BufferStore(destination, tirx.BufferLoad(source, indices), indices)
    body = tirx.For(lane, index(0), index(LANES), tirx.ForKind.VECTORIZED, copy)
    body = tirx.IfThenElse(texel < count, body, None)
    for var, extent, tag in (
        (item, index(threads), "threadIdx.x"),
        (group, -(-count // threads), "blockIdx.x"),
    ):
        thread = tirx.IterVar((0, extent), var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(thread, "thread_extent", extent, body)
    return body
