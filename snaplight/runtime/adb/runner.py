"""Replays a launch plan on a phone."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from snaplight.errors import InputError, SnaplightError
from snaplight.runtime.adb.backend import AdbBackend
from snaplight.runtime.adb.client import find_phone
from snaplight.runtime.adb.session import DEFAULT_TIMEOUT
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.reloading import ReloadingRunner
from snaplight.runtime.replay import Progress, Replay

_LONGEST_TIMEOUT = 1e6  # seconds; the system's own limit is 24 days

_backends: dict[str, AdbBackend] = {}  # by the phone's id
_connecting = threading.Lock()
os.register_at_fork(after_in_child=_backends.clear)


def connect(spec: str) -> AdbBackend:
    """The runner process on this phone. It lasts as long as this process, so later calls cost little."""
    with _connecting:
        if _is_alive(spec):
            return _backends[spec]
        phone = find_phone(spec)  # plain "adb" may mean another phone than it last did
        if not _is_alive(phone.id):
            _backends[phone.id] = AdbBackend(phone)
        return _backends[phone.id]


def disconnect() -> None:
    """Ends the process on each phone. A runner that is used again starts another."""
    with _connecting:
        while _backends:
            _backends.popitem()[1].session.close()


def _is_alive(spec: str) -> bool:
    return spec in _backends and _backends[spec].session.alive


class AdbRunner(ReloadingRunner):
    """The options are those of `open_runner`.

    A crash, a time-out or a dropped connection fails one call. The next loads the plan again.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        device: str = "adb",
        *,
        progress: Progress | None = None,
        poison: bool = False,
        timeout: float | None = None,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise InputError(f"the time-out must be above 0 seconds, not {timeout}")
        super().__init__()
        self.plan, self.device = plan, connect(device).device
        self._progress, self._poison = progress, poison
        self._timeout = min(timeout or DEFAULT_TIMEOUT, _LONGEST_TIMEOUT)
        self._loaded: tuple[AdbBackend, Replay] | None = None
        with self._turn("load the model", timed=False) as replay:
            self.sharing = replay.sharing

    @contextmanager
    def _turn(self, action: str, timed: bool) -> Iterator[Replay]:
        backend = connect(self.device.id)
        with backend.turn:
            backend.session.timeout = self._timeout
            try:
                if self._loaded is None or self._loaded[0] is not backend:
                    self._loaded = backend, Replay(self.plan, backend, self._progress, self._poison)
                yield self._loaded[1]
            except SnaplightError:
                raise
            except BaseException:  # such as Ctrl-C, which may leave half a run waiting to be sent
                backend.session.close()
                raise
