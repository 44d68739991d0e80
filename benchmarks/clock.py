"""Where times come from: a real GPU if there is one, and otherwise the cost model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.adreno_cost.roofline import GPUS
from benchmarks.scoring import score_plan
from snaplight.device_target import nearest_chip
from snaplight.errors import DeviceError
from snaplight.runtime.devices import Device, list_devices
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.runners import device_of, open_runner

REPEAT = 20


@dataclass(frozen=True)
class Clock:
    device: Device  # runs every engine for its results, and is timed unless `modelled`
    gpu: int  # the Adreno that is compiled for, and modelled
    modelled: bool

    @classmethod
    def choose(cls, device: str | None = None, gpu: int | None = None, modelled: bool = False) -> Clock:
        """A CPU emulates images in software, so its times are never used."""
        for candidate in [device_of(device)] if device else list_devices():
            if candidate.images and candidate.fp16:
                gpu = gpu or int(nearest_chip(candidate, map(str, GPUS)))
                return cls(candidate, gpu, modelled or candidate.kind != "gpu")
        raise DeviceError("the benchmarks need an OpenCL device with images and fp16, such as snaplight[cpu]")

    def __str__(self) -> str:
        if self.modelled:
            return f"modelled for an Adreno {self.gpu}; the model was never checked against a phone"
        return f"measured on {self.device.name}"

    def run(self, plan: LaunchPlan, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return open_runner(plan, self.device.id).run(inputs)

    def microseconds(self, plan: LaunchPlan, inputs: Sequence[np.ndarray]) -> list[float]:
        """The time of each launch."""
        if self.modelled:
            return [cost.microseconds for cost in score_plan(plan, self.gpu)]
        return open_runner(plan, self.device.id).profile(inputs, REPEAT)
