"""The choices that a user makes about a whole compile."""

from __future__ import annotations

from dataclasses import dataclass, replace

import tvm

from snaplight.errors import InputError

QUANTIZED = "snaplight.quantized"  # marks a module whose activations are integers


@dataclass(frozen=True)
class Options:
    dtype: str | None = None  # of weights and activations on the device; None keeps the model's own
    accumulate: str = "float32"
    fuse_conversions: bool = True  # whether a kernel that computes may also write a model output

    def __post_init__(self) -> None:
        if self.dtype not in (None, "float16", "float32"):
            raise InputError(f"dtype must be 'float32' or 'float16', not {self.dtype!r}")

    def for_module(self, mod: tvm.IRModule) -> Options:
        """A quantised model keeps its own dtypes: float16 holds neither its int32 sums nor their scales."""
        return replace(self, dtype=None) if mod.attrs and QUANTIZED in mod.attrs else self
