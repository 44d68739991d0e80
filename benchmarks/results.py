"""The results of a run, the ratios drawn from them, and their JSON form."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

# Of the largest output. Correct networks reach 3.4e-2 with fp16 sums, and a wrong one is off by about 1.
TOLERANCE = 5e-2

OURS_FP16, OURS_FP32 = "snaplight-fp16-sums", "snaplight-fp32-sums"
OURS = (OURS_FP16, OURS_FP32)
LABELS = {
    OURS_FP16: "Snaplight, fp16 sums",
    OURS_FP32: "Snaplight, fp32 sums",
    "mnn": "MNN (recorded)",
    "yardstick": "Yardstick",
    "tinygrad": "tinygrad",
    "tvm": "Stock TVM",
}
PEERS = tuple(engine for engine in LABELS if engine not in OURS)
# No ratio is taken over stock TVM: the model may overprice its buffer reads several times over.
RIVALS = tuple(peer for peer in PEERS if peer != "tvm")
BEST_PEER = "best peer"


@dataclass(frozen=True)
class Floor:
    """The least modelled time of a workload, and the resource that sets it."""

    microseconds: float
    limit: str


@dataclass(frozen=True)
class Footprint:
    """What a compiled network takes besides time on the device."""

    compile_seconds: float
    weight_bytes: int
    working_bytes: int  # activations and caches
    launches_a_layer: int | None = None


@dataclass(frozen=True)
class Timing:
    """One engine on one workload. Conversions are launches that only repack a model's input or output."""

    microseconds: float  # without conversions
    launches: int
    error: float | None  # against onnxruntime; None for a recorded figure
    conversion_microseconds: float = 0
    conversion_launches: int = 0
    note: str = ""
    footprint: Footprint | None = None

    @classmethod
    def of_launches(
        cls, microseconds: Sequence[float], converts: Sequence[bool], error: float, note: str = ""
    ) -> Timing:
        launches = list(zip(microseconds, converts, strict=True))
        work = [time for time, conversion in launches if not conversion]
        conversions = [time for time, conversion in launches if conversion]
        return cls(sum(work), len(work), error, sum(conversions), len(conversions), note)

    @property
    def correct(self) -> bool:
        return self.error is None or self.error <= TOLERANCE


@dataclass(frozen=True)
class Row:
    name: str
    timings: dict[str, Timing] = field(default_factory=dict)  # by engine
    failures: dict[str, str] = field(default_factory=dict)  # why an engine has no timing
    floor: Floor | None = None

    def microseconds(self, engine: str) -> float | None:
        """The time of an engine, or of BEST_PEER. A wrong result has none."""
        engines = RIVALS if engine == BEST_PEER else (engine,)
        timings = (self.timings[name] for name in engines if name in self.timings)
        return min((timing.microseconds for timing in timings if timing.correct), default=None)

    def speedup(self, engine: str, over: str) -> float | None:
        time, other = self.microseconds(engine), self.microseconds(over)
        return other / time if time and other else None

    def over_floor(self, engine: str) -> float | None:
        time = self.microseconds(engine)
        return time / self.floor.microseconds if time and self.floor else None

    @property
    def problems(self) -> dict[str, str]:
        """By engine: a failure, or a result that does not match."""
        wrong = {
            engine: f"differs from onnxruntime by {timing.error:.2g} of the largest output"
            for engine, timing in self.timings.items()
            if not timing.correct
        }
        return self.failures | wrong


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[Row]
    networks: bool = False

    @property
    def engines(self) -> list[str]:
        used = {engine for row in self.rows for engine in (*row.timings, *row.failures)}
        return [engine for engine in LABELS if engine in used]

    def mean_speedup(self, engine: str, over: str) -> float | None:
        """The geometric mean. There is none unless every row has both times: no row drops out unseen."""
        ratios = [ratio for row in self.rows if (ratio := row.speedup(engine, over))]
        return statistics.geometric_mean(ratios) if ratios and len(ratios) == len(self.rows) else None

    def mean_speedups(self) -> dict[str, dict[str, float]]:
        """For each of our engines, its mean speed-up over each peer."""
        return {
            engine: {peer: mean for peer in (BEST_PEER, *RIVALS) if (mean := self.mean_speedup(engine, peer))}
            for engine in OURS
        }


@dataclass(frozen=True)
class Results:
    clock: str  # where the times come from, in words
    modelled: bool
    device: str  # where results were checked
    versions: dict[str, str]
    sections: list[Section] = field(default_factory=list)
    compile_seconds: dict[str, dict[str, float]] = field(default_factory=dict)  # by network, then compiler

    def to_json(self) -> str:
        data = asdict(self)
        for section, entry in zip(self.sections, data["sections"], strict=True):
            entry["mean_speedups"] = section.mean_speedups()
            for timing in (timing for row in entry["rows"] for timing in row["timings"].values()):
                if not math.isfinite(timing["error"] or 0):
                    timing["error"] = str(timing["error"])  # JSON has no NaN or infinity
        return json.dumps(data, indent=1) + "\n"
