"""Talks to one runner process through `adb shell`. runner.c describes the requests."""

from __future__ import annotations

import enum
import itertools
import math
import os
import selectors
import signal
import struct
import subprocess
import tempfile
import weakref
from collections import deque
from dataclasses import dataclass
from typing import IO, cast

import pyopencl as cl

from snaplight.errors import DeviceError
from snaplight.runtime.adb.building import cache_folder
from snaplight.runtime.adb.client import Phone, last_line
from snaplight.runtime.backend import DriverError

Operation = enum.IntEnum(
    "Operation",
    "LIST_DEVICES DESCRIBE OPEN_DEVICE BUILD MAKE_KERNEL MAKE_BUFFER MAKE_SUB_BUFFER MAKE_IMAGE "
    "STAGE SAVE RECALL WRITE READ BIND LAUNCH RELEASE",
    start=0,
)
DEFAULT_TIMEOUT = 120.0  # seconds for one request

_GRACE = 5.0  # seconds more of silence, after which the connection is taken for dead
_REPLY = struct.Struct("<qQ")
_CHUNK = 1 << 20
_NO_LIBRARY, _NO_MEMORY, _CANNOT_EXECUTE = 3, 4, (126, 127)
_SIGNALLED = 128  # adb adds this to a signal's number


@dataclass
class Request:
    chunks: list[memoryview]
    required: bool  # whether `flush` raises its failure
    status: int = 0
    reply: bytes | bytearray = b""


class Slot:
    """The number of an object in the runner, which is released when this is dropped."""

    def __init__(self, session: Session, number: int) -> None:
        self._session, self.number = session, number

    def __index__(self) -> int:
        return self.number

    def __del__(self) -> None:
        self._session.post(Operation.RELEASE, self.number)


class Session:
    """Requests wait for `flush`, so that many take one round trip. One thread at a time may flush."""

    def __init__(self, phone: Phone, command: str) -> None:
        self.phone, self.timeout = phone, DEFAULT_TIMEOUT
        self._waiting: deque[Request] = deque()
        self._numbers = itertools.count(1)  # 0 is no object
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            phone.shell_command(command), stdin=pipe, stdout=pipe, stderr=self._log, bufsize=0
        )
        self._input = cast(IO[bytes], self._process.stdin).fileno()
        self._output = cast(IO[bytes], self._process.stdout).fileno()
        os.set_blocking(self._input, False)
        self.close = weakref.finalize(self, _stop, self._process, self._log, os.getpid())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def post(
        self, operation: Operation, *words: int | Slot, data: bytes | memoryview = b"", required: bool = True
    ) -> Request:
        head = operation, math.ceil(self.timeout * 1000), len(words), len(data)
        chunks = struct.pack(f"<{len(head) + len(words)}Q", *head, *words), data
        self._waiting.append(request := Request([memoryview(one) for one in chunks if len(one)], required))
        return request

    def call(self, operation: Operation, *words: int | Slot, data: bytes = b"") -> bytes | bytearray:
        request = self.post(operation, *words, data=data)
        self.flush()
        return request.reply

    def new_slot(self) -> Slot:
        return Slot(self, next(self._numbers))

    def flush(self) -> None:
        """Fills in every reply, and raises DriverError for the first failure."""
        requests = [self._waiting.popleft() for _ in range(len(self._waiting))]
        try:
            self._exchange(requests)
        except BaseException:  # the two ends no longer agree on which reply is next
            self.close()
            raise
        for request in requests:
            if request.status and request.required:
                raise DriverError(f"{request.reply.decode(errors='replace')} failed: {status_name(request)}")

    def _exchange(self, requests: list[Request]) -> None:
        """Reads while it writes, or both pipes could fill."""
        unsent = deque(chunk for request in requests for chunk in request.chunks)
        unanswered, received = deque(requests), bytearray()
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            selector.register(self._input, selectors.EVENT_WRITE)
            while unanswered:
                if not (ready := selector.select(self.timeout + _GRACE)):
                    raise self._dropped(f"no answer in {self.timeout + _GRACE:g} s")
                for key, _ in ready:
                    if key.fd == self._input:
                        self._send(unsent)
                        if not unsent:
                            selector.unregister(self._input)
                    elif data := os.read(self._output, _CHUNK):
                        received += data
                        _take_replies(received, unanswered)
                    else:
                        raise self._ended()

    def _send(self, unsent: deque[memoryview]) -> None:
        try:
            written = os.writev(self._input, list(itertools.islice(unsent, 512)))
        except BrokenPipeError:  # the end of the output comes next, and says why
            unsent.clear()
            return
        while unsent and written >= len(unsent[0]):
            written -= len(unsent.popleft())
        if written:
            unsent[0] = unsent[0][written:]

    def _ended(self) -> DeviceError:
        status, phone = self._process.wait(), self.phone.id
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        if status == _NO_LIBRARY:
            return DeviceError(
                f"{phone} has no OpenCL library that loads: use one with an Adreno and its maker's firmware"
            )
        if status == _NO_MEMORY:
            return DeviceError(f"{phone} is out of memory: close its apps, or try --dtype float16")
        if status in _CANNOT_EXECUTE:
            return DeviceError(
                f"{phone} cannot start the runner ({last_line(log)}): "
                f"delete the runner-* files there and in {cache_folder()}, to have them built again"
            )
        if status == _SIGNALLED + signal.SIGALRM:
            return DeviceError(
                f"{phone} took over {self.timeout:g} s for one step and was stopped: allow a longer time-out"
            )
        if status - _SIGNALLED in signal.valid_signals():
            cause = signal.strsignal(status - _SIGNALLED)
            return DeviceError(f"the runner on {phone} died ({cause}): `adb logcat -b crash` may say why")
        return self._dropped(last_line(log))

    def _dropped(self, cause: str) -> DeviceError:
        return DeviceError(f"the connection to {self.phone.id} dropped ({cause}): reconnect it and try again")


def status_name(request: Request) -> str:
    names = (name for name, status in vars(cl.status_code).items() if status == request.status)
    return next(names, f"error {request.status}")


def _take_replies(received: bytearray, unanswered: deque[Request]) -> None:
    while unanswered and len(received) >= _REPLY.size:
        status, size = _REPLY.unpack_from(received)
        if len(received) < (end := _REPLY.size + size):
            return
        request = unanswered.popleft()
        request.status, request.reply, request.chunks = status, received[_REPLY.size : end], []
        del received[:end]


def _stop(process: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    """When adb goes, the phone hangs up on the runner."""
    if os.getpid() == owner:  # a forked child leaves its parent's session alone
        with process, log:
            process.kill()
