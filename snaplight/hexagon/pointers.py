"""Loads through a pointer, which TIR's expressions lack."""

from __future__ import annotations

from tvm import ir, tirx

from snaplight.analysis.expressions import Buffer, Expr, find, is_call, load, loads, rewrite, variables
from snaplight.targets import HVX_BYTES

_LOAD = "snaplight_load_word"
_MOST_WORDS = 2**29  # a bound on any block, in a 32-bit address space


def word_at(pointer: Expr, offset: Expr) -> Expr:
    """Word `offset` of the vector-aligned block at a 32-bit address, or zero if that is null.

    A ramp of offsets gives a vector of words.
    """
    lanes = f"x{offset.lanes.value}" if isinstance(offset, tirx.Ramp) else ""
    return tirx.call_pure_extern(f"uint32{lanes}", _LOAD, pointer, offset)


def byte_at(pointer: Expr, offset: Expr, dtype: str) -> Expr:
    return (word_at(pointer, offset // 4) >> (offset % 4 * 8).astype("uint32")).astype(dtype)


def pointer_tables(func: tirx.PrimFunc) -> list[Buffer]:
    """The parameters that hold addresses."""
    tables = {at.source for call in _pointer_loads(func.body) for at in loads(call.args[1])}
    return [param for param in func.params if param in tables]


def lower_pointers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Declare a buffer at each pointer. This comes before loops are vectorised."""
    if not _pointer_loads(func.body):
        return func
    body = rewrite(func.body, tirx.For, _serial_across_blocks)
    return func.with_body(rewrite(body, tirx.BufferStore, _with_blocks))


def _pointer_loads(root: tirx.Stmt) -> list[ir.Call]:
    return [call for call in find(root, ir.Call) if _is_pointer_load(call)]


def _is_pointer_load(call: ir.Call) -> bool:
    return is_call(call, "call_pure_extern") and call.args[0].value == _LOAD


def _serial_across_blocks(loop: tirx.For) -> tirx.For:
    """One vector cannot come from several blocks."""
    pointers = [call.args[1] for call in _pointer_loads(loop.body)]
    if loop.kind == tirx.ForKind.VECTORIZED and loop.loop_var in variables(pointers):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
    return loop


def _with_blocks(store: tirx.BufferStore) -> tirx.Stmt:
    declarations = []

    def through_buffer(call: ir.Call) -> Expr:
        if not _is_pointer_load(call):
            return call
        _, pointer, offset = call.args
        block = tirx.decl_buffer([_MOST_WORDS], "uint32", "block", data_alignment=HVX_BYTES, layout=None)
        address = ir.Call(ir.Op.get("tirx.reinterpret"), [pointer.astype("uint64")], ret_ty=block.data.ty)
        declarations.append(tirx.DeclBuffer(block, data=address))
        zero = tirx.const(0, "uint32")
        null = tirx.Broadcast(zero, offset.lanes) if isinstance(offset, tirx.Ramp) else zero
        return tirx.if_then_else(pointer != 0, load(block, [offset]), null)

    store = rewrite(store, ir.Call, through_buffer)
    return tirx.stmt_seq(*declarations, store)
