"""A model's inputs, from `--shape`, from `--input` and from a seed."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import TypeVar

import numpy as np

from snaplight.errors import InputError
from snaplight.graph.shapes import (
    Bounds,
    Shape,
    UnfixedError,
    bound_shapes,
    fix_shapes,
    named_shapes,
    with_sizes,
)
from snaplight.runtime.formulas import Extent, is_fixed
from snaplight.runtime.inputs import check_known, input_choices, ordered_inputs, random_array
from snaplight.runtime.plan import LaunchPlan, Port
from snaplight.runtime.sizing import Sizing

Value = TypeVar("Value")


class GivenInputs:
    def __init__(self, args: Namespace, names: Collection[str]) -> None:
        self.files = input_files(args.input, names)
        self._arrays = {name: read_array(path) for name, path in self.files.items()}
        shapes = by_name("--shape", args.shape, names)
        # One that names a size says what the input is like, and any other how large it is in this run.
        self.naming = {name: shape for name, shape in shapes.items() if not is_fixed(shape)}
        self._real = {name: shape for name, shape in shapes.items() if is_fixed(shape)}
        for name, array in self._arrays.items():
            if self._real.setdefault(name, array.shape) != array.shape:
                raise InputError(f"input {name!r} has shape {array.shape}, but --shape says {shapes[name]}")

    def shapes(self, inputs: Mapping[str, tuple[Shape, str]], bounds: Bounds) -> dict[str, Shape]:
        """Every input's shape, to compile for. The arrays are checked too, before that long wait."""
        named = named_shapes({name: shape for name, (shape, _) in inputs.items()}, self.naming, bounds)
        given = {name: with_sizes(named[name], shape, bounds) for name, shape in self._real.items()}
        ports = [Port(name, array.shape, inputs[name][1], 0) for name, array in self._arrays.items()]
        ordered_inputs(ports, self._arrays)
        try:
            return bound_shapes(named, given, bounds)
        except UnfixedError as error:
            raise InputError(f"{error} with --shape or --input, or a bound with --bound") from error

    def sizes(self, shapes: Mapping[str, Sequence[Extent]], sizing: Sizing) -> dict[str, int]:
        """Those of this run. One that no option gives is at its bound."""
        return sizing.largest | sizing.read([(name, shapes[name], real) for name, real in self._real.items()])

    def ports(self, plan: LaunchPlan) -> list[Port]:
        """The plan's inputs, at the sizes of this run."""
        sizes = self.sizes({port.name: port.declared for port in plan.inputs}, plan.sizing)
        ports = [port.at(sizes) for port in plan.inputs]
        fix_shapes({port.name: port.shape for port in ports}, self._real)
        return ports

    def arrays(self, plan: LaunchPlan) -> dict[str, np.ndarray]:
        """In the model's own dtypes, so that onnxruntime gets the same values."""
        ports = self.ports(plan)
        missing = ((seed, port) for seed, port in enumerate(ports) if port.name not in self._arrays)
        arrays = self._arrays | {port.name: random_array(port, seed) for seed, port in missing}
        return {port.name: one for port, one in zip(ports, ordered_inputs(ports, arrays), strict=True)}


def given_bounds(args: Namespace) -> dict[str, int]:
    return by_name("--bound", args.bound, [name for name, _ in args.bound])


def input_files(options: Sequence[str], names: Collection[str]) -> dict[str, str]:
    return by_name("--input", (_split(option, names) for option in options), names)


def by_name(option: str, pairs: Iterable[tuple[str, Value]], names: Collection[str]) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for name, value in pairs:
        check_known(name, names)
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


def _split(option: str, names: Collection[str]) -> tuple[str, str]:
    """Both a name and a path may hold "=", so the longest of the model's names that fits decides."""
    fitting = [name for name in names if option.startswith(f"{name}=")]
    name = max(fitting, key=len, default=option.rpartition("=")[0])
    path = option[len(name) + 1 :]
    if not (name and path):
        raise InputError(f"--input {option!r} is not NAME=FILE.npy for this model; {input_choices(names)}")
    return name, path
