"""`snaplight.compile`, and the model that it returns."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tvm.target import Target

from snaplight import targets
from snaplight.device_target import target_for
from snaplight.files import check_writable, checked_path, replacing
from snaplight.graph.compiling import Compiled, compile_source
from snaplight.graph.exporting import library_of
from snaplight.graph.hosts import export_target
from snaplight.graph.onnx_import import external_files
from snaplight.graph.options import Options
from snaplight.graph.reports import KernelReport, plan_report, with_packets
from snaplight.graph.shapes import Bounds, Caches, Shapes
from snaplight.graph.sources import AnyModel, Source, source_of
from snaplight.graph.variants import Variant, Variants
from snaplight.records import AnyRecords
from snaplight.runtime.execution import Executor, Inputs
from snaplight.runtime.inputs import named_arrays
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.plan_file import SUFFIX as PLAN_SUFFIX
from snaplight.runtime.plan_file import write_plan
from snaplight.runtime.replay import Progress
from snaplight.saved import plan_notes
from snaplight.schedule_rules.recorded import name_of

StepProgress = Callable[[str, int, int], None]
KEPT_SHAPES = 4  # how many sets of input shapes stay compiled and on the device


def compile(
    model: AnyModel,
    target: str | Target | None = None,
    dtype: str | None = None,
    accumulate: str = "float32",
    *,
    shapes: Shapes | None = None,
    bounds: Bounds | None = None,
    caches: Caches | None = None,
    device: str | None = None,
    records: AnyRecords = None,
    fuse_conversions: bool = True,
    progress: StepProgress | None = None,
) -> Model:
    """Compile an ONNX file or proto, a Relax module or a PrimFunc. No device is needed until it runs.

    Without `target`, it is the chip of the phone that `device` names, or else "adreno-740".
    `dtype="float16"` stores weights and activations as float16; inputs and outputs keep the model's dtypes.
    `accumulate="float16"` lets convs and matmuls sum in float16 too.
    `shapes` fixes symbolic input dimensions. `bounds` gives others, by name, a greatest size, and one compile
    serves every size up to it. A dimension with neither makes each run compile for its own inputs.
    `caches` maps inputs to the outputs that lengthen them. They stay on the device: `run` neither takes nor
    returns them.
    `records` is a file from `tune`, whose best plans replace the default ones.
    `fuse_conversions=False` gives the outputs' change of layout a launch of its own, to time a layer alone.
    `progress` is called with a step's name, how much of it is done, and its total.
    """
    options = Options.of(dtype, accumulate, fuse_conversions, records)
    files = _Files(
        *(
            Path(checked_path(one)).absolute() if isinstance(one, str | os.PathLike) else None
            for one in (model, records)
        )
    )
    source, target = source_of(model), target_for(target, device)
    variants = Variants(source, shapes, bounds, caches, target)
    return Model(source, target, options, variants, device, progress, files)


@dataclass(frozen=True)
class _Files:
    """Those that a model was compiled from, and which an export must not replace."""

    model: Path | None
    records: Path | None

    def __iter__(self) -> Iterator[Path]:
        yield from filter(None, (self.model, self.records))
        if self.model:
            yield from external_files(self.model)


class Model:
    def __init__(
        self,
        source: Source,
        target: Target,
        options: Options,
        variants: Variants,
        device: str | None,
        progress: StepProgress | None,
        files: Iterable[Path] = (),
    ) -> None:
        self.target, self.device = target, device
        self._source, self._options, self._variants, self._files = source, options, variants, files
        self._variant: Variant | None = None  # of the last run
        hexagon = targets.hexagon_of(target) if targets.is_hexagon(target) else None

        def step(name: str) -> Progress | None:
            return functools.partial(progress, name) if progress else None

        @functools.lru_cache(KEPT_SHAPES)
        def build(variant: Variant) -> tuple[Compiled, Executor]:
            compiled = compile_source(
                source, dict(variant), target, options, step("Scheduling"), variants.bounds, variants.caches
            )
            # The calls would keep a second copy of the weights.
            return replace(compiled, calls=()), Executor(compiled.plan, hexagon, step("Building"))

        self._build = build
        if variants.is_single:
            self._latest()

    @property
    def plan(self) -> LaunchPlan:
        """The kernels, memories and launches. If each run compiles for its own inputs, those of the last."""
        return self._latest()[0].plan

    @property
    def kernels(self) -> tuple[KernelReport, ...]:
        """What was decided for each launch. On Hexagon, a run adds its packets."""
        compiled, executor = self._latest()
        return with_packets(compiled.kernels, executor.packets)

    @property
    def step_kernels(self) -> tuple[KernelReport, ...]:
        """As `kernels`, for the launches of a run that adds one position to the caches."""
        return self._latest()[0].step_kernels

    @property
    def cached(self) -> int:
        """How many positions the caches hold."""
        return self._latest()[1].cached if self._variants.is_single else 0

    def reset(self) -> None:
        """Empties the caches."""
        if self._variants.is_single:
            self._latest()[1].reset()

    def run(
        self, inputs: Inputs, device: str | None = None, *, tables: Mapping[str, str] | None = None
    ) -> list[np.ndarray]:
        """The outputs, in the model's order. The first run on a device builds kernels and uploads weights.

        On Hexagon, `tables` maps each input of byte offsets that becomes a pointer table to its storage.
        """
        arrays = named_arrays(inputs)
        return self._executor_for(arrays).run(arrays, device or self.device, tables)

    def profile(self, inputs: Inputs, repeat: int = 10, device: str | None = None) -> list[float]:
        """The median microseconds of each launch on the device. The caches do not grow."""
        arrays = named_arrays(inputs)
        return self._executor_for(arrays).profile(arrays, repeat, device or self.device)

    def report(self, reasons: bool = False) -> str:
        """A table of the launches, and with `reasons`, why each has its storage and its rule."""
        on_hexagon = targets.is_hexagon(self.target)
        return plan_report(self.plan, self.kernels, self.step_kernels, on_hexagon, reasons)

    def export(self, path: str | os.PathLike[str], host: str | None = None) -> None:
        """Write a shared object for TVM's runtime, weights included, for the same shapes as `plan`.

        An Adreno's `host` is "android" or "native". A path that ends in ".plan" gets the launch plan
        instead, for `snaplight.load`.
        """
        check_writable(path := checked_path(path), self._files)
        target = export_target(self.target, host, path)
        if path.endswith(PLAN_SUFFIX):
            notes = plan_notes(
                name_of(target), target, self._options, self._latest()[0].kernels, self.step_kernels
            )
            write_plan(path, self.plan, notes)
            return
        library = library_of(
            self._source,
            dict(self._latest_variant()),
            self.plan.sizing,
            target,
            self._options,
            Path(path).name,
        )
        with replacing(path) as file:
            file.write(library)

    def _latest(self) -> tuple[Compiled, Executor]:
        return self._build(self._latest_variant())

    def _latest_variant(self) -> Variant:
        if self._variant is None:
            self._variant = self._variants.largest()
        return self._variant

    def _executor_for(self, arrays: Mapping[str, np.ndarray]) -> Executor:
        if self._variants.is_single:
            return self._latest()[1]
        variant = self._variants.taking({name: array.shape for name, array in arrays.items()})
        _, executor = self._build(variant)
        self._variant = variant
        return executor
