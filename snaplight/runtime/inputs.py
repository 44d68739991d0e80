"""Checks a caller's arrays against a model's inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from snaplight.errors import InputError
from snaplight.runtime.formulas import format_shape
from snaplight.runtime.plan import Port


def named_arrays(given: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must be a mapping from name to array, not {type(given).__name__}")
    return {name: _array_of(name, value) for name, value in given.items()}


def ordered_inputs(ports: Sequence[Port], given: Mapping[str, ArrayLike]) -> list[np.ndarray]:
    """One contiguous array for each port, of its dtype and fixed extents. `plan.sizes_of` checks others."""
    names, given = [port.name for port in ports], named_arrays(given)
    check_names(given, names)
    return checked_inputs(ports, [given[name] for name in names])


def checked_inputs(ports: Sequence[Port], given: Sequence[ArrayLike]) -> list[np.ndarray]:
    """As `ordered_inputs`, for values that are already in port order."""
    if len(given) != len(ports):
        raise InputError(f"the model takes {len(ports)} inputs, not {len(given)}")
    return [_conform(port, value) for port, value in zip(ports, given, strict=True)]


def check_names(given: Collection[str], names: Collection[str]) -> None:
    """That exactly the model's inputs are given."""
    for name in given:
        check_known(name, names)
    if missing := [name for name in names if name not in given]:
        raise InputError(f"missing input {', '.join(map(repr, missing))}")


def check_known(name: str, names: Collection[str]) -> None:
    if name not in names:
        raise InputError(f"the model has no input {name!r}; {input_choices(names)}")


def input_choices(names: Collection[str]) -> str:
    return f"its inputs are {', '.join(map(repr, names))}" if names else "it has no inputs"


def random_array(port: Port, seed: int) -> np.ndarray:
    random, dtype = np.random.default_rng(seed), np.dtype(port.dtype)
    if dtype.kind not in "biu":
        return random.standard_normal(port.shape, np.float32).astype(dtype, copy=False)
    if dtype.name in ("int8", "uint8"):  # pixels, or quantised values
        return random.integers(0, 256, port.shape, np.uint8).view(dtype)
    # Wider integers are mostly indices and masks, and these values suit both.
    return random.integers(0, 2, port.shape, np.uint8).astype(dtype)


def _array_of(name: str, value: ArrayLike) -> np.ndarray:
    try:
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        return np.from_dlpack(cast(Any, value)) if is_foreign else np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"input {name!r} is not an array in this machine's memory: {cause}") from error


def _conform(port: Port, value: ArrayLike) -> np.ndarray:
    array, dtype = _array_of(port.name, value), np.dtype(port.dtype)
    # A dtype's name leaves out its byte order.
    if array.dtype.name != dtype.name and not array.dtype.kind == dtype.kind == "f":
        raise InputError(f"input {port.name!r} has dtype {array.dtype.name}, but the model takes {dtype}")
    pairs = zip(port.declared, array.shape, strict=False)
    if array.ndim != len(port.shape) or any(isinstance(one, int) and one != real for one, real in pairs):
        takes = format_shape(port.formulas) if port.formulas else port.shape
        raise InputError(f"input {port.name!r} has shape {array.shape}, but the model takes {takes}")
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        converted = np.asarray(array, dtype, order="C")
    if dtype.itemsize < array.dtype.itemsize:
        lost = array[np.isinf(converted) & np.isfinite(array)]
        if lost.size:
            raise InputError(f"input {port.name!r} holds {lost[0]:g}, which is too large for {dtype}")
    return converted
