"""Saves a model's outputs as one .npz file."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from snaplight.errors import InputError


def check_destination(path: str, names: Iterable[str], sources: Iterable[str | Path]) -> None:
    """Refuses now what `save_arrays` would fail on, or would destroy, after a long compile."""
    if not path:
        raise InputError("--output needs a path")
    for name in names:
        if "\0" in name:
            raise InputError(f"cannot write {path}: an .npz file cannot hold the name {name!r}")
    with _writing(path):
        place = _resolved(path)
        # Renaming onto a device or a pipe would replace it, not write to it.
        if path.endswith(("/", "/.")) or (Path(path).exists() and not place.is_file()):
            raise InputError(f"cannot write {path}: it is not a regular file")
        if place.exists():
            for source in filter(place.samefile, sources):
                raise InputError(f"cannot write {path}: that would overwrite {source}, which this run reads")
            place.open("r+b").close()  # a rename would ignore its permissions
        tempfile.TemporaryFile(dir=place.parent).close()


def save_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Replaces the file whole or not at all. `np.savez` would add a suffix, and cannot take every name."""
    place = _resolved(path)
    draft = place.with_name(f".snaplight-{secrets.token_hex(8)}")
    with _writing(path):
        try:
            with zipfile.ZipFile(draft, "x") as archive:
                for name, array in arrays.items():
                    # Asked for "y.npy", numpy would return the member of that name, which is output "y".
                    member = name if f"{name}.npy" in arrays else f"{name}.npy"
                    with archive.open(member, "w", force_zip64=True) as file:
                        np.lib.format.write_array(file, array, allow_pickle=False)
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
