"""Answers `R.inspect` for a launch plan, which has no host code and holds only compact tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import tvm
from tvm import ir, relax, tirx
from tvm.sym import Analyzer

from snaplight.analysis.expressions import cast, dtype_of, find, index, rewrite
from snaplight.errors import ModelError
from snaplight.graph.functions import relax_functions
from snaplight.graph.tensors import tensor_dtype

_PREFIX = "relax.inspect.tensor_"
# From a tensor's extents, its element type and the axis that is asked about.
_ANSWERS: dict[str, Callable[[Sequence[ir.Expr], tvm.DataType, int], ir.Expr | int]] = {
    "ndim": lambda shape, _dtype, _axis: len(shape),
    "shape_i": lambda shape, _dtype, axis: shape[axis],
    "stride_i": lambda shape, _dtype, axis: math.prod(shape[axis + 1 :]),
    "byte_offset": lambda *_: 0,
    "elem_offset": lambda *_: 0,
    "dtype_code": lambda _shape, dtype, _axis: dtype.type_code,
    "dtype_bits": lambda _shape, dtype, _axis: dtype.bits,
    "dtype_lanes": lambda _shape, dtype, _axis: dtype.lanes,
}


def answer_inspections(mod: tvm.IRModule) -> tvm.IRModule:
    if not any(map(_question, find(relax_functions(mod), ir.Call))):
        return mod
    mod = relax.transform.CanonicalizeBindings()(relax.transform.InlinePrivateFunctions()(mod))
    mod["main"] = rewrite(mod["main"], ir.Call, _answer)
    return mod


def _question(call: ir.Call) -> str:
    name = getattr(call.op, "name", "")
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else ""


def _answer(call: ir.Call) -> ir.Expr:
    if not _question(call):
        return call
    tensor, axis = (*call.args, index(0))[:2]
    axis, subject = Analyzer().simplify(axis), f"R.inspect.tensor_{_question(call)}"
    if not isinstance(tensor.ty.shape, relax.ShapeExpr) or not isinstance(axis, tirx.IntImm):
        raise ModelError(f"in a launch plan, {subject} needs a declared shape and a fixed axis")
    if len(call.args) > 1 and not 0 <= axis.value < tensor.ty.ndim:
        raise ModelError(f"{subject} asks for axis {axis.value} of a tensor of rank {tensor.ty.ndim}")
    shape, dtype = list(tensor.ty.shape.values), tvm.DataType(tensor_dtype(tensor.ty))
    answer = _ANSWERS[_question(call)](shape, dtype, axis.value)
    return tirx.const(answer, dtype_of(call)) if isinstance(answer, int) else cast(answer, dtype_of(call))
