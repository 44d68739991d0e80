"""Builds the shared object that TVM's runtime loads, on a DSP or beside an OpenCL device."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm import tirx
from tvm.s_tir import dlight
from tvm.target import Target

from snaplight import targets
from snaplight.errors import InputError
from snaplight.graph.compiling import reporting_failures
from snaplight.graph.hosts import is_android
from snaplight.graph.options import Options
from snaplight.graph.pipeline import pipeline_for, rules_for
from snaplight.graph.quiet import without_scope_warnings
from snaplight.graph.shapes import Shapes
from snaplight.graph.size_checks import with_size_checks
from snaplight.graph.sources import PrimFuncSource, Source
from snaplight.graph.vm_storage import check_storage
from snaplight.runtime.hexagon.library import link_library
from snaplight.runtime.hexagon.tools import find_zig
from snaplight.runtime.host_library import link_host_library
from snaplight.runtime.plan_file import SUFFIX
from snaplight.runtime.sizing import Sizing
from snaplight.tir_pipeline import TIR_PIPELINE


def check_exportable(target: Target) -> None:
    """Refuses now what would fail after a long compile."""
    find_zig("hexagon" if targets.is_hexagon(target) else "android")


def library_of(
    source: Source, shapes: Shapes, sizing: Sizing, target: Target, options: Options, name: str
) -> bytes:
    """The kernels, and for a graph the Relax executable with its weights."""
    if sizing.length is not None:
        raise InputError(f"a library cannot hold caches: save the model as NAME{SUFFIX}, or leave them out")
    check_exportable(target)
    with reporting_failures():
        if isinstance(source, PrimFuncSource):
            func = source.with_shapes(shapes, sizing.bounds).with_attr("global_symbol", "main")
            with target:
                mod = dlight.ApplyDefaultSchedule(*rules_for(target, options))(tvm.IRModule({"main": func}))
            built = tvm.compile(mod, target, tir_pipeline=TIR_PIPELINE)
        else:
            mod = pipeline_for(target, options)(
                with_size_checks(source.with_shapes(shapes, sizing.bounds), sizing)
            )
            if not targets.is_hexagon(target):
                check_storage(mod, target)
            built = tvm.compile(_with_host_code(mod), target, relax_pipeline=None, tir_pipeline=TIR_PIPELINE)
        with without_scope_warnings():
            return built.mod.export_library(name, fcompile=_link, target=target)


def _with_host_code(mod: tvm.IRModule) -> tvm.IRModule:
    """For a model with no kernel, TVM would write the library as C, which takes a compiler to link."""
    if not any(isinstance(func, tirx.PrimFunc) for func in mod.functions.values()):
        attributes = {"global_symbol": "nothing", "tirx.is_host_func": True}
        mod["nothing"] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr(attributes)
    return mod


def _link(name: str, paths: Sequence[str], target: Target) -> bytes:
    objects = [Path(one).read_bytes() for one in paths]
    if targets.is_hexagon(target):
        return link_library(objects)
    return link_host_library(objects, name, is_android(target))
