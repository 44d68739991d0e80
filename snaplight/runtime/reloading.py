"""What the runners of remote devices share: a plan that is loaded again after a lost connection."""

from __future__ import annotations

import abc
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from snaplight.errors import DeviceError
from snaplight.runtime.devices import Device
from snaplight.runtime.replay import Replay


class ReloadingRunner(abc.ABC):
    device: Device

    def __init__(self) -> None:
        self.cached = 0  # positions, as the caller knows them: a plan that is loaded again has none
        self._counting = threading.Lock()  # or a run would undo a reset from another thread

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._counting, self._turn("run the model", timed=False) as replay:
            outputs = self._with_caches(replay).run(inputs)
            self.cached = replay.cached
            return outputs

    def profile(self, inputs: Sequence[np.ndarray], repeat: int) -> list[float]:
        with self._counting, self._turn("profile the model", timed=True) as replay:
            return self._with_caches(replay).profile(inputs, repeat)

    def reset(self) -> None:
        with self._counting:
            self.cached = 0

    @abc.abstractmethod
    def _turn(self, action: str, timed: bool) -> AbstractContextManager[Replay]:
        """Holds the device, with the plan loaded on it."""

    def _with_caches(self, replay: Replay) -> Replay:
        if not self.cached:
            replay.reset()
        elif not replay.cached:
            raise DeviceError(
                f"the caches were lost with the connection to {self.device.id}: call reset(), and start again"
            )
        return replay
