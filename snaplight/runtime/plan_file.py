"""Saves a launch plan with its weights, and reads it back. docs/export.md states the format.

Stored files must open in every later release. So each field is named here, never taken from the classes, and
a change of layout or meaning takes a new version, with the readers of the old ones kept.
"""

from __future__ import annotations

import json
import math
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from snaplight.errors import ModelError, SnaplightError
from snaplight.files import replacing
from snaplight.runtime.formulas import OPERATORS, Extent, Formula, evaluate, is_fixed
from snaplight.runtime.plan import (
    Buffer,
    HexagonKernel,
    Image,
    Kernel,
    Launch,
    LaunchPlan,
    Memory,
    Port,
    Scalar,
    Triple,
    global_size_at,
)
from snaplight.runtime.sizing import Sizing

VERSION = 2
SUFFIX = ".plan"
_MANIFEST = "snaplight-plan.json"
_NAME_OFFSET = 30  # of the first member's name in a ZIP file

Record = dict[str, Any]
Value = TypeVar("Value")


@dataclass(frozen=True)
class PlanFile:
    plan: LaunchPlan
    notes: Mapping[str, Any] = field(default_factory=dict)  # JSON that says how the plan was compiled


def is_plan_file(path: str | os.PathLike[str]) -> bool:
    """Whether the file is named or begins like a plan, whole or not."""
    return Path(path).suffix == SUFFIX or (Path(path).is_file() and _begins_as_plan(path))


def write_plan(
    path: str | os.PathLike[str], plan: LaunchPlan, notes: Mapping[str, Any] | None = None
) -> None:
    """Replaces the file whole or not at all. Equal plans give equal bytes."""
    manifest = {
        "version": VERSION if plan.sizing.bounds else 1,  # so that earlier releases open what they can run
        "notes": notes or {},
        "kernels": [_kernel_record(kernel) for kernel in plan.kernels],
        "memories": [_memory_record(memory) for memory in plan.memories],
        "constants": [
            {"memory": number, "dtype": array.dtype.name, "shape": array.shape}
            for number, array in plan.constants.items()
        ],
        **_route_record(plan),
    }
    if plan.caches:
        manifest["caches"] = [{"name": name, "memory": memory} for name, memory in plan.caches.items()]
    if plan.tables:
        manifest["tables"] = plan.tables
    if plan.step:
        manifest["step"] = _route_record(plan.step)
    with replacing(os.fspath(path)) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest), zipfile.ZIP_DEFLATED)
        for number, array in plan.constants.items():
            data = np.asarray(array, array.dtype.newbyteorder("<")).tobytes()
            archive.writestr(zipfile.ZipInfo(f"constants/{number}"), data)
        for number, kernel in enumerate(plan.kernels):
            if isinstance(kernel, HexagonKernel):
                archive.writestr(zipfile.ZipInfo(f"code/{number}"), kernel.code)


