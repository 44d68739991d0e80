"""What Relax's types and constants say of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import ir, relax, tirx


def dimensions_of(ty: ir.Type) -> Sequence[ir.Expr]:
    """Of a tensor's type or a shape's, if it states them."""
    return getattr(getattr(ty, "shape", ty), "values", None) or ()


def tensor_dtype(ty: relax.TensorType) -> str:
    return str(ty.dtype.dtype if isinstance(ty.dtype, ir.PrimType) else ty.dtype)


def static_shape(ty: ir.Type) -> list[int] | None:
    """None unless it is a tensor's type, and every extent is known."""
    shape = getattr(ty, "shape", None)
    if not isinstance(shape, relax.ShapeExpr) or not all(isinstance(n, tirx.IntImm) for n in shape.values):
        return None
    return [extent.value for extent in shape.values]


def array_of(constant: ir.GenericConst) -> np.ndarray:
    """A view, not a copy."""
    return np.from_dlpack(constant.value)
