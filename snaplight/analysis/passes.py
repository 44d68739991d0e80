"""Makes TIR passes of plain functions, for both targets' pipelines."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx
from tvm.ir.transform import Pass


def on_functions(change: Callable[[tirx.PrimFunc], tirx.PrimFunc], kind: str = "", name: str = "") -> Pass:
    """With `kind`, only for the functions of that kind of target."""

    def transform(func: tirx.PrimFunc, _mod: object, _context: object) -> tirx.PrimFunc:
        target = func.attrs.get("target")
        return change(func) if not kind or (target and target.kind.name == kind) else func

    return tirx.transform.prim_func_pass(
        transform, opt_level=0, name=f"snaplight.{(name or change.__name__).lstrip('_')}"
    )


def on_bodies(change: Callable[[tirx.Stmt], tirx.Stmt], kind: str = "") -> Pass:
    return on_functions(lambda func: func.with_body(change(func.body)), kind, change.__name__)
