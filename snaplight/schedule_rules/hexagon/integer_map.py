"""The rules for integer elementwise operators, changes of layout, and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import ir, s_tir, tirx
from tvm.target import Target

from snaplight.analysis.expressions import Buffer, dtype_of, is_call, loads
from snaplight.analysis.parsing import stages_of
from snaplight.analysis.reductions import FusedReduction, match_reduction, reductions_and_outputs
from snaplight.analysis.stages import Declined, Stage
from snaplight.analysis.strides import Access, linear_pieces
from snaplight.analysis.windows import BYTES, with_linear_indices
from snaplight.hexagon.instructions import WORD_BYTES
from snaplight.schedule_rules.hexagon.base import HexagonRule
from snaplight.schedule_rules.hexagon.hvx.copies import Copy, fill_bytes
from snaplight.schedule_rules.hexagon.hvx.epilogues import Epilogue
from snaplight.schedule_rules.hexagon.hvx.folds import Folding
from snaplight.schedule_rules.hexagon.hvx.maps import Map
from snaplight.schedule_rules.hexagon.hvx.program import Program


@dataclass(frozen=True)
class WholeVectors:
    """These rules have nothing to choose."""

    microseconds: None = None

    def __str__(self) -> str:
        return "whole vectors"


@dataclass(frozen=True, eq=False)
class Maps:
    func: tirx.PrimFunc
    steps: list[Map | Copy]
    fills: dict[Buffer, int]  # the padding of blocks that their channels do not fill


class Elementwise(HexagonRule[Maps, WholeVectors]):
    name = "elementwise"

    def match(self, func: tirx.PrimFunc) -> Maps:
        maps = Maps(func, [], {})
        for stage in _outputs(func):
            if dtype_of(stage.buffer) not in ("int32", *BYTES):
                raise Declined(f"it writes {dtype_of(stage.buffer)}")
            if (fill := _padding(stage)) is not None:
                maps.fills[stage.buffer] = fill
                stage = replace(stage, value=stage.value.args[1], condition=stage.value.args[0])
            is_in_words = stage.shape[-1:] == (WORD_BYTES,)  # a zip may then write the padding too
            maps.steps.extend(_step(piece, fill if is_in_words else None) for piece in linear_pieces(stage))
        if not maps.steps or all(isinstance(one, Copy) and one.shape.kind == "scalar" for one in maps.steps):
            raise Declined("it moves no whole vectors")
        return maps

    def plan(self, matched: Maps, target: Target) -> Sequence[WholeVectors]:
        return [WholeVectors()]

    def schedule(self, matched: Maps, plan: WholeVectors) -> s_tir.Schedule:
        program = Program()
        for buffer, byte in matched.fills.items():
            fill_bytes(program, buffer, byte)
        for step in matched.steps:
            step.emit(program)
        return program.schedule(matched.func)


class Reduction(HexagonRule[FusedReduction, WholeVectors]):
    name = "reduction"

    def match(self, func: tirx.PrimFunc) -> FusedReduction:
        reduction = with_linear_indices(match_reduction(func))
        _folding(reduction, Epilogue(Program(), reduction)).check_vectors()
        return reduction

    def plan(self, matched: FusedReduction, target: Target) -> Sequence[WholeVectors]:
        return [WholeVectors()]

    def schedule(self, matched: FusedReduction, plan: WholeVectors) -> s_tir.Schedule:
        program = Program()
        epilogue = Epilogue(program, matched)
        _folding(matched, epilogue).emit(program)
        epilogue.finish()
        return program.schedule(matched.func)


def _outputs(func: tirx.PrimFunc) -> list[Stage]:
    """The stages that write parameters, with all earlier ones inlined."""
    stages = stages_of(func)
    for stage in stages:
        if stage.fold or not stage.fills_buffer:
            raise Declined("it has a reduction" if stage.fold else "it does not fill a tensor in order")
    return reductions_and_outputs(stages, func.params)[1]


def _padding(stage: Stage) -> int | None:
    """The byte that the stage writes where its guard fails."""
    value = stage.value
    is_guarded = is_call(value, "if_then_else") and isinstance(value.args[2], tirx.IntImm)
    return value.args[2].value if is_guarded and dtype_of(value) in BYTES else None


def _step(stage: Stage, fill: int | None) -> Map | Copy:
    to, value = Access.of(stage.buffer, stage.indices, stage.axes), stage.value
    if isinstance(value, ir.TensorLoad) and not loads(list(value.indices)):
        source = Access.reading(value, stage.axes)
        if all(source.stride(axis) > 0 for axis in stage.axes if axis.extent > 1):
            return replace(Copy.between(to, source, stage.axes), fill=fill if _starts_words(to) else None)
    step = Map(to, stage.axes, value)
    step.check_vectors()
    return step


def _starts_words(to: Access) -> bool:
    """Whether it writes the first bytes of each word in one run, so that a fill may follow them."""
    return not to.offset % WORD_BYTES and all(n == 1 or not n % WORD_BYTES for n in to.strides.values())


def _folding(reduction: FusedReduction, epilogue: Epilogue) -> Folding:
    term = reduction.term.value if isinstance(reduction.term, tirx.Cast) else reduction.term
    if not isinstance(term, ir.TensorLoad) or not isinstance(reduction.fold.identity, tirx.IntImm):
        raise Declined("it does not fold the elements of an integer tensor")
    source = Access.reading(term, reduction.axes + reduction.fold.axes)
    if any(source.stride(axis) <= 0 for axis in reduction.axes + reduction.fold.axes):
        raise Declined("it does not read a tensor forwards")
    return Folding(epilogue.to, source, reduction.axes, reduction.fold)
