"""Saves a model's outputs as one .npz file."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from snaplight.errors import InputError
from snaplight.files import check_writable, replacing


def check_destination(path: str, names: Iterable[str], sources: Iterable[str | Path]) -> None:
    """Refuses now what `save_arrays` would fail on, or would destroy, after a long compile."""
    if not path:
        raise InputError("--output needs a path")
    for name in names:
        if "\0" in name:
            raise InputError(f"cannot write {path}: an .npz file cannot hold the name {name!r}")
    check_writable(path, sources)


def save_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Replaces the file whole or not at all. `np.savez` would add a suffix, and cannot take every name."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            # Asked for "y.npy", numpy would return the member of that name, which is output "y".
            member = name if f"{name}.npy" in arrays else f"{name}.npy"
            with archive.open(member, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
