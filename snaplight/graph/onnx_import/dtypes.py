"""The element types that kernels have, and what becomes of constants of the others."""

import numpy as np

DTYPES = (  # those that OpenCL C has
    *("bool", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)
# Their results do not depend on how wide their inputs' types are.
WIDENING = ("Cast", "DequantizeLinear", "com.microsoft.GatherBlockQuantized")


def check_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"the element type {'string' if dtype == 'object' else dtype} is not supported")


def widened(array: np.ndarray) -> np.ndarray:
    """A narrow type such as int4 or bfloat16, as one that holds all its values."""
    name = array.dtype.name
    if name.startswith(("int", "uint")):
        return array.astype("uint8" if name.startswith("u") else "int8")
    return array.astype("float32") if "float" in name else array
