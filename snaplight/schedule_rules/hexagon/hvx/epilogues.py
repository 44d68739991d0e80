"""What follows a reduction: done on its registers if that can be, and else from a table of its results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from tvm import tirx

from snaplight.analysis.expressions import (
    Expr,
    Var,
    dtype_of,
    index,
    load,
    substitute,
    variables,
)
from snaplight.analysis.reductions import FusedReduction
from snaplight.analysis.stages import Axis, Declined, vars_of
from snaplight.analysis.strides import Access
from snaplight.analysis.windows import BYTES, split_bias
from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.instructions import Vector
from snaplight.schedule_rules.hexagon.hvx.expressions import Lanes
from snaplight.schedule_rules.hexagon.hvx.maps import Map
from snaplight.schedule_rules.hexagon.hvx.program import Program

Parts = list[Expr]


class TileLanes(Lanes):
    """`held` variables are in registers. `operand` gives the parts of an expression without them."""

    def __init__(
        self,
        program: Program,
        parts: int,
        interleaved: bool,
        held: Mapping[Var, Parts],
        operand: Callable[[Expr], Parts | None],
    ) -> None:
        super().__init__(program, parts, interleaved)
        self._held, self._operand = held, operand

    def leaf(self, expr: Expr) -> Parts | None:
        if expr in self._held:
            return None if dtype_of(expr) in BYTES else self._held[expr]
        return self._operand(expr) if variables(expr).isdisjoint(self._held) else None

    def byte_leaf(self, expr: Expr) -> Vector | None:
        return self._held[expr][0] if expr in self._held else None


class Epilogue:
    """The kernel stores `value`, in which `total` is the sum plus `bias`, at `to`.

    Its other operands may each vary along the axes of one of `groups`. Without any, nothing is fused.
    """

    def __init__(self, program: Program, reduction: FusedReduction, *groups: Collection[Axis]) -> None:
        self._program, self._reduction, self.total = program, reduction, reduction.total
        self.bias = index(0)
        self._later = list(zip(output_accesses(reduction), reduction.outputs, strict=True))
        if len(self._later) == 1 and groups and self._is_fusable(reduction.outputs[0].value, groups):
            self.to, output = self._later.pop()
            self.value = output.value
            if reduction.fold.combine is tirx.Add:  # a sum that starts from the bias saves an addition
                self.value, self.bias = split_bias(output.value, self.total)
        else:
            self.to, self.value = program.table("totals", reduction.axes, dtype_of(self.total)), self.total

    def finish(self) -> None:
        position = sum((axis.var * stride for axis, stride in self.to.strides.items()), index(0))
        for to, output in self._later:
            value = substitute(output.value, {self.total: load(self.to.buffer, [position])})
            Map(to, self._reduction.axes, value).emit(self._program)

    def _is_fusable(self, value: Expr, groups: Sequence[Collection[Axis]]) -> bool:
        def operand(expr: Expr) -> Parts | None:
            used = variables(expr) & set(vars_of(self._reduction.axes))
            return [index(0)] if any(used <= set(vars_of(group)) for group in groups) else None

        try:
            TileLanes(Program(), 1, False, {self.total: [hvx.splat(0)]}, operand).vectors(value)
        except Declined:
            return False
        return True


def output_accesses(reduction: FusedReduction) -> list[Access]:
    if any(output.condition is not None for output in reduction.outputs):
        raise Declined("it stores only some of its results")
    accesses = [Access.of(output.buffer, output.indices, reduction.axes) for output in reduction.outputs]
    if any(one.stride(axis) <= 0 for one in accesses for axis in reduction.axes if axis.extent > 1):
        raise Declined("an output is not stored forwards")
    return accesses
