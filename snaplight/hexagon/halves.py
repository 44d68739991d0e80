"""Two float16 values in one 32-bit word, which is how HVX multiplies them into a 32-bit lane."""

from __future__ import annotations

from tvm import tirx

from snaplight.analysis.expressions import Expr, dtype_of

HALF_BITS = 16


def word_of(first: Expr, second: Expr) -> Expr:
    low, high = (tirx.reinterpret("uint16", half).astype("uint32") for half in (first, second))
    return low | high << tirx.const(HALF_BITS, "uint32")


def half_of(word: Expr, which: int | Expr) -> Expr:
    """The low half for 0 and the high one for 1, of a word or of a vector of words."""
    lanes = dtype_of(word).removeprefix("uint32")
    if not isinstance(which, int):
        word = word >> (which * HALF_BITS).astype("uint32")
    elif which:
        word = word >> tirx.const(HALF_BITS, "uint32")
    return tirx.reinterpret(f"float16{lanes}", word.astype(f"uint16{lanes}"))


def pair_product(word: Expr, first: Expr, second: Expr) -> Expr:
    """The word's halves times two scalars, summed in float32. `qfloat.py` makes this one HVX multiply."""
    products = (
        half_of(word, n).astype("float32") * x.astype("float32") for n, x in enumerate((first, second))
    )
    return tirx.Add(*products)
