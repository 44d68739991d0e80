"""Compares one output with its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from snaplight.cli.printing import counted
from snaplight.cli.steps import Steps


@dataclass(frozen=True)
class Comparison:
    passed: bool
    error: float | None  # None where no finite number describes the difference
    detail: str


def compare(
    actual: np.ndarray, expected: np.ndarray, tolerance: float, steps: Steps | None = None
) -> Comparison:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Comparison(False, None, f"the reference is {expected.dtype} {list(expected.shape)}")
    if not expected.size:
        return Comparison(True, 0.0, "both are empty")
    if steps and np.isfinite(actual).all() and np.isfinite(expected).all():
        return _compare_steps(actual.astype(np.float64), expected.astype(np.float64), tolerance, steps)
    if expected.dtype.kind in "biu":
        if wrong := int(np.count_nonzero(actual != expected)):
            return Comparison(False, None, f"unequal in {wrong} of {counted(expected.size, 'value')}")
        return Comparison(True, 0.0, "equal")
    return _compare_floats(actual.astype(np.float64), expected.astype(np.float64), tolerance)


def _compare_steps(actual: np.ndarray, expected: np.ndarray, tolerance: float, steps: Steps) -> Comparison:
    """A deep model has more roundings than its output has steps, so the tolerance bounds them too."""
    difference, largest = float(np.abs(actual - expected).max()), float(np.abs(expected).max())
    apart = round(difference / steps.size)
    allowed = max(1, min(steps.allowed, int(tolerance * largest / steps.size)))
    detail = f"{counted(apart, 'quantisation step')} apart, of {allowed} allowed"
    return Comparison(apart <= allowed, difference / (largest or 1.0), detail)


def _compare_floats(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Comparison:
    finite = np.isfinite(actual) & np.isfinite(expected)
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if wrong := int(np.count_nonzero(~finite & ~same)):
        return Comparison(False, None, f"NaN or inf differs in {wrong} of {counted(expected.size, 'value')}")
    if not finite.any():
        return Comparison(True, 0.0, "the same, but every value is NaN or inf")
    largest = float(np.abs(expected[finite]).max())
    with np.errstate(over="ignore"):
        error = float(np.abs(actual[finite] - expected[finite]).max()) / (largest or 1.0)
    detail = f"error {error:.1e} " + ("of the largest value" if largest else "from a reference of zeros")
    if others := int(np.count_nonzero(~finite)):
        detail += f", and {others} NaN or inf in both"
    return Comparison(error <= tolerance, error if math.isfinite(error) else None, detail)
