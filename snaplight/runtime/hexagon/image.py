"""The memory that the emulator maps: the launches, their arguments, then every tensor."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from snaplight.errors import DeviceError, InputError
from snaplight.runtime.dlpack import data_type
from snaplight.runtime.plan import HexagonKernel, LaunchPlan
from snaplight.runtime.sharing import Arena, round_up
from snaplight.targets import Hexagon

BASE = 0x6000_0000  # the image's address: above qemu's stack, and known before the run
MOST_BYTES = 0x7000_0000  # a file offset has to fit a signed word
PAGE = 1 << 16  # bytes, in qemu's Hexagon
ALIGNMENT = 2048  # bytes; kHexagonAllocAlignment in TVM's runtime
DIRT = 0xFD  # in each byte that nothing wrote: NaN as float16, and -4e37 as float32
NULL = 0xFFFF_FFFF  # the entry of a pointer table that becomes a null pointer

_JOB = struct.Struct("<5I")  # as in harness.c
_LAUNCH = struct.Struct("<4I")
_TENSOR = struct.Struct("<Iiii4sII4xQ")  # DLTensor
_ANY = struct.Struct("<i4xQ")  # TVMFFIAny
_HEXAGON_DEVICE, _TENSOR_POINTER = 16, 7  # kDLHexagon, kTVMFFIDLTensorPtr


class Image:
    """Where everything lies. With `share`, tensors that are never alive together overlap."""

    def __init__(self, plan: LaunchPlan, chip: Hexagon, entries: Sequence[int], share: bool) -> None:
        self._plan = plan
        arena = Arena.of(plan) if share else Arena({}, 0)
        self.offsets: dict[int, int] = {}
        # The head is as long wherever the tensors lie.
        start = round_up(len(self._head(chip, entries)), ALIGNMENT) + ALIGNMENT
        self.offsets = {number: start + offset for number, offset in arena.offsets.items()}
        self._own = [number for number in range(len(plan.memories)) if number not in arena.offsets]
        end = start + arena.nbytes
        for number in self._own:
            self.offsets[number] = round_up(end, ALIGNMENT)
            end = self.offsets[number] + plan.memories[number].nbytes + ALIGNMENT
        self.nbytes = round_up(end + ALIGNMENT, PAGE)
        if self.nbytes > MOST_BYTES:
            raise DeviceError(f"the model needs {self.nbytes} bytes, but the emulator has {MOST_BYTES}")
        self._start = self._head(chip, entries)

    def fill(self, data: np.ndarray, contents: Mapping[int, np.ndarray], tables: Mapping[int, int]) -> None:
        data[:] = DIRT
        data[: len(self._start)] = np.frombuffer(self._start, np.uint8)
        for number, array in contents.items():
            self._bytes(data, number)[:] = np.frombuffer(array.tobytes(), np.uint8)
        for table, storage in tables.items():
            entries = self._bytes(data, table).view("<u4")
            if (entries[entries != NULL] >= self._plan.memories[storage].nbytes).any():
                raise InputError("a pointer table has an offset outside its storage")
            entries[:] = np.where(entries == NULL, 0, entries + BASE + self.offsets[storage])

    def read(self, data: np.ndarray, number: int, shape: Sequence[int], dtype: str) -> np.ndarray:
        return np.array(self._bytes(data, number).view(dtype)[: math.prod(shape)]).reshape(shape)

    def packets(self, data: np.ndarray) -> list[int]:
        """Of each launch that finished."""
        *_, finished = _JOB.unpack_from(data.data)
        return [_LAUNCH.unpack_from(data.data, _JOB.size + n * _LAUNCH.size)[-1] for n in range(finished)]

    def overrun(self, data: np.ndarray) -> int | None:
        """A memory whose following bytes were written. Those that overlap others cannot tell."""
        for number in self._own:
            end = self.offsets[number] + self._plan.memories[number].nbytes
            if (data[end : end + ALIGNMENT] != DIRT).any():
                return number
        return None

    def _bytes(self, data: np.ndarray, number: int) -> np.ndarray:
        return data[self.offsets[number] :][: self._plan.memories[number].nbytes]

    def _head(self, chip: Hexagon, entries: Sequence[int]) -> bytes:
        launches = self._plan.launches
        head = bytearray(round_up(_JOB.size + _LAUNCH.size * len(launches), 8))

        def add(record: bytes) -> int:
            head.extend(record)
            return BASE + len(head) - len(record)

        def tensor(number: int, shape: Sequence[int], dtype: str) -> bytes:
            where = BASE + self.offsets.get(number, 0), _HEXAGON_DEVICE, 0
            extents = add(np.array(shape, "<i8").tobytes())
            return _ANY.pack(
                _TENSOR_POINTER, add(_TENSOR.pack(*where, len(shape), data_type(dtype), extents, 0, 0))
            )

        _JOB.pack_into(head, 0, DIRT, chip.threads, chip.vtcm_bytes, len(launches), 0)
        for position, launch in enumerate(launches):
            kernel = cast(HexagonKernel, self._plan.kernels[launch.kernel])
            arguments = [
                tensor(cast(int, number), shape, dtype)
                for number, (shape, dtype) in zip(launch.arguments, kernel.params, strict=True)
            ]
            fields = entries[launch.kernel], add(b"".join(arguments)), len(arguments), 0
            _LAUNCH.pack_into(head, _JOB.size + position * _LAUNCH.size, *fields)
        return bytes(head)
