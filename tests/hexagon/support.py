"""Runs functions and models as real Hexagon code in qemu.

    ran = run(func, a, b)        # arrays for the inputs, in order; a scheduled function passes through
    ran.outputs, ran.output      # every output, or the only one
    ran.packets                  # over all kernels and threads; `ran.kernels[i].packets` for one
    ran.assembly                 # for the chip, even where a scalar build ran (`ran.kernels[i].stand_in`)
    ran.tensors[i]               # the arguments of launch i, intermediates included

`func` is anything that `sl.compile` takes, or a compiled model. Memory starts dirty and 2 KiB-aligned.
`tables={"table": "storage"}` turns an input of 32-bit byte offsets (or `NULL`) into pointers into another
parameter. For a small VTCM, pass `target=sl.target("hexagon-v68", vtcm_capacity=65536)`.
The launcher refuses DMA inside a parallel loop, since TVM's queues are not thread-safe.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

import snaplight as sl
from snaplight.runtime.hexagon.emulator import Emulator
from snaplight.runtime.hexagon.image import NULL
from snaplight.targets import hexagon_of

__all__ = ["NULL", "Ran", "counting", "integers", "run"]


@dataclass(frozen=True)
class Ran:
    outputs: list
    kernels: list
    assembly: str
    tensors: list

    @property
    def output(self):
        (only,) = self.outputs
        return only

    @property
    def packets(self):
        return sum(kernel.packets for kernel in self.kernels)


def run(func, *arrays, target="hexagon-v68", tables=None):
    model = func if isinstance(func, sl.Model) else sl.compile(func, target=target)
    plan = model.plan
    memories = {port.name: port.memory for port in (*plan.inputs, *plan.outputs)}
    tables = {memories[table]: memories[storage] for table, storage in (tables or {}).items()}
    result = Emulator(plan, hexagon_of(model.target)).run(arrays, keep=True, tables=tables)
    kernels = [replace(one, packets=n) for one, n in zip(model.kernels, result.packets, strict=True)]
    return Ran(result.outputs, kernels, "\n".join(one.source for one in plan.kernels), result.tensors)


def integers(shape, dtype, seed=0):
    """Over the whole range of the dtype."""
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def counting(shape, dtype="int16"):
    """No zeros, so that padding stands out."""
    return (np.arange(np.prod(shape)) % np.iinfo(dtype).max + 1).astype(dtype).reshape(shape)
