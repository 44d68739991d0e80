"""Has a library check its inputs' sizes, as a launch plan does.

TVM's runtime takes bounds on trust, and a kernel would cut a larger size down to its bound.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import tvm
from tvm import ir, relax, tirx

from snaplight.analysis.expressions import Expr, cast
from snaplight.graph.conditions import size_names
from snaplight.runtime.formulas import Extent, Formula
from snaplight.runtime.sizing import Sizing

_NAME = "snaplight_check_sizes"
# Those of a tensor's extents, and of comparisons between them.
_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "+": tirx.Add,
    "-": tirx.Sub,
    "*": tirx.Mul,
    "//": lambda left, right: tirx.if_then_else(right == 0, right, left // right),
    "%": lambda left, right: tirx.if_then_else(right == 0, right, left % right),
    "min": tirx.Min,
    "max": tirx.Max,
    "<=": lambda left, right: cast(tirx.LE(left, right), "int64"),
    "==": lambda left, right: cast(tirx.EQ(left, right), "int64"),
}


def with_size_checks(mod: tvm.IRModule, sizing: Sizing) -> tvm.IRModule:
    """`main` then starts by raising ValueError for sizes that `sizing` refuses."""
    if not sizing.bounds:
        return mod
    mod, main = mod.clone(), mod["main"]
    sizes = size_names(main)
    mod[_NAME] = _checker(list(sizes.values()), sizing)
    # By name, or TVM would take the call for pure, and drop it.
    call = relax.BlockBuilder().normalize(
        ir.Call(relax.ExternFunc(_NAME), list(sizes), ty_args=[ir.TupleType([])])
    )
    first = relax.BindingBlock([relax.VarBinding(relax.Var("checked", call.ty), call)])
    body = relax.SeqExpr([first, *main.body.blocks], main.body.body)
    mod["main"] = relax.Function(main.params, body, main.ret_ty, is_pure=False, attrs=main.attrs)
    return mod


def _checker(names: list[str], sizing: Sizing) -> tirx.PrimFunc:
    sizes = {name: tirx.Var(name, "int64") for name in names}
    checks = (
        tirx.AssertStmt(holds, ir.StringImm("ValueError"), [ir.StringImm(message)])
        for holds, message in _conditions(sizes, sizing)
    )
    attributes = {"global_symbol": _NAME, "tirx.is_host_func": True}
    return tirx.PrimFunc(list(sizes.values()), tirx.stmt_seq(*checks)).with_attr(attributes)


def _conditions(sizes: Mapping[str, Expr], sizing: Sizing) -> Iterator[tuple[Expr, str]]:
    for name, size in sizes.items():
        least, most = sizing.span(name)
        yield tirx.And(least <= size, size <= most), f"the size {name!r} must be from {least} to {most}"
    for requirement in sizing.requirements:
        yield (
            tirx.NE(_expression(requirement, sizes), _expression(0, sizes)),
            f"the model needs {requirement}",
        )


def _expression(extent: Extent, sizes: Mapping[str, Expr]) -> Expr:
    if isinstance(extent, Formula):
        return _OPERATORS[extent.operator](_expression(extent.left, sizes), _expression(extent.right, sizes))
    return sizes[extent] if isinstance(extent, str) else tirx.const(extent, "int64")
