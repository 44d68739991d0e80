"""The choices that a user makes about a whole compile."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm

from snaplight.errors import InputError
from snaplight.records import AnyRecords, Records, records_of

QUANTIZED = "snaplight.quantized"  # marks a module whose activations are integers
OVERSIZED = "snaplight.oversized"  # describes a tensor of the model that no kernel could store


@dataclass(frozen=True)
class Options:
    dtype: str | None = None  # of weights and activations on the device; None keeps the model's own
    accumulate: str = "float32"
    fuse_conversions: bool = True  # whether a kernel that computes may also write a model output
    records: Records | None = None

    @classmethod
    def of(
        cls, dtype: Any, accumulate: Any, fuse_conversions: bool = True, records: AnyRecords = None
    ) -> Options:
        """From the arguments of a public function."""
        name = None if dtype is None else _dtype_name(dtype)
        return cls(name, _dtype_name(accumulate), fuse_conversions, records_of(records))

    def __post_init__(self) -> None:
        if self.dtype not in (None, "float16", "float32"):
            raise InputError(f"dtype must be 'float32' or 'float16', not {self.dtype!r}")

    def for_module(self, mod: tvm.IRModule) -> Options:
        """A quantised model keeps its own dtypes: float16 holds neither its int32 sums nor their scales."""
        return replace(self, dtype=None) if mod.attrs and QUANTIZED in mod.attrs else self


def _dtype_name(dtype: Any) -> str:
    return (
        np.dtype(dtype).name
        if isinstance(dtype, np.dtype) or dtype in (np.float16, np.float32)
        else str(dtype)
    )
