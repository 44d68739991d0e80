"""Builds the shared object that TVM's Hexagon runtime loads."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm.s_tir import dlight
from tvm.target import Target

from snaplight import targets
from snaplight.errors import TargetError
from snaplight.graph.compiling import reporting_failures
from snaplight.graph.options import Options
from snaplight.graph.pipeline import pipeline_for, rules_for
from snaplight.graph.sources import PrimFuncSource, Shapes, Source, with_values
from snaplight.runtime.hexagon.library import link_library
from snaplight.runtime.hexagon.tools import find_zig
from snaplight.tir_pipeline import TIR_PIPELINE


def check_exportable(target: Target) -> None:
    """Refuses now what would fail after a long compile."""
    if not targets.is_hexagon(target):
        raise TargetError("only a Hexagon model can be exported: for an Adreno, use tvm.compile")
    find_zig()


def library_of(source: Source, shapes: Shapes, target: Target, options: Options) -> bytes:
    """The kernels, and for a graph the Relax executable with its weights."""
    check_exportable(target)
    with reporting_failures():
        if isinstance(source, PrimFuncSource):
            func = with_values(source.with_shapes(shapes), {}).with_attr("global_symbol", "main")
            with target:
                mod = dlight.ApplyDefaultSchedule(*rules_for(target, options))(tvm.IRModule({"main": func}))
            built = tvm.compile(mod, target, tir_pipeline=TIR_PIPELINE)
        else:
            graph = pipeline_for(target, options)
            built = tvm.compile(
                source.with_shapes(shapes), target, relax_pipeline=graph, tir_pipeline=TIR_PIPELINE
            )
        return built.mod.export_library("unused", fcompile=_link)


def _link(_name: str, objects: Sequence[str]) -> bytes:
    return link_library([Path(one).read_bytes() for one in objects])
