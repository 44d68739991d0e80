"""Gets vectors whose length is not a power of two through TVM and LLVM."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import ir, tirx

from snaplight.analysis.expressions import (
    Buffer,
    dtype_of,
    find,
    index,
    is_constant,
    load,
    loads,
    rewrite,
)
from snaplight.hexagon.allocation import flat_sequences
from snaplight.hexagon.instructions import first_lanes
from snaplight.targets import HVX_BYTES

_HVX_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


def keep_scalar_elements(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Works around TVM, whose `StorageRewrite` can give a buffer a type such as `float32x15`, which it cannot
    then address. One scalar read prevents that, and `RemoveNoOp` later drops it.
    """

    def after_a_read(store: tirx.BufferStore) -> tirx.Stmt:
        if _lanes(store.value).bit_count() == 1:
            return store
        return tirx.SeqStmt([tirx.Evaluate(load(store.buffer, [0])), store])

    return func.with_body(flat_sequences(rewrite(func.body, tirx.BufferStore, after_a_read)))


def fill_half_comparisons(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Works around LLVM 22, which ends the process on a minimum or maximum of 17 to 31 float16 lanes."""
    whole = HVX_BYTES // 2

    def filled(one: tirx.Min | tirx.Max) -> ir.Expr:
        lanes = _lanes(one)
        if dtype_of(one) != f"float16x{lanes}" or not whole // 4 < lanes < whole // 2:
            return one
        rest = tirx.Broadcast(tirx.const(0, "float16"), whole - lanes)
        return _first([type(one)(_first([one.a, rest], whole), _first([one.b, rest], whole))], lanes)

    return func.with_body(rewrite(func.body, (tirx.Min, tirx.Max), filled))


def mask_odd_vectors(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """LLVM moves a vector of, say, 28 lanes in scalar pieces. A masked access of 32 is one instruction."""

    def read(at: ir.TensorLoad) -> ir.Expr:
        if not (access := _masked(at.source, at.indices)):
            return at
        ramp, mask = access
        whole = tirx.op.masked_load(f"{dtype_of(at.source)}x{_lanes(ramp)}", at.source, ramp, mask)
        return _first([whole], _lanes(at))

    def write(store: tirx.BufferStore) -> tirx.Stmt:
        if not (access := _masked(store.buffer, store.indices)):
            return store
        ramp, mask = access
        # The lanes past the end are not written. Taking them from zeros leaves the others in place.
        zeros = tirx.Broadcast(tirx.const(0, dtype_of(store.buffer)), _lanes(store.value))
        value = _first([store.value, zeros], _lanes(ramp))
        return tirx.Evaluate(tirx.op.masked_store(store.buffer, value, ramp, mask))

    def mask(store: tirx.BufferStore) -> tirx.Stmt:
        # Where a statement changes the width of its lanes, LLVM does better with its own pieces.
        widths = {cast.ty.dtype.bits for cast in find(store, tirx.Cast) if _lanes(cast) > 1}
        widths |= {at.ty.dtype.bits for at in loads(store) if _lanes(at) > 1}
        return write(rewrite(store, ir.TensorLoad, read)) if widths <= {store.value.ty.dtype.bits} else store

    return func.with_body(rewrite(func.body, tirx.BufferStore, mask))


def _masked(buffer: Buffer, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ir.Expr] | None:
    """The next power of two of positions, and which of them count."""
    (ramp,) = indices
    if not (isinstance(ramp, tirx.Ramp) and is_constant(ramp.stride, 1)):
        return None
    lanes, element = _lanes(ramp), buffer.dtype
    if lanes.bit_count() == 1 or lanes * element.itemsize <= HVX_BYTES // 2:
        return None
    if buffer.scope() == "local" or dtype_of(buffer) not in _HVX_INTEGERS:
        return None
    whole = 1 << lanes.bit_length()
    return tirx.Ramp(ramp.base, ramp.stride, whole), first_lanes(lanes, whole)


def _lanes(vector: ir.Expr) -> int:
    return vector.ty.dtype.lanes


def _first(vectors: list[ir.Expr], lanes: int) -> ir.Expr:
    return tirx.Shuffle(vectors, list(map(index, range(lanes))))
