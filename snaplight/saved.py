"""`snaplight.load`: a model that was saved as a launch plan, and runs without TVM."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from snaplight.errors import ModelError
from snaplight.files import checked_path
from snaplight.graph.reports import KernelReport, plan_report, with_packets
from snaplight.runtime.execution import Executor, Inputs
from snaplight.runtime.plan import HexagonKernel, Launch, LaunchPlan
from snaplight.runtime.plan_file import read_plan
from snaplight.runtime.replay import Progress
from snaplight.targets import Hexagon, hexagon_of, is_hexagon

if TYPE_CHECKING:
    from tvm.target import Target

    from snaplight.graph.options import Options


def plan_notes(
    name: str,
    target: Target,
    options: Options,
    kernels: Sequence[KernelReport],
    step_kernels: Sequence[KernelReport],
) -> dict[str, Any]:
    """What `load` reads beside the plan."""
    dsp = hexagon_of(target) if is_hexagon(target) else None
    return {
        "target": name,
        "dtype": options.dtype,
        "accumulate": options.accumulate,
        "hexagon": dsp and {"version": dsp.version, "vtcm_bytes": dsp.vtcm_bytes, "threads": dsp.threads},
        "kernels": [asdict(one) for one in kernels],
        "step_kernels": [asdict(one) for one in step_kernels],
    }


def load(
    path: str | os.PathLike[str], device: str | None = None, *, progress: Progress | None = None
) -> SavedModel:
    """Open what `model.export("net.plan")` wrote. `progress` is called with (built, total) kernels."""
    saved = read_plan(path := checked_path(path))
    try:
        return SavedModel(saved.plan, saved.notes, device, progress)
    except (TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"{path} has damaged notes: compile it again") from error


class SavedModel:
    """It runs and reports as the `Model` that was saved does."""

    def __init__(
        self, plan: LaunchPlan, notes: Mapping[str, Any], device: str | None, progress: Progress | None
    ) -> None:
        self.plan, self.device = plan, device
        self.target_name: str = notes.get("target", "an unnamed target")
        self.dtype: str | None = notes.get("dtype")
        self.accumulate: str = notes.get("accumulate", "float32")
        self.hexagon = Hexagon(**notes["hexagon"]) if notes.get("hexagon") else None
        self._kernels = _reports(plan, notes.get("kernels"))
        self.step_kernels = _reports(plan.step, notes.get("step_kernels")) if plan.step else ()
        self.executor = Executor(plan, self.hexagon, progress)
        if any(isinstance(one, HexagonKernel) != bool(self.hexagon) for one in plan.kernels):
            raise ValueError("the kernels are for another kind of chip")

    @property
    def kernels(self) -> tuple[KernelReport, ...]:
        return with_packets(self._kernels, self.executor.packets)

    @property
    def cached(self) -> int:
        return self.executor.cached

    def reset(self) -> None:
        self.executor.reset()

    def run(
        self, inputs: Inputs, device: str | None = None, *, tables: Mapping[str, str] | None = None
    ) -> list[np.ndarray]:
        return self.executor.run(inputs, device or self.device, tables)

    def profile(self, inputs: Inputs, repeat: int = 10, device: str | None = None) -> list[float]:
        return self.executor.profile(inputs, repeat, device or self.device)

    def report(self, reasons: bool = False) -> str:
        return plan_report(self.plan, self.kernels, self.step_kernels, self.hexagon is not None, reasons)


def _reports(plan: LaunchPlan, notes: Sequence[Mapping[str, Any]] | None) -> tuple[KernelReport, ...]:
    noted = zip(plan.launches, notes or [{}] * len(plan.launches), strict=True)
    return tuple(_report(plan, launch, note) for launch, note in noted)


def _report(plan: LaunchPlan, launch: Launch, note: Mapping[str, Any]) -> KernelReport:
    """Another release may have noted more fields, or fewer."""
    blank = KernelReport(
        name=plan.kernels[launch.kernel].name,
        rule="",
        plan="",
        storage="",
        image="",
        storage_reason="",
        declined={},
        global_size=launch.global_size,
        local_size=launch.local_size,
        estimated_microseconds=None,
        converts=False,
    )
    names = {one.name for one in fields(blank)} - {"global_size", "local_size"}
    noted = {name: value for name, value in note.items() if name in names}
    for name, value in noted.items():
        default = getattr(blank, name)
        if not isinstance(value, int | float | None if default is None else type(default)):
            raise TypeError(f"{name} cannot be {value!r}")
    return replace(blank, **noted)
