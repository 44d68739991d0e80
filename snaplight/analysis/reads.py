"""How a buffer is read, as far as that bears on where it should be stored."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tvm import ir, s_tir, tirx

from snaplight.analysis.expressions import Buffer, Expr, Var, find, is_call, loads, variables


@dataclass(frozen=True)
class Reads:
    sliding: frozenset[int] = frozenset()  # axes that a window slides along, or that are padded
    as_weights: bool = False  # a reduction picks one entry of the first axis, and sums over the rest

    def __or__(self, other: Reads) -> Reads:
        return Reads(self.sliding | other.sliding, self.as_weights or other.as_weights)


def reads_in(
    value: Expr | tirx.Stmt, spatial: Collection[Var], summed: Collection[Var]
) -> dict[Buffer, Reads]:
    guards = [call for call in find(value, ir.Call) if is_call(call, "if_then_else")]
    padded = {call.args[1]: variables(call.args[0]) for call in guards}
    found: dict[Buffer, Reads] = {}
    for at in loads(value):
        used = [variables(position) for position in at.indices[:-1]]
        moves = [not names.isdisjoint(spatial) for names in used]
        sums = [not names.isdisjoint(summed) for names in used]
        sliding = frozenset(
            axis
            for axis, names in enumerate(used)
            if moves[axis] and (sums[axis] or not names.isdisjoint(padded.get(at, ())))
        )
        lanes_move = bool(at.indices) and not variables(at.indices[-1]).isdisjoint(spatial)
        as_weights = lanes_move and any(sums) and not sums[0] and not any(moves[1:])
        found[at.source] = found.get(at.source, Reads()) | Reads(sliding, as_weights)
    return found


def reads_of(funcs: Iterable[tirx.PrimFunc]) -> dict[Buffer, Reads]:
    """How the blocks of these functions read each buffer."""
    found: dict[Buffer, Reads] = {}
    for block in find([func.body for func in funcs], s_tir.SBlock):
        summed = {one.var for one in block.iter_vars if one.iter_type == tirx.IterVar.CommReduce}
        spatial = {one.var for one in block.iter_vars} - summed
        if block.iter_vars:
            for buffer, reads in reads_in(block.body, spatial, summed).items():
                found[buffer] = found.get(buffer, Reads()) | reads
    return found
