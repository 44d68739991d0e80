"""How near the default plans, and a few trials, come to the best of all that the tuner would try."""

from __future__ import annotations

import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import snaplight
from benchmarks import suites
from benchmarks.hexagon import suite as hexagon
from benchmarks.hexagon.problems import Conv, Matmul
from benchmarks.layers import Layer
from benchmarks.scoring import score_plan
from benchmarks.workloads import Workload
from snaplight.cli.reference import FLOAT16_TOLERANCE
from snaplight.graph.reports import table
from snaplight.records import Record, read_records
from snaplight.runtime.plan import LaunchPlan
from snaplight.tuning.measurers import Identity

TRIALS = (0, 4, 8, 16, 32)  # for each kernel: the columns of the table
HEXAGON_TRIALS = 32  # where that search ends, since each plan takes seconds to build and count
ADRENO_LAYERS = suites.HELD_OUT_LAYERS
# None of these is in the Hexagon suite, on which that planner was developed.
HEXAGON_PROBLEMS = (
    Matmul(96, 320, 160),
    Conv(Layer.parse("48,96,20,3,1")),
    Conv(Layer.parse("40,72,33,3,2"), zero_points=True),
    Conv(Layer.parse("160,96,17,1,1")),
)


@dataclass(frozen=True)
class Scorer:
    """A measurer that asks the Adreno cost model. It runs nothing."""

    gpu: int = 740

    def identify(self) -> Identity:
        return Identity(f"cost model:Adreno {self.gpu}", f"adreno-{self.gpu}", exact=True)

    def load(self, plan: LaunchPlan) -> Scored:
        return Scored(plan, self.gpu)


@dataclass(frozen=True)
class Scored:
    plan: LaunchPlan
    gpu: int

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return []

    def profile(self, inputs: Sequence[np.ndarray], repeat: int) -> list[float]:
        return [cost.microseconds for cost in score_plan(self.plan, self.gpu)]


@dataclass(frozen=True)
class Curve:
    name: str
    costs: list[float]  # of the layer's tuned kernels, after 0, 1, 2... trials of each
    plans: int
    failures: list[str]

    @classmethod
    def of(cls, name: str, records: Sequence[Record]) -> Curve:
        """The tuner's order does not depend on what it measures, so a short search is a long one's start."""
        kernels: dict[str, list[float]] = {}
        for record in records:
            kernels.setdefault(record.key, []).append(record.cost or math.inf)
        longest = max(map(len, kernels.values()))
        costs = [sum(min(one[: n + 1]) for one in kernels.values()) for n in range(longest)]
        return cls(name, costs, len(records), [record.failure for record in records if record.failure])

    def excess(self, trials: int) -> float:
        """The cost after these trials, over the least."""
        return self.costs[min(trials, len(self.costs) - 1)] / self.costs[-1]


@dataclass(frozen=True)
class Section:
    title: str
    unit: str
    curves: list[Curve]

    def excess(self, trials: int) -> float:
        return statistics.geometric_mean(curve.excess(trials) for curve in self.curves)

    def table(self) -> str:
        rows: list[Curve | Section] = [*self.curves, self]
        columns = {
            "Layer": [*(curve.name for curve in self.curves), "Geometric mean"],
            "Plans": [*(str(curve.plans) for curve in self.curves), ""],
            f"Exhaustive, {self.unit}": [*(f"{curve.costs[-1]:,.0f}" for curve in self.curves), ""],
        }
        for trials in TRIALS:
            columns[f"{trials} trials" if trials else "Default"] = [
                f"{r.excess(trials) - 1:+.1%}" for r in rows
            ]
        return f"{self.title}\n\n{table(columns, numbers=list(columns)[1:])}"


def to_json(sections: Sequence[Section]) -> str:
    return json.dumps(list(map(asdict, sections)), indent=2)


def adreno_curve(layer: str, gpu: int, device: str | None, trials: int = sys.maxsize) -> Curve:
    """The cost model checks nothing, so the winners are then run and compared with onnxruntime."""
    workload = Workload.named(layer)
    options: dict[str, Any] = {"target": f"adreno-{gpu}", "dtype": "float16", "fuse_conversions": False}
    with tempfile.TemporaryDirectory() as folder:
        curve = _curve(layer, workload.model, path := Path(folder, "records"), trials, Scorer(gpu), options)
        outputs = snaplight.compile(workload.model, records=path, **options).run(
            {"x": workload.input}, device
        )
    if not workload.error(outputs) <= FLOAT16_TOLERANCE:
        curve.failures.append("the tuned layer differs from onnxruntime")
    return curve


def hexagon_curve(problem: Conv | Matmul) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        model, _ = problem.build()
        return _curve(
            str(problem), model, Path(folder, "records"), HEXAGON_TRIALS, None, {"target": hexagon.CHIP}
        )


def run_sections(gpu: int, device: str | None, progress: Callable[[str], None]) -> Iterator[Section]:
    section = Section(f"Adreno {gpu}, modelled", "us", [])
    for layer in ADRENO_LAYERS:
        progress(f"tuning {layer}")
        section.curves.append(adreno_curve(layer, gpu, device))
    yield section
    section = Section(f"{hexagon.CHIP}, counted in qemu", "packets", [])
    for problem in HEXAGON_PROBLEMS:
        progress(f"tuning {problem}")
        section.curves.append(hexagon_curve(problem))
    yield section


def _curve(
    name: str, model: onnx.ModelProto, path: Path, trials: int, scorer: Scorer | None, options: dict[str, Any]
) -> Curve:
    snaplight.tune(model, records=path, trials=trials, measurer=scorer, **options)
    return Curve.of(name, read_records(path))
