"""Compares one output with its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from snaplight.cli.printing import counted
from snaplight.cli.reference import QUANTIZED_TOLERANCE


@dataclass(frozen=True)
class Comparison:
    passed: bool
    error: float | None  # None where no finite number describes the difference
    detail: str


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Comparison:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Comparison(False, None, f"the reference is {expected.dtype} {list(expected.shape)}")
    if not expected.size:
        return Comparison(True, 0.0, "both are empty")
    is_rounded = tolerance == QUANTIZED_TOLERANCE and expected.dtype in (np.int8, np.uint8)
    if expected.dtype.kind in "biu" and not is_rounded:
        if wrong := int(np.count_nonzero(actual != expected)):
            return Comparison(False, None, f"unequal in {wrong} of {counted(expected.size, 'value')}")
        return Comparison(True, 0.0, "equal")
    return _compare_floats(actual.astype(np.float64), expected.astype(np.float64), tolerance)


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
