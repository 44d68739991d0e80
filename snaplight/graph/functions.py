"""Reaches the Relax functions of a module, among its kernels."""

from __future__ import annotations

from collections.abc import Callable

import tvm
from tvm import relax


def relax_functions(mod: tvm.IRModule) -> list[relax.Function]:
    return [func for func in mod.functions.values() if isinstance(func, relax.Function)]


def map_relax_functions(
    mod: tvm.IRModule, change: Callable[[relax.Function], relax.Function]
) -> tvm.IRModule:
    """Returns a copy."""
    result = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            result[name] = change(func)
    return result
