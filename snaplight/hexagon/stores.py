"""Keeps a scalar store after the vector store that it overwrites.

Works around LLVM 22, which puts two such stores in one packet, where the vector lands last.
"""

from __future__ import annotations

from tvm import tirx

from snaplight.analysis.expressions import Buffer, find, index, load
from snaplight.targets import HVX_BYTES


def store_barrier(buffer: Buffer) -> tirx.Stmt:
    """Cleaning a cache line takes the vector's slot, and no store moves across it."""
    address = tirx.address_of(load(buffer, [index(0)] * len(buffer.shape)))
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.hexagon.Y2.dccleana", address))


def order_stores(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Puts a barrier between two of the function's loop nests, if the second may overwrite the first."""
    if not isinstance(func.body, tirx.SeqStmt):
        return func
    in_vectors: set[Buffer] = set()
    nests = []
    for nest in func.body.seq:
        stores = [one for one in find(nest, tirx.BufferStore) if one.buffer.scope() != "local"]
        if earlier := [one.buffer for one in stores if one.buffer in in_vectors and _has_scalar_part(one)]:
            nests.append(store_barrier(earlier[0]))
            in_vectors.clear()
        nests.append(nest)
        in_vectors.update(one.buffer for one in stores if one.value.ty.dtype.lanes > 1)
    return func.with_body(tirx.SeqStmt(nests))


def _has_scalar_part(store: tirx.BufferStore) -> bool:
    dtype = store.value.ty.dtype
    return bool(dtype.bits * dtype.lanes % (8 * HVX_BYTES))
