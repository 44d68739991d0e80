"""A model's inputs, from `--shape`, from `--input` and from a seed."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import TypeVar

import numpy as np

from snaplight.errors import InputError
from snaplight.graph.shapes import Shape, fix_shapes
from snaplight.runtime.inputs import ordered_inputs
from snaplight.runtime.plan import Port

Value = TypeVar("Value")
Extents = tuple[int, ...]


def given_inputs(
    args: Namespace, declared: Mapping[str, tuple[Shape, str]]
) -> tuple[dict[str, str], list[Port], dict[str, np.ndarray]]:
    """The files of `--input`, every input's port, and the files' arrays."""
    files = input_files(args.input, declared)
    arrays = {name: read_array(path) for name, path in files.items()}
    ports = input_ports(declared, by_name("--shape", args.shape, declared), arrays)
    given = [port for port in ports if port.name in arrays]
    # In the model's own dtypes, so that onnxruntime gets the same values.
    return files, ports, dict(zip((port.name for port in given), ordered_inputs(given, arrays), strict=True))


def input_files(options: Sequence[str], names: Collection[str]) -> dict[str, str]:
    return by_name("--input", (_split(option, names) for option in options), names)


def by_name(option: str, pairs: Iterable[tuple[str, Value]], names: Collection[str]) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for name, value in pairs:
        if name not in names:
            raise InputError(f"the model has no input {name!r}; {_choices(names)}")
        if name in values:
            raise InputError(f"{option} is given twice for {name!r}")
        values[name] = value
    return values


def read_array(path: str) -> np.ndarray:
    try:
        with Path(path).open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        # numpy parses the header as Python, so a damaged one fails in many ways.
        raise InputError(f"{path} is not a complete .npy file of numbers") from error


def input_ports(
    declared: Mapping[str, tuple[Shape, str]], shapes: Mapping[str, Extents], arrays: Mapping[str, np.ndarray]
) -> list[Port]:
    """Every input with its shape fixed, so that arrays can be checked before anything is compiled."""
    for name, array in arrays.items():
        if shapes.get(name, array.shape) != array.shape:
            raise InputError(f"input {name!r} has shape {array.shape}, but --shape says {shapes[name]}")
    given = {**shapes, **{name: array.shape for name, array in arrays.items()}}
    fix_shapes({name: declared[name][0] for name in given}, given)
    try:  # the given shapes are sound, so only a missing one can fail now
        fixed = fix_shapes({name: shape for name, (shape, _) in declared.items()}, given)
    except InputError as error:
        raise InputError(f"{error} with --shape or --input") from error
    return [Port(name, fixed[name], dtype, n) for n, (name, (_, dtype)) in enumerate(declared.items())]


def _split(option: str, names: Collection[str]) -> tuple[str, str]:
    """Both a name and a path may hold "=", so the longest of the model's names that fits decides."""
    fitting = [name for name in names if option.startswith(f"{name}=")]
    name = max(fitting, key=len, default=option.rpartition("=")[0])
    path = option[len(name) + 1 :]
    if not (name and path):
        raise InputError(f"--input {option!r} is not NAME=FILE.npy for this model; {_choices(names)}")
    return name, path


def _choices(names: Collection[str]) -> str:
    return f"its inputs are {', '.join(map(repr, names))}" if names else "it has no inputs"
