"""Holds one server for all the runners of a device, since a server takes one client at a time."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from snaplight.errors import DeviceError, SnaplightError
from snaplight.runtime.backend import DriverError
from snaplight.runtime.devices import Device
from snaplight.runtime.rpc import connecting
from snaplight.runtime.rpc.description import describe
from snaplight.runtime.rpc.wire import Channel


class Lease:
    """One connection. The server frees all that was made on it when it ends."""

    def __init__(self, spec: str, timeout: float | None) -> None:
        # Only the server can kill a hung kernel, and its limit is on the whole session. This one has room
        # for loading a plan and one more step.
        seconds = None if timeout is None else math.ceil(2 * timeout) + 2
        self.spec, self.channel = spec, connecting.connect(connecting.Address.of(spec), seconds)
        self.end = weakref.finalize(self, Channel.end_session, self.channel)
        self.garbage: list[tuple[Any, ...]] = []  # requests, which finalisers must not send themselves
        self._expiry = None if seconds is None else time.monotonic() + seconds - 1
        try:
            with self.step("describe itself", connecting.WAIT_SECONDS):
                self.device = describe(self.channel, spec)
        except DeviceError:
            self.end()
            raise

    def suits(self, timeout: float | None) -> bool:
        if timeout is None or self._expiry is None:
            return self.channel.is_open and timeout is self._expiry
        return self.channel.is_open and time.monotonic() + timeout < self._expiry

    @contextmanager
    def step(self, action: str, timeout: float | None) -> Iterator[None]:
        self.channel.deadline = None if timeout is None else time.monotonic() + timeout
        failure = f"device {self.spec} could not {action}"
        try:
            while self.garbage:
                self.channel.request(*self.garbage.pop())
            yield
        except DriverError as error:
            raise DeviceError(f"{failure}: {error}") from error
        except SnaplightError:
            raise
        except BaseException as error:
            self.end()  # a reply may be half read
            if isinstance(error, TimeoutError) and error.errno is None:
                raise DeviceError(f"{failure}: it took over {timeout:g} s") from error
            if isinstance(error, OSError):
                raise DeviceError(f"{failure}: the connection was dropped; is its server running?") from error
            raise


class Session:
    """It lets its server go once no runner holds it, and connects again after a failure."""

    _open: ClassVar[weakref.WeakValueDictionary[str, Session]] = weakref.WeakValueDictionary()
    _opening = threading.Lock()

    def __init__(self, spec: str) -> None:
        self.lock = threading.Lock()
        self._spec = spec
        self._lease: Lease | None = None

    @classmethod
    def of(cls, spec: str) -> Session:
        with cls._opening:
            return cls._open.setdefault(spec, cls(spec))

    @property
    def device(self) -> Device:
        with self.lock:
            return (self._lease or self.lease(None)).device

    def lease(self, timeout: float | None) -> Lease:
        """A connection with time left for one step. The caller holds `lock`."""
        if self._lease is None or not self._lease.suits(timeout):
            if self._lease:
                self._lease.end()
            self._lease = Lease(self._spec, timeout)
        return self._lease