def read_plan(path: str | os.PathLike[str]) -> PlanFile:
    """Raises ModelError for a file that is missing, foreign, damaged or of a later version."""
    try:
        begins_well = _begins_as_plan(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if not begins_well:
        raise ModelError(f"{path} is not a Snaplight plan: `snaplight compile MODEL -o net.plan` writes one")
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if (version := _count(manifest["version"])) > VERSION:
                raise ModelError(
                    f"{path} is a plan of version {version}, and this Snaplight reads up to version "
                    f"{VERSION}: upgrade it"
                )
            return PlanFile(_plan(manifest, archive), _of(dict, manifest["notes"]))
    except (SnaplightError, MemoryError):
        raise
    except Exception as error:  # zipfile, its decompressors and json share no other base
        raise ModelError(f"{path} is cut short or damaged: copy or compile it again") from error


def _begins_as_plan(path: str | os.PathLike[str]) -> bool:
    with Path(path).open("rb") as file:
        start = file.read(_NAME_OFFSET + len(_MANIFEST))
    return start.startswith(b"PK") and start[_NAME_OFFSET:] == _MANIFEST.encode()


def _kernel_record(kernel: Kernel) -> Record:
    record = {"name": kernel.name, "source": kernel.source, "local_bytes": kernel.local_bytes}
    if isinstance(kernel, HexagonKernel):
        return record | {"kind": "hexagon", "params": kernel.params, "stand_in": kernel.stand_in}
    return record | {"kind": "opencl"}


def _memory_record(memory: Memory) -> Record:
    if isinstance(memory, Buffer):
        return {"kind": "buffer", "bytes": memory.nbytes}
    extents = memory.width, memory.height, memory.depth
    return {"kind": "image_array" if memory.is_array else "image", "extents": extents, "dtype": memory.dtype}


def _route_record(route: LaunchPlan) -> Record:
    record: Record = {
        "inputs": [_port_record(port) for port in route.inputs],
        "outputs": [_port_record(port) for port in route.outputs],
        "launches": [_launch_record(launch) for launch in route.launches],
    }
    if (sizing := route.sizing).bounds:
        record["sizing"] = {
            "bounds": dict(sizing.bounds),
            "length": sizing.length,
            "added": sizing.added,
            "requirements": sizing.requirements,
        }
        if sizing.may_be_empty:
            record["sizing"]["may_be_empty"] = sizing.may_be_empty
    return record


def _port_record(port: Port) -> Record:
    return {"name": port.name, "shape": port.declared, "dtype": port.dtype, "memory": port.memory}


def _launch_record(launch: Launch) -> Record:
    return {
        "kernel": launch.kernel,
        "arguments": [
            {"value": one.formula or one.value, "dtype": one.dtype} if isinstance(one, Scalar) else one
            for one in launch.arguments
        ],
        "global_size": launch.grid or launch.global_size,
        "local_size": launch.local_size,
    }


def _plan(manifest: Record, archive: zipfile.ZipFile) -> LaunchPlan:
    kernels = tuple(_kernel(one, number, archive) for number, one in enumerate(manifest["kernels"]))
    memories = tuple(map(_memory, manifest["memories"]))
    constants = {}
    for one in manifest["constants"]:
        data, dtype = archive.read(f"constants/{one['memory']}"), np.dtype(_dtype(one["dtype"]))
        array = np.frombuffer(data, dtype.newbyteorder("<")).reshape(_shape(one["shape"]))
        constants[_holder(one, len(data), memories)] = array.astype(dtype, copy=False)
    caches = {_of(str, one["name"]): _holder(one, 0, memories) for one in manifest.get("caches", ())}
    shared = LaunchPlan(kernels, memories, constants, (), (), (), caches=caches)
    step = _route(manifest["step"], shared) if "step" in manifest else None
    tables = tuple(_of(str, name) for name in manifest.get("tables", ()))
    plan = replace(_route(manifest, shared), step=step, tables=tables)
    if step and not (len(step.inputs) == len(plan.inputs) and {*step.sizing.bounds} <= {*plan.sizing.bounds}):
        raise ValueError("the step is another model's")
    return plan


def _route(record: Record, shared: LaunchPlan) -> LaunchPlan:
    sizing = _sizing(record["sizing"]) if "sizing" in record else Sizing()
    largest = sizing.largest

    def port(record: Record) -> Port:
        declared, dtype = (
            tuple(_extent(one, sizing.bounds) for one in record["shape"]),
            _dtype(record["dtype"]),
        )
        nbytes = math.prod(_count(sizing.span(one)[1]) for one in declared) * np.dtype(dtype).itemsize
        shape = tuple(max(0, evaluate(one, largest)) for one in declared)
        memory = _holder(record, nbytes, shared.memories)
        return Port(_of(str, record["name"]), shape, dtype, memory, None if is_fixed(declared) else declared)

    def argument(value: Any) -> int | Scalar:
        if not isinstance(value, dict):
            return range(len(shared.memories))[_count(value)]
        if isinstance(value["value"], int | float):
            return Scalar(value["value"], _dtype(value["dtype"]))
        formula = _extent(value["value"], sizing.bounds)
        return Scalar(evaluate(formula, largest), _dtype(value["dtype"]), formula)

    def launch(record: Record) -> Launch:
        kernel = range(len(shared.kernels))[_count(record["kernel"])]
        x, y, z = grid = tuple(_extent(one, sizing.bounds) for one in record["global_size"])
        global_size = _triple(grid) if is_fixed(grid) else global_size_at((x, y, z), largest)
        arguments, local_size = tuple(map(argument, record["arguments"])), _triple(record["local_size"])
        return Launch(kernel, arguments, global_size, local_size, None if is_fixed(grid) else (x, y, z))

    inputs, outputs = (tuple(map(port, record[side])) for side in ("inputs", "outputs"))
    if {*sizing.bounds} - {sizing.length} - {one for port in inputs for one in port.declared}:
        raise ValueError("no input gives one of the sizes")
    launches = tuple(map(launch, record["launches"]))
    return replace(shared, inputs=inputs, outputs=outputs, launches=launches, sizing=sizing)


def _holder(record: Record, nbytes: int, memories: tuple[Memory, ...]) -> int:
    number = _count(record["memory"])
    if nbytes > memories[number].nbytes:
        raise ValueError("a tensor is larger than its memory")
    return number


def _sizing(record: Record) -> Sizing:
    bounds = {size: _count(bound) for size, bound in _of(dict, record["bounds"]).items()}
    requirements = tuple(_extent(one, bounds) for one in record["requirements"])
    may_be_empty = tuple(_of(str, size) for size in record.get("may_be_empty", ()))
    return Sizing(bounds, record["length"], _extent(record["added"], bounds), requirements, may_be_empty)


def _extent(value: Any, bounds: Mapping[str, int]) -> Extent:
    if isinstance(value, list) and value[0] in OPERATORS:
        operator, left, right = value
        return Formula(operator, _extent(left, bounds), _extent(right, bounds))
    return value if isinstance(value, str) and value in bounds else _of(int, value)


def _kernel(record: Record, number: int, archive: zipfile.ZipFile) -> Kernel:
    common = _of(str, record["name"]), _of(str, record["source"]), _count(record["local_bytes"])
    if not {"opencl": False, "hexagon": True}[record["kind"]]:
        return Kernel(*common)
    params = tuple((_shape(shape), _dtype(dtype)) for shape, dtype in record["params"])
    code = archive.read(f"code/{number}")
    return HexagonKernel(*common, code=code, params=params, stand_in=_of(str, record["stand_in"]))


def _memory(record: Record) -> Memory:
    if record["kind"] == "buffer":
        return Buffer(_count(record["bytes"]))
    if record["dtype"] not in ("float16", "float32"):
        raise ValueError("an image holds floats")
    is_array = {"image": False, "image_array": True}[record["kind"]]
    return Image(*_triple(record["extents"]), record["dtype"], is_array)


def _of(kind: type[Value], value: Any) -> Value:
    if type(value) is not kind:
        raise TypeError(f"{value!r} is not a {kind.__name__}")
    return value


def _count(value: Any) -> int:
    if _of(int, value) < 0:
        raise ValueError(f"{value} is negative")
    return value


def _shape(values: Any) -> tuple[int, ...]:
    return tuple(map(_count, values))


def _triple(values: Any) -> Triple:
    x, y, z = _shape(values)
    return x, y, z


def _dtype(name: Any) -> str:
    if np.dtype(_of(str, name)).kind not in "biuf":
        raise ValueError(f"{name} is not a type of number")
    return name
