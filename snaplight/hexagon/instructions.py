"""HVX instructions as LLVM intrinsic calls. A vector of any element type is passed as 32 int32 words.

The sizes and meanings are those of the Hexagon V66 HVX Programmer's Reference Manual.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tvm import tirx

from snaplight.analysis.expressions import Expr, cast, dtype_of, index
from snaplight.targets import HVX_BYTES

Vector: TypeAlias = Expr

VECTOR_BYTES = HVX_BYTES
WORD_BYTES = 4  # and so the products that `vrmpy` sums into each word
WORDS = VECTOR_BYTES // WORD_BYTES
VECTOR, PAIR = f"int32x{WORDS}", f"int32x{2 * WORDS}"
PREDICATE = f"boolx{VECTOR_BYTES}"
ONES = 0x01010101


def call(name: str, *operands: Expr | int, dtype: str = VECTOR) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.hexagon.V6.{name}.128B", *map(index, operands))


def halves(pair: Expr) -> list[Vector]:
    return [call("lo", pair), call("hi", pair)]


def viewed(vector: Vector, dtype: str) -> Expr:
    """The same bits as elements of `dtype`."""
    wanted = f"{dtype}x{VECTOR_BYTES * 8 // int(dtype.partition('int')[2])}"
    return vector if dtype_of(vector) == wanted else tirx.reinterpret(wanted, vector)


def lanewise(combine: Callable[[Expr, Expr], Expr], dtype: str, a: Vector, b: Vector) -> Vector:
    return viewed(combine(viewed(a, dtype), viewed(b, dtype)), "int32")


def is_vector(value: Expr) -> bool:
    return "x" in dtype_of(value)


def splat(value: Expr | int) -> Vector:
    value = index(value)
    return value if is_vector(value) else tirx.Broadcast(cast(value, "int32"), WORDS)


def splat_bytes(value: Expr | int) -> Vector:
    return splat(
        (cast(index(value), "int32") & 0xFF) * ONES if not isinstance(value, int) else word([value] * 4)
    )


def word(parts: Sequence[int]) -> int:
    """Bytes as a scalar register holds them, the first lowest."""
    return int.from_bytes(bytes(part & 0xFF for part in parts), "little", signed=True)


def flipped(vector: Vector) -> Vector:
    """Signed bytes plus 128, as unsigned ones."""
    return vector ^ splat_bytes(0x80)


def first_lanes(count: int, lanes: int) -> Expr:
    """The mask of a partial load or store."""
    return tirx.Ramp(index(0), index(1), lanes) < tirx.Broadcast(index(count), lanes)


def keep_first(count: int, vector: Vector, others: Vector) -> Vector:
    if count >= VECTOR_BYTES:
        return vector
    return call("vmux", call("pred.scalar2", count, dtype=PREDICATE), vector, others)


def dot(total: Vector, unsigned: Vector, other: Expr | int, is_signed: bool) -> Vector:
    """Each word of `total` plus four byte products. With a scalar as `other`, two of these fit a packet."""
    name = ("vrmpybus" if is_signed else "vrmpyub") + ("v" if is_vector(index(other)) else "")
    return call(f"{name}.acc", total, unsigned, other)
