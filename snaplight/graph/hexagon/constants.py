"""Computes the operators whose operands are all constants, with TVM's `FoldConstant`."""

from __future__ import annotations

from collections.abc import Iterator

import tvm
from tvm import ir, relax

from snaplight.analysis.expressions import find, is_call
from snaplight.analysis.widths import check_indexable
from snaplight.graph.functions import relax_functions
from snaplight.schedule_rules.sums import with_float32_sums


def with_constants_folded(mod: tvm.IRModule) -> tvm.IRModule:
    """By itself it allocates a result of any size, and sums float16 in float16."""
    mod, originals = mod.clone(), {name: mod[name] for name in _called_on_constants(mod)}
    for name, func in originals.items():
        check_indexable(func)
        mod[name] = with_float32_sums(func)
    mod = relax.transform.FoldConstant()(mod)
    for name, func in originals.items():  # Calls on data may share them.
        mod[name] = func
    return mod


def _called_on_constants(mod: tvm.IRModule) -> Iterator[ir.GlobalVar]:
    folded: set[ir.Var] = set()
    for binding in find(relax_functions(mod), relax.VarBinding):
        if is_call(call := binding.value, "call_tir") and all(
            isinstance(one, ir.GenericConst) or one in folded for one in call.args[1].fields
        ):
            folded.add(binding.var)
            yield call.args[0]
