"""Keeps an object in a process of its own, so that a hang or a crash in it ends only one call."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle  # unlike pickle, it can send a measurer that a script or a notebook defines

from snaplight.errors import DeviceError, InputError, SnaplightError

START_SECONDS = 120.0  # to import TVM on a busy machine


class Failed(Exception):
    """The call raised, hung or crashed. The message says which."""


class DeviceFailed(Failed):
    """The device raised an error, which may have been a passing one such as a dropped connection."""


class Closed(Exception):
    """The worker was closed from another thread, which says nothing about the call."""


class Worker:
    """Not `multiprocessing`, which would run the user's script again, or fork an OpenCL driver."""

    def __init__(self, served: object) -> None:
        try:
            self._served = cloudpickle.dumps(served)
        except Exception as error:  # whatever the object's own pickling raises
            raise InputError(f"the measurer cannot be copied to a worker process: {error}") from error
        self._lock, self._closed = threading.Lock(), False
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        """Starts a process if there is none."""
        request = cloudpickle.dumps((method, arguments))
        try:
            if self._process is None:
                self._start()
                self._exchange(self._served, START_SECONDS)
            return self._exchange(request, timeout)
        except Failed:
            if self._closed:
                raise Closed from None
            raise

    def restart(self) -> None:
        with self._lock:
            if process := self._process:
                self._process = None
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with any emulator or linker that it started
                process.communicate()
                self._scratch.cleanup()

    def close(self) -> None:
        self._closed = True
        self.restart()

    def _start(self) -> None:
        with self._lock:
            if self._closed:
                raise Closed
            self._connection, theirs = Pipe()
            self._scratch = tempfile.TemporaryDirectory(prefix="snaplight-", ignore_cleanup_errors=True)
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), self._scratch.name],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,  # drivers print there, and it may be holding JSON
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": self._scratch.name},
                    process_group=0,  # so that Ctrl-C is not taken for a plan's crash
                )

    def _exchange(self, request: bytes, timeout: float) -> Any:
        process = self._process
        try:
            self._connection.send_bytes(request)
            if not self._connection.poll(timeout):
                self.restart()
                raise Failed(f"it took over {timeout:g} s")
            result, error = self._connection.recv()
        except (EOFError, OSError):
            self.restart()
            status = process.wait() if process else 0
            raise Failed(
                f"it crashed: {signal.strsignal(-status) if status < 0 else f'status {status}'}"
            ) from None
        if error:
            raise error
        return result


def _serve(connection: Connection) -> None:
    served = None
    while True:
        request = connection.recv_bytes()
        try:
            if served is None:
                served, result = cloudpickle.loads(request), None
            else:
                method, arguments = cloudpickle.loads(request)
                result = getattr(served, method)(*arguments)
            connection.send((result, None))
        except InputError as error:  # the user's mistake, not the plan's
            connection.send((None, error))
        except Exception as error:  # compilers and drivers raise anything
            first_line = str(error).strip().partition("\n")[0]
            is_plain = isinstance(error, SnaplightError) and first_line
            kind = DeviceFailed if isinstance(error, DeviceError) else Failed
            connection.send((None, kind(first_line if is_plain else f"{type(error).__name__}: {first_line}")))


def _end_with_parent(scratch: str) -> None:
    """Standard input closes when the tuner dies, however it does."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    from snaplight.tuning import worker  # so that exceptions are of the classes that the parent knows

    threading.Thread(target=_end_with_parent, args=[sys.argv[2]], daemon=True).start()
    worker._serve(Connection(int(sys.argv[1])))
