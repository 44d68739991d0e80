"""Puts each buffer on the stack, in the workspace or in VTCM, aligned for HVX."""

from __future__ import annotations

from tvm import ir, tirx

from snaplight.analysis.expressions import (
    Buffer,
    bytes_of,
    dtype_of,
    is_static,
    new_buffer,
    rewrite,
    substitute,
)
from snaplight.hexagon.instructions import VECTOR
from snaplight.targets import HVX_BYTES, HVX_REGISTERS

VTCM = "global.vtcm"
STACK_BYTES = HVX_REGISTERS * HVX_BYTES  # the most that could live in registers
_DEVICE = 16, 0  # DLPack's kDLHexagon, and the only device of that type
_UINT8 = 1, 8  # DLPack's type code and bits


def align_params(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM assumes 64 bytes, which makes each vector access unaligned. Its Hexagon runtime gives 2 KiB."""
    aligned = {param: _aligned(param) for param in func.params if tirx.is_buffer_var(param)}
    params, body = substitute([func.params, func.body], aligned)
    return tirx.PrimFunc(list(params), body, func.ret_type, func.attrs)


def _aligned(buffer: Buffer) -> Buffer:
    return tirx.decl_buffer(
        buffer.shape,
        dtype_of(buffer),
        buffer.name,
        strides=buffer.strides,
        elem_offset=buffer.elem_offset,
        scope=buffer.scope(),
        data_alignment=max(HVX_BYTES, buffer.data_alignment),
        layout=None,
    )


def lower_allocations(func: tirx.PrimFunc) -> tirx.PrimFunc:
    body = rewrite(rewrite(func.body, tirx.SeqStmt, _freeing_vtcm), tirx.AllocBuffer, _allocate)
    return func.with_body(flat_sequences(body))


def flat_sequences(body: tirx.Stmt) -> tirx.Stmt:
    def flat(sequence: tirx.SeqStmt) -> tirx.Stmt:
        return tirx.SeqStmt([one for part in sequence.seq for one in getattr(part, "seq", [part])])

    return rewrite(body, tirx.SeqStmt, flat)


def _allocate(allocation: tirx.AllocBuffer) -> tirx.Stmt:
    buffer = allocation.buffer
    if buffer.scope() == VTCM:
        statements = _in_vtcm(buffer)
    elif is_static(buffer) and 0 < bytes_of(buffer) <= STACK_BYTES:
        statements = _on_stack(buffer)
    else:
        statements = [allocation]
    return tirx.SeqStmt([*statements, _assume_aligned(buffer)])


def _assume_aligned(memory: ir.Var) -> tirx.Stmt:
    return tirx.AttrStmt(memory, "storage_alignment", tirx.const(HVX_BYTES, "int32"), tirx.Evaluate(0))


def _on_stack(buffer: Buffer) -> list[tirx.Stmt]:
    """Works around TVM, which asks the runtime even for accumulators, and aligns the stack to 16 bytes."""
    vectors = new_buffer(f"{buffer.name}_stack", [-(-bytes_of(buffer) // HVX_BYTES)], VECTOR, buffer.scope())
    kept = tirx.AllocBuffer(vectors, annotations={"disable_lower_builtin": tirx.const(1, "bool")})
    return [kept, tirx.DeclBuffer(buffer, data=vectors.data)]


def _in_vtcm(buffer: Buffer) -> list[tirx.Stmt]:
    """Works around TVM's `LowerVtcmAlloc`, which crashes, and its lowering of `nd_mem_alloc_with_scope`.

    That sets the arguments of `free_nd` before the pointer exists, so both calls are written out here.
    """
    pointer = tirx.Var(f"{buffer.name}_vtcm", buffer.data.ty)
    shape = tirx.tvm_stack_make_shape(tirx.const(bytes_of(buffer), "int64"))
    call = tirx.call_packed("device_api.hexagon.alloc_nd", *_DEVICE, *_UINT8, VTCM, 1, shape)
    call = ir.Call(call.op, call.args, ret_ty=pointer.ty)
    return [tirx.Bind(pointer, call), _assume_aligned(pointer), tirx.DeclBuffer(buffer, data=pointer)]


def _freeing_vtcm(sequence: tirx.SeqStmt) -> tirx.Stmt:
    buffers = [one.buffer for one in reversed(sequence.seq) if isinstance(one, tirx.AllocBuffer)]
    frees = [
        tirx.Evaluate(tirx.call_packed("device_api.hexagon.free_nd", *_DEVICE, VTCM, buffer.data))
        for buffer in buffers
        if buffer.scope() == VTCM
    ]
    return tirx.SeqStmt([*sequence.seq, *frees])
