"""The sizes in a Relax function's parameters, and what it needs of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tvm import ir, relax

from snaplight.analysis.expressions import find
from snaplight.graph.formulas import NoFormula, formula_of
from snaplight.graph.tensors import dimensions_of
from snaplight.runtime.formulas import Extent, combine

LOWER_BOUNDS = "tir_var_lower_bound"  # TVM's attribute, by a variable's name


def conditions_of(main: relax.Function) -> Iterator[Extent]:
    """What it needs of its inputs' sizes. Call it before TVM's passes, which drop a cast from `m` to `n`."""
    sizes = size_names(main)
    for size, least in least_sizes(main).items():
        yield combine("<=", least, size)
    for cast in find(main, relax.MatchCast):
        for wanted, real in zip(dimensions_of(cast.ty), dimensions_of(cast.value.ty), strict=False):
            with contextlib.suppress(NoFormula):
                if (left := formula_of(real, sizes)) != (right := formula_of(wanted, sizes)):
                    yield combine("==", left, right)


def least_sizes(main: relax.Function) -> dict[str, int]:
    """Those that it states."""
    names = set(size_names(main).values())
    return {
        str(size): int(least) for size, least in main.attrs.get(LOWER_BOUNDS, {}).items() if size in names
    }


def size_names(main: relax.Function) -> dict[ir.Expr, Any]:
    return {
        one: one.name for param in main.params for one in dimensions_of(param.ty) if isinstance(one, ir.Var)
    }
