"""The rule for matmuls and GEMVs whose tensors are not packed, such as MLC-LLM's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import s_tir, tirx
from tvm.target import Target

from snaplight.analysis.convolutions import Convolution, match_matmul
from snaplight.analysis.expressions import Expr, index
from snaplight.records import Data
from snaplight.schedule_rules.adreno.conv import Conv
from snaplight.schedule_rules.adreno.conv_plan import ConvPlan, plan_for_few_pixels
from snaplight.schedule_rules.adreno.conv_problem import ConvProblem
from snaplight.targets import Limits, chip_of

Matched = tuple[Convolution, ConvProblem]


class Matmul(Conv):
    """The conv's tiles. With a symbolic number of rows, the host picks a GEMV's when there are few."""

    name = "matmul"
    _recognise = staticmethod(match_matmul)

    def plan(self, matched: Matched, target: Target) -> Sequence[ConvPlan]:
        return [_with_gemv(plan, matched[1], target) for plan in super().plan(matched, target)]

    def restore(self, matched: Matched, target: Target, settings: Data) -> ConvPlan | None:
        plan = super().restore(matched, target, settings)
        return plan and _with_gemv(plan, matched[1], target)

    def schedule(self, matched: Matched, plan: ConvPlan) -> s_tir.Schedule:
        tiled = super().schedule(matched, plan)
        if plan.for_few is None:
            return tiled
        (most, gemv), conv = plan.for_few, matched[0]
        few, many = super().schedule(matched, gemv).mod["main"], tiled.mod["main"]
        one, other = few.body.block, many.body.block
        has_few = tirx.LE(conv.rows.pixel.extent * conv.columns.pixel.extent, tirx.const(most, "int32"))
        body = tirx.stmt_seq(_only_if(has_few, one.body), _only_if(tirx.Not(has_few), other.body))
        root = s_tir.SBlock(
            [], [], [], "root", body, alloc_buffers=[*one.alloc_buffers, *other.alloc_buffers]
        )
        return s_tir.Schedule(many.with_body(s_tir.SBlockRealize([], True, root)))


def _only_if(test: Expr, kernel: tirx.Stmt) -> tirx.Stmt:
    """A loop of one turn or none: TVM puts no barrier under an `if`, even under the host's."""
    turns = tirx.Select(test, index(1), index(0))
    return tirx.For(tirx.Var("chosen", "int32"), index(0), turns, tirx.ForKind.SERIAL, kernel)


def _with_gemv(plan: ConvPlan, problem: ConvProblem, target: Target) -> ConvPlan:
    return replace(plan, for_few=plan_for_few_pixels(problem, plan, chip_of(target), Limits.of(target)))
