"""`snaplight.compile`, and the model that it returns."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from tvm.target import Target

from snaplight import targets
from snaplight.device_target import target_for
from snaplight.errors import InputError
from snaplight.files import check_writable, replacing
from snaplight.graph.compiling import Compiled, compile_source
from snaplight.graph.exporting import library_of
from snaplight.graph.hosts import export_target
from snaplight.graph.options import Options
from snaplight.graph.reports import KernelReport, kernel_reasons, kernel_table, packet_table, with_packets
from snaplight.graph.shapes import fix_shapes
from snaplight.graph.sources import AnyModel, Shapes, Source, source_of
from snaplight.records import AnyRecords
from snaplight.runtime.hexagon.emulator import Emulator
from snaplight.runtime.inputs import ordered_inputs
from snaplight.runtime.opencl import Progress
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.plan_file import SUFFIX as PLAN_SUFFIX
from snaplight.runtime.plan_file import write_plan
from snaplight.runtime.runners import Runner, open_runner
from snaplight.saved import plan_notes
from snaplight.schedule_rules.recorded import name_of

StepProgress = Callable[[str, int, int], None]
Inputs = Mapping[str, ArrayLike]
FixedShapes = tuple[tuple[str, tuple[int, ...]], ...]
KEPT_SHAPES = 4  # how many sets of input shapes stay compiled and on the device


def compile(
    model: AnyModel,
    target: str | Target | None = None,
    dtype: str | None = None,
    accumulate: str = "float32",
    *,
    shapes: Shapes | None = None,
    device: str | None = None,
    records: AnyRecords = None,
    fuse_conversions: bool = True,
    progress: StepProgress | None = None,
) -> Model:
    """Compile an ONNX file or proto, a Relax module or a PrimFunc. No device is needed until it runs.

    Without `target`, it is the chip of the phone that `device` names, or else "adreno-740".
    `dtype="float16"` stores weights and activations as float16; inputs and outputs keep the model's dtypes.
    `accumulate="float16"` lets convs and matmuls sum in float16 too.
    `shapes` fixes symbolic input dimensions. Without it, such a model is compiled for the inputs of each run.
    `records` is a file from `tune`, whose best plans replace the default ones.
    `fuse_conversions=False` gives the outputs' change of layout a launch of its own, to time a layer alone.
    `progress` is called with a step's name, how much of it is done, and its total.
    """
    options = Options.of(dtype, accumulate, fuse_conversions, records)
    files = [Path(one).absolute() for one in (model, records) if isinstance(one, str | os.PathLike)]
    return Model(source_of(model), target_for(target, device), options, shapes, device, progress, files)


class Model:
    def __init__(
        self,
        source: Source,
        target: Target,
        options: Options,
        shapes: Shapes | None,
        device: str | None,
        progress: StepProgress | None,
        files: Sequence[Path] = (),  # that it was compiled from, and which an export must not replace
    ) -> None:
        self.target, self.device = target, device
        self._source, self._options, self._files = source, options, files
        self._declared = {name: shape for name, (shape, _) in source.inputs.items()}
        self._is_symbolic = not shapes and any(
            isinstance(n, str) for one in self._declared.values() for n in one
        )
        self._shapes: FixedShapes | None = None
        self._packets: dict[FixedShapes | None, Sequence[int]] = {}

        def step(name: str) -> Progress | None:
            return functools.partial(progress, name) if progress else None

        @functools.lru_cache(KEPT_SHAPES)
        def compiled(shapes: FixedShapes) -> Compiled:
            return compile_source(source, dict(shapes), target, options, step("Scheduling"))

        @functools.lru_cache(KEPT_SHAPES)
        def runner(shapes: FixedShapes, device: str | None) -> Runner | Emulator:
            if targets.is_hexagon(target):
                return Emulator(compiled(shapes).plan, targets.hexagon_of(target), device)
            return open_runner(compiled(shapes).plan, device, progress=step("Building"))

        self._compiled, self._runner = compiled, runner
        if not self._is_symbolic:
            self._shapes = self._fix(shapes or {})
            compiled(self._shapes)

    @property
    def plan(self) -> LaunchPlan:
        """The kernels, memories and launches. For a model with symbolic shapes, those of its last run."""
        return self._latest().plan

    @property
    def kernels(self) -> tuple[KernelReport, ...]:
        """What was decided for each launch. On Hexagon, a run adds its packets."""
        kernels, packets = self._latest().kernels, self._packets.get(self._shapes)
        return kernels if packets is None else with_packets(kernels, packets)

    def run(
        self, inputs: Inputs, device: str | None = None, *, tables: Mapping[str, str] | None = None
    ) -> list[np.ndarray]:
        """The outputs, in the model's order. The first run on a device builds kernels and uploads weights.

        On Hexagon, `tables` maps each input of byte offsets that becomes a pointer table to its storage.
        """
        runner, arrays = self._prepare(inputs, device)
        memories = {port.name: port.memory for port in self.plan.inputs}
        if tables and not (isinstance(runner, Emulator) and {*tables, *tables.values()} <= set(memories)):
            raise InputError("tables must map inputs to inputs of a model for Hexagon")
        if not isinstance(runner, Emulator):
            return runner.run(arrays)
        result = runner.run(arrays, tables={memories[a]: memories[b] for a, b in (tables or {}).items()})
        self._packets = {self._shapes: result.packets}
        return result.outputs

    def profile(self, inputs: Inputs, repeat: int = 10, device: str | None = None) -> list[float]:
        """The median microseconds of each launch on the device."""
        runner, arrays = self._prepare(inputs, device)
        return runner.profile(arrays, repeat)

    def report(self, reasons: bool = False) -> str:
        """A table of the launches, and with `reasons`, why each has its storage and its rule."""
        table = (packet_table if targets.is_hexagon(self.target) else kernel_table)(self.kernels)
        return f"{table}\n\n{kernel_reasons(self.kernels)}" if reasons else table

    def export(self, path: str | os.PathLike[str], host: str | None = None) -> None:
        """Write a shared object for TVM's runtime, weights included, for the same shapes as `plan`.

        An Adreno's `host` is "android" or "native". A path that ends in ".plan" gets the launch plan
        instead, for `snaplight.load`.
        """
        check_writable(path := os.fspath(path), (one for one in self._files if one.exists()))
        target = export_target(self.target, host, path)
        if path.endswith(PLAN_SUFFIX):
            notes = plan_notes(name_of(target), target, self._options, self._latest().kernels)
            write_plan(path, self.plan, notes)
            return
        library = library_of(
            self._source, dict(self._latest_shapes()), target, self._options, Path(path).name
        )
        with replacing(path) as file:
            file.write(library)

    def _fix(self, shapes: Shapes) -> FixedShapes:
        return tuple(fix_shapes(self._declared, shapes).items())

    def _latest(self) -> Compiled:
        return self._compiled(self._latest_shapes())

    def _latest_shapes(self) -> FixedShapes:
        return self._shapes if self._shapes is not None else self._fix({})

    def _prepare(self, inputs: Inputs, device: str | None) -> tuple[Runner | Emulator, list[np.ndarray]]:
        if not isinstance(inputs, Mapping):
            raise InputError(f"inputs must be a mapping from name to array, not {type(inputs).__name__}")
        shapes = self._shapes
        if shapes is None or self._is_symbolic:
            shapes = self._fix({name: _shape_of(name, value) for name, value in inputs.items()})
        arrays = ordered_inputs(self._compiled(shapes).plan.inputs, inputs)
        self._shapes = shapes
        return self._runner(shapes, device or self.device), arrays


def _shape_of(name: str, value: ArrayLike) -> tuple[int, ...]:
    try:
        return np.shape(value)
    except ValueError as error:
        raise InputError(f"input {name!r} is not an array: its rows differ in length") from error
