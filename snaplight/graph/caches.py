"""Keeps on the device the inputs that a model only extends and returns, such as past keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import tvm
from tvm import ir, relax, tirx

from snaplight.analysis.expressions import find, is_call, rewrite
from snaplight.analysis.extents import BOUNDS
from snaplight.errors import ModelError

APPEND = "snaplight.append"  # (input's number, axis, length so far, new positions): the longer cache
CACHE = "snaplight.cache"  # (input's number): its storage, which kernels update in place


def keep_caches(mod: tvm.IRModule, caches: Mapping[int, int], names: Sequence[str]) -> tvm.IRModule:
    """`caches` maps inputs of `main` to outputs. The outputs go; the inputs stay, to define their lengths."""
    # Without dataflow blocks, any of its values can be returned.
    main = relax.transform.ToNonDataflow()(relax.transform.CanonicalizeBindings()(mod))["main"]
    bound = {one.var: one.value for one in find(main.body, relax.VarBinding)}

    def resolved(value: ir.Expr) -> ir.Expr:
        return resolved(bound[value]) if value in bound else value

    result = resolved(main.body.body)
    outputs = list(result.fields) if isinstance(result, ir.Tuple) else [main.body.body]
    uses = Counter(find(main.body, ir.Var))
    appends = {
        (concat := resolved(outputs[output])): _append(main, number, names[number], concat, uses)
        for number, output in caches.items()
    }
    kept = [one for number, one in enumerate(outputs) if number not in caches.values()]
    if not kept:
        raise ModelError("every output of the model is a cache, so it would return nothing")
    body = rewrite(main.body, ir.Call, lambda call: appends.get(call, call))
    body = relax.SeqExpr(body.blocks, kept[0] if len(kept) == 1 else ir.Tuple(kept))
    mod = mod.clone()
    mod["main"] = relax.Function(
        main.params, relax.BlockBuilder().normalize(body), None, main.is_pure, main.attrs
    )
    return relax.transform.ConvertToDataflow()(relax.transform.DeadCodeElimination()(mod))


def is_packed_call(value: ir.Expr, name: str) -> bool:
    return is_call(value, "call_pure_packed") and getattr(value.args[0], "global_symbol", "") == name


def _append(main: relax.Function, number: int, name: str, concat: ir.Expr, uses: Counter[ir.Var]) -> ir.Call:
    past = main.params[number]
    refusal = f"input {name!r} cannot be a cache"
    parts = list(getattr(concat.args[0], "fields", [])) if is_call(concat, "concat") else []
    if len(parts) != 2 or not parts[0].same_as(past):
        raise ModelError(f"{refusal}: its output is not the input with new positions joined to its end")
    if uses[past] > 1:
        raise ModelError(f"{refusal}: the model also reads it without the new positions")
    axis = int(concat.attrs.axis or 0) % past.ty.ndim
    length = past.ty.shape.values[axis]
    if not isinstance(length, ir.Var) or length.name not in main.attrs.get(BOUNDS, {}):
        raise ModelError(f"{refusal}: its axis {axis} is not a symbolic dimension with a bound")
    numbers = (tirx.const(one, "int64") for one in (number, axis))
    return relax.BlockBuilder().normalize(
        relax.call_pure_packed(APPEND, *numbers, length, parts[1], ty_args=concat.ty)
    )
