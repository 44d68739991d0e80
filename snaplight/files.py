"""Checks a user's path, and writes a file whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from snaplight.errors import InputError


def checked_path(path: object) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise InputError(f"a path must be a string or a Path, not {type(text).__name__}")
    if "\0" in text:
        raise InputError(f"the path {text!r} holds a NUL character")
    return text


def check_writable(path: str, sources: Iterable[str | Path] = ()) -> None:
    """Refuses now what `replacing` would fail on, or would destroy, after a long compile."""
    with _writing(path):
        place = _resolved(path)
        # Renaming onto a device or a pipe would replace it, not write to it.
        if not path or path.endswith(("/", "/.")) or (Path(path).exists() and not place.is_file()):
            raise InputError(f"cannot write {path}: it is not a regular file")
        if place.exists():
            for source in (one for one in sources if Path(one).exists() and place.samefile(one)):
                raise InputError(f"cannot write {path}: that would overwrite {source}, which this run reads")
            place.open("r+b").close()  # a rename would ignore its permissions
        tempfile.TemporaryFile(dir=place.parent).close()


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    place = _resolved(path)
    draft = place.with_name(f".snaplight-{secrets.token_hex(8)}")
    with _writing(path):
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            if place.exists():
                shutil.copymode(place, draft)
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)


def _resolved(path: str) -> Path:
    return Path(os.path.realpath(path))  # a link keeps pointing at the file


@contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
