"""A records file that tuners add to, alone or together."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from snaplight.errors import InputError
from snaplight.files import check_writable, checked_path
from snaplight.records import Record, Records, decode, parse

_WRITING = 0  # the byte that is locked while the file is read or changed


class Log:
    """Its locks are on bytes of the file itself, and the system drops them when their holder dies."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = checked_path(path)
        check_writable(self.path)
        self._text, self._records = "", Records()
        self.read()

    def read(self) -> Records:
        with self._open() as file:
            _lock(file, _WRITING, wait=True)
            self._catch_up(file)
        return self._records

    def add(self, record: Record) -> None:
        """The record is on the disk when this returns."""
        with self._open() as file:
            _lock(file, _WRITING, wait=True)
            self._catch_up(file)
            file.truncate(len(self._text.encode()))  # drops a line that a killed tuner left unfinished
            is_at_start = self._text.lstrip("\ufeff")[-1:] in ("", "\n")
            file.write((record.line() if is_at_start else f"\n{record.line()}").encode())
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def claim(self, trial: str) -> Iterator[bool]:
        """Whether no other tuner is at this trial. Two that chose alike would each do all the work."""
        place = int.from_bytes(hashlib.sha256(trial.encode()).digest()[:7])
        with Path(self.path).open("ab") as file:
            yield _lock(file, _WRITING + 1 + place, wait=False)

    def _catch_up(self, file: BinaryIO) -> None:
        file.seek(0)
        text = decode(data := file.read(), self.path)
        if not json.detect_encoding(data).startswith("utf-8"):
            parse(text, self.path)  # what is no records file at all should be told so
            raise InputError(f"cannot add to {self.path}: save it as UTF-8")
        if not text.startswith(self._text):  # someone edited it
            self._text, self._records = "", Records()
        records, end = parse(text, self.path, len(self._text))
        self._records.extend(records)
        self._text = text[:end]

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with Path(self.path).open("a+b") as file:
                yield file
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from error


def _lock(file: BinaryIO, byte: int, wait: bool) -> bool:
    """Unlike `lockf`'s, this kind belongs to one open file, so closing another does not drop it."""
    request = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request)
    except BlockingIOError:
        return False
    return True
