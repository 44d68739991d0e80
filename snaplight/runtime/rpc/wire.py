"""The client's side of TVM's RPC protocol.

`tvm.rpc` is not used, because it cannot give up: a hung kernel or a lost phone blocks its calls and its
destructors for good, beyond the reach of Ctrl-C.
"""

from __future__ import annotations

import io
import json
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from snaplight.runtime.backend import DriverError

SERVER_MAGIC, TRACKER_MAGIC = 0xFF271, 0x2F271
PROTOCOL = b"0.8.0"


class Code(IntEnum):
    """TVM's RPCCode."""

    SHUTDOWN = 1
    INIT = 2
    CALL = 3
    EXCEPTION = 5
    DOWNLOAD = 6
    UPLOAD = 7
    GET_FUNCTION = 9
    FREE_HANDLE = 10
    GET_ATTRIBUTE = 12
    FREE_DATA = 14
    SYNC = 15
    ALLOCATE = 17


class Type(IntEnum):
    """tvm-ffi's TypeIndex."""

    NONE = 0
    INT = 1
    BOOL = 2
    FLOAT = 3
    POINTER = 4
    DEVICE = 6
    TENSOR = 7
    RAW_TEXT = 8
    RAW_BYTES = 9
    SMALL_TEXT = 11
    TEXT = 65
    MODULE = 73


@dataclass(frozen=True)
class Value:
    """An argument that is no Python value, already encoded."""

    type: Type
    data: bytes


def sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def pointer(address: int, kind: Type = Type.POINTER) -> Value:
    return Value(kind, struct.pack("<Q", address))


class Channel:
    """A connection. Once `deadline` on the monotonic clock has passed, its calls raise TimeoutError.

    What the server raises becomes a DriverError, after which the session goes on.
    """

    def __init__(self, host: str, port: int, seconds: float) -> None:
        self.deadline: float | None = None
        self._functions: dict[str, int] = {}
        self._socket = socket.create_connection((host, port), seconds)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A phone that leaves the network closes nothing. These notice within a minute.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 5), ("TCP_USER_TIMEOUT", 60_000)):
            if hasattr(socket, name):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def close(self) -> None:
        self._socket.close()

    def greets_as_tracker(self) -> bool:
        """A server closes the connection on this greeting, and goes on listening."""
        try:
            self._send(struct.pack("<i", TRACKER_MAGIC))
            return self._integer() == TRACKER_MAGIC
        except ConnectionError:
            return False

    def ask_tracker(self, *request: Any) -> Any:
        text = json.dumps(request).encode()
        self._send(struct.pack("<i", len(text)) + text)
        _status, answer = json.loads(self._receive(self._integer()))
        return answer

    def start_session(self, key: str, lease: int | None) -> bool:
        """False if the server has another key. It kills the session after `lease` seconds."""
        text = f"client:{key}{f' -timeout={lease}' if lease else ''}".encode()
        self._send(struct.pack("<ii", SERVER_MAGIC, len(text)) + text)
        if (answer := self._integer()) != SERVER_MAGIC:
            if answer - SERVER_MAGIC in (1, 2):
                return False
            raise ValueError("the greeting is not TVM's")
        self._receive(self._integer())  # its key
        self.exchange(Code.INIT, sized(PROTOCOL), _encode(()))
        return True

    def end_session(self) -> None:
        """Never blocks, so a finaliser may call it."""
        with suppress(OSError):
            self._socket.setblocking(False)
            self._socket.send(sized(struct.pack("<i", Code.SHUTDOWN)))
        self.close()

    def request(self, code: Code, *arguments: Any) -> Any:
        return _last_value(self.exchange(code, _encode(arguments)))

    def function(self, name: str) -> int:
        """The address of a global function, or 0."""
        if name not in self._functions:
            self._functions[name] = self.request(Code.GET_FUNCTION, name) or 0
        return self._functions[name]

    def call(self, function: int, *arguments: Any) -> Any:
        """A function or module comes back as its address."""
        return _last_value(self.exchange(Code.CALL, struct.pack("<Q", function), _encode(arguments)))

    def exchange(self, code: Code, *parts: bytes) -> bytearray:
        self._send(b"".join([struct.pack("<Qi", 4 + sum(map(len, parts)), code), *parts]))
        size, status = struct.unpack("<Qi", self._receive(12))
        reply = self._receive(size - 4)
        if status == Code.EXCEPTION:
            raise DriverError(_cause(_last_value(reply)))
        return reply

    def _send(self, data: bytes) -> None:
        self._wait_until_deadline()
        self._socket.sendall(data)

    def _integer(self) -> int:
        return struct.unpack("<i", self._receive(4))[0]

    def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            self._wait_until_deadline()
            if not (piece := self._socket.recv(min(size - len(data), 1 << 20))):
                raise ConnectionResetError("the other side closed the connection")
            data += piece
        return data

    def _wait_until_deadline(self) -> None:
        self._socket.settimeout(self.deadline and max(self.deadline - time.monotonic(), 1e-3))


def _encode(arguments: tuple[Any, ...]) -> bytes:
    encoded = (struct.pack("<i", one.type) + one.data for one in map(_value, arguments))
    return struct.pack("<i", len(arguments)) + b"".join(encoded)


def _value(argument: Value | int | float | str | bytes) -> Value:
    if isinstance(argument, int):
        return Value(Type.INT, struct.pack("<q", argument))
    if isinstance(argument, float):
        return Value(Type.FLOAT, struct.pack("<d", argument))
    if isinstance(argument, str):
        return Value(Type.RAW_TEXT, sized(argument.encode()))
    return Value(Type.RAW_BYTES, sized(argument)) if isinstance(argument, bytes) else argument


def _last_value(reply: bytearray) -> Any:
    """A call's result comes after its type."""
    stream = io.BytesIO(reply)

    def read(layout: str) -> Any:
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))[0]

    value: Any = None
    for _ in range(read("<i")):
        kind = Type(read("<i"))
        if kind in (Type.TEXT, Type.SMALL_TEXT):
            read("<I")  # the type again
        if kind in (Type.TEXT, Type.SMALL_TEXT, Type.RAW_TEXT):
            value = stream.read(read("<Q")).decode(errors="replace")
        elif kind == Type.RAW_BYTES:
            value = stream.read(read("<Q"))
        else:
            value = None if kind == Type.NONE else read({Type.FLOAT: "<d", Type.INT: "<q"}.get(kind, "<Q"))
    return value


def _cause(message: str) -> str:
    """One line: a compiler's first complaint, or else the error without its traceback."""
    lines = [line for line in message.splitlines() if line.strip() and not line.startswith("Traceback")]
    complaints = [line for line in lines if "error:" in line]
    return [*complaints, *(line for line in lines if line[0] != " "), "no reason was given"][0]
