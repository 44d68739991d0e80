"""Lets host code allocate a function's own textures."""

from __future__ import annotations

from tvm import ir, tirx

from snaplight.analysis.expressions import find, index, is_call, rewrite


def allocates_texture(statement: tirx.Stmt) -> bool:
    return isinstance(statement, tirx.DeclBuffer) and is_call(statement.data, "nd_mem_alloc_with_scope")


def lower_allocations(host: tirx.PrimFunc) -> tirx.PrimFunc:
    """Call the OpenCL runtime for each texture, and free it where its statements end.

    Works around TVM, which fails on the allocation that its own `InjectTextureAlloc` makes.
    """
    attributes = {one.attr_key: one.value for one in find(host.body, tirx.AttrStmt)}

    def runtime(method: str, result: ir.Type, *arguments: ir.Expr) -> ir.Call:
        leading = [
            ir.StringImm(f"device_api.opencl.{method}"),
            attributes["device_type"],
            attributes["device_id"],
        ]
        return ir.Call(ir.Op.get("tirx.tvm_call_packed"), [*leading, *arguments], ret_ty=result)

    def lower(sequence: tirx.SeqStmt) -> tirx.Stmt:
        steps, frees = [], []
        for statement in sequence.seq:
            if not allocates_texture(statement):
                steps.append(statement)
                continue
            request, dtype = statement.data, statement.buffer.dtype
            image = ir.Var("image", request.ty)
            made = runtime("alloc_nd", request.ty, index(dtype.type_code), index(dtype.bits), *request.args)
            steps += [tirx.Bind(image, made), tirx.DeclBuffer(statement.buffer, data=image)]
            frees.append(tirx.Evaluate(runtime("free_nd", ir.PrimType("int32"), request.args[0], image)))
        return tirx.stmt_seq(*steps, *frees) if frees else sequence

    return host.with_body(rewrite(host.body, tirx.SeqStmt, lower))
