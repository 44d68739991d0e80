"""Replays a launch plan on the OpenCL device of an RPC server."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from snaplight.errors import DeviceError
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.reloading import ReloadingRunner
from snaplight.runtime.replay import Progress, Replay
from snaplight.runtime.rpc.remote import RemoteBackend
from snaplight.runtime.rpc.session import Lease, Session


class RpcRunner(ReloadingRunner):
    """A `Runner`, with the options of `open_runner`. It loads its plan again on each new connection."""

    def __init__(
        self,
        plan: LaunchPlan,
        device: str,
        *,
        progress: Progress | None = None,
        poison: bool = False,
        timeout: float | None = None,
    ) -> None:
        super().__init__()
        self.plan = plan
        self._progress, self._poison, self._timeout = progress, poison, timeout
        self._session = Session.of(device)
        with self._session.lock:
            lease = self._session.lease(timeout)
            self.device = lease.device
            self._load(lease)

    def _load(self, lease: Lease) -> None:
        if lease.device.identity != self.device.identity:  # a tracker may grant another server
            raise DeviceError(
                f"device {self.device.id} was {self.device.name}, and is now {lease.device.name}"
            )
        backend = RemoteBackend(lease.channel, lease.device, lease.garbage, self._progress)
        with lease.step("load the model", self._timeout):
            self._replay = Replay(self.plan, backend, None, self._poison)
        self._lease, self._backend = lease, backend

    @contextmanager
    def _turn(self, action: str, timed: bool) -> Iterator[Replay]:
        with self._session.lock:
            if (lease := self._session.lease(self._timeout)) is not self._lease:
                self._load(lease)
            self._backend.timed = timed
            with lease.step(action, self._timeout):
                yield self._replay
