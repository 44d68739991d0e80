"""Turns `rpc://HOST:PORT[/KEY]` into a session with a server, through the tracker if that is what answers."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from snaplight.errors import DeviceError
from snaplight.runtime.backend import DriverError
from snaplight.runtime.rpc.wire import Channel

CONNECT_SECONDS = 10.0
WAIT_SECONDS = 30.0  # for a device that another client holds
_REQUEST, _SUMMARY = 4, 6  # TVM's TrackerCode
_FORM = re.compile(r"rpc://(?:\[([^]]+)\]|([^:/]+)):(\d{1,5})(?:/([^\s#]*))?(?:#\d+)?")


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: str

    @classmethod
    def of(cls, spec: str) -> Address:
        found = _FORM.fullmatch(spec)
        if not found or not 0 < int(found[3]) < 65536:
            raise DeviceError(f"{spec!r} is not of the form rpc://HOST:PORT or rpc://HOST:PORT/KEY")
        return cls(found[1] or found[2], int(found[3]), found[4] or "")

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def is_rpc(spec: str | None) -> bool:
    return spec is not None and spec.startswith("rpc:")


def devices_under(spec: str) -> list[str]:
    """One device text for each server under a tracker's key, and `[spec]` for a lone server.

    To tune on them all, give each to a worker of its own, a thread or a process. The worker passes it to
    `open_runner(plan, text, timeout=seconds)`, where the plan of one scheduled PrimFunc is
    `snaplight.compile(func).plan`. Runners that are open together in one process with the same text share one
    server, so a candidate can be interleaved with the best so far. The tracker chooses which server that is,
    so key each time by `runner.device.identity`.
    """
    address, spec = Address.of(spec), spec.partition("#")[0]
    with _reaching(address, WAIT_SECONDS) as channel, closing(channel):
        count = _servers(channel, address) if channel.greets_as_tracker() else 1
    return [spec] if count == 1 else [f"{spec}#{number}" for number in range(1, count + 1)]


def connect(address: Address, lease: int | None) -> Channel:
    """A session that the server ends after `lease` seconds."""
    wait = WAIT_SECONDS + (lease or 0)  # a hung session of ours holds its server until its lease ends
    with _reaching(address, wait) as first, closing(first):
        if first.greets_as_tracker():
            address = _granted(first, address, wait)
    with _reaching(address, wait) as channel:
        if not channel.start_session(address.key, lease):
            keyed = f"the key {address.key!r}" if address.key else "a client without a key"
            raise DeviceError(
                f"the RPC server at {address} refuses {keyed}: give its key as rpc://HOST:PORT/KEY, "
                "with its tracker's address if it has one"
            )
        return channel


def _servers(tracker: Channel, address: Address) -> int:
    keys = [one["key"].removeprefix("server:") for one in tracker.ask_tracker(_SUMMARY)["server_info"]]
    if address.key not in keys:
        lack = f"has no device with the key {address.key!r}" if address.key else "needs rpc://HOST:PORT/KEY"
        known = f"its keys are {', '.join(sorted(set(keys)))}" if keys else "no server has joined it"
        raise DeviceError(f"the RPC tracker at {address} {lack}; {known}")
    return keys.count(address.key)


def _granted(tracker: Channel, address: Address, wait: float) -> Address:
    _servers(tracker, address)  # it would queue a request for an unknown key for ever
    try:
        return Address(*tracker.ask_tracker(_REQUEST, address.key, "", 1))
    except TimeoutError as error:
        raise DeviceError(
            f"no device with the key {address.key!r} came free at {address} in {wait:g} s: "
            "other clients hold them all"
        ) from error


@contextmanager
def _reaching(address: Address, wait: float) -> Iterator[Channel]:
    """A channel that is closed if the block fails."""
    try:
        channel = Channel(address.host, address.port, CONNECT_SECONDS)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DeviceError(
            f"cannot reach {address} ({cause}): is TVM's RPC server or tracker there?"
        ) from error
    channel.deadline = time.monotonic() + wait
    with ExitStack() as on_failure:
        on_failure.callback(channel.close)
        try:
            yield channel
        except TimeoutError as error:
            raise DeviceError(
                f"{address} did not answer in {wait:g} s: an RPC server serves one client at a time"
            ) from error
        except DriverError as error:
            raise DeviceError(f"the RPC server at {address} is of another TVM version: {error}") from error
        except (OSError, ValueError) as error:
            raise DeviceError(f"{address} does not answer as TVM's RPC server or tracker does") from error
        on_failure.pop_all()
