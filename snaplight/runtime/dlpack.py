"""DLPack's names for element types."""

import struct

import numpy as np

_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}  # DLDataTypeCode, by numpy's kind
_OPAQUE, _BFLOAT = 3, 4  # which have no kind

_DATA_TYPE = struct.Struct("<BBH")  # code, bits and lanes
POINTER_TYPE = _DATA_TYPE.pack(_OPAQUE, 64, 1)


def data_type(dtype: str | np.dtype) -> bytes:
    """A DLDataType."""
    dtype = np.dtype(dtype)
    return _DATA_TYPE.pack(_BFLOAT if dtype.name == "bfloat16" else _CODES[dtype.kind], 8 * dtype.itemsize, 1)
