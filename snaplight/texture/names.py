"""Gives a kernel's variables names that OpenCL C accepts. TVM prints them almost as it finds them."""

from __future__ import annotations

import re

from tvm import ir, tirx

from snaplight.analysis.expressions import Var, find, is_call, rewrite

_RESERVED = re.compile(
    r"kernel|global|local|private|constant|generic|uniform|pipe|restrict|inline|signed|sizeof|true|false"
    r"|complex|imaginary|asm|typeof|min|max|select|barrier|v(load|store)\w*|\w+_t"
    r"|(u?(char|short|int|long)|bool|half|float|double|quad)[\dx]*"
    r"|(get|read|write|convert|as|image|cl|vec)_\w+"
    r"|[A-Z][A-Z\d_]{2,}"  # as macros are spelt
)


def identifier(name: str) -> str:
    """`name` if it is an identifier that starts with a letter, or else one like it."""
    return re.sub(r"^(?![A-Za-z])", "v", re.sub(r"[^A-Za-z0-9_]", "_", name))


def with_valid_names(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    declared: list[Var] = list(kernel.params)
    called = set()
    for node in find(
        kernel.body, (tirx.For, tirx.AllocBuffer, tirx.DeclBuffer, tirx.Bind, tirx.Let, ir.Call)
    ):
        if isinstance(node, ir.Call):
            if is_call(node, "call_pure_extern") or is_call(node, "call_extern"):
                called.add(node.args[0].value)
        elif isinstance(node, tirx.For):
            declared.append(node.loop_var)
        else:
            declared.append(node.var if isinstance(node, tirx.Bind | tirx.Let) else node.buffer)
    renamed = {}
    for var in declared:
        name = identifier(var.name)
        name = f"v_{name}_" if name in called or _RESERVED.fullmatch(name) else name
        if name != var.name:
            renamed[var] = ir.Var(name, var.ty)
    if not renamed:
        return kernel
    params, body = rewrite([kernel.params, kernel.body], Var, lambda var: renamed.get(var, var))
    return tirx.PrimFunc(list(params), body, kernel.ret_type, kernel.attrs)
