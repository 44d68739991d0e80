"""What the legalisations share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import ir, relax, tirx

Legalization = Callable[[relax.BlockBuilder, ir.Call], ir.Expr]


def stock(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    return call.op.get_attr("FLegalize")(builder, call)


def extents(shape: Sequence[int] | None) -> list[ir.Expr]:
    return [tirx.const(extent, "int64") for extent in shape or ()]
