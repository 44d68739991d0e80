"""Moves bytes between the lanes of vectors that are in registers."""

from __future__ import annotations

from collections.abc import Sequence

from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.instructions import WORD_BYTES, Vector
from snaplight.schedule_rules.hexagon.hvx.program import Program


def zipped(program: Program, rows: Sequence[Vector], unit_bytes: int) -> list[Vector]:
    """The rows' first units, then their second units, and so on. The number of rows is a power of two."""
    if len(rows) == 1:
        return list(rows)
    pairs = zip(*(zipped(program, rows[first::2], unit_bytes) for first in (0, 1)), strict=True)
    shuffled = (hvx.call("vshuffvdd", odd, even, -unit_bytes, dtype=hvx.PAIR) for even, odd in pairs)
    return [half for pair in shuffled for half in hvx.halves(program.let(pair))]


def dealt(program: Program, vectors: Sequence[Vector], unit_bytes: int) -> list[Vector]:
    """The inverse of `zipped`."""
    if len(vectors) == 1:
        return list(vectors)
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    split = [program.let(hvx.call("vdealvdd", high, low, -unit_bytes, dtype=hvx.PAIR)) for low, high in pairs]
    even, odd = (dealt(program, [hvx.halves(pair)[n] for pair in split], unit_bytes) for n in (0, 1))
    return [row for pair in zip(even, odd, strict=True) for row in pair]


def widened(program: Program, vector: Vector, is_signed: bool) -> list[Vector]:
    """Bytes as four vectors of words, in order."""
    vectors = [vector]
    for size in "bh":
        name = f"vunpack{size}" if is_signed else f"vunpacku{size}"
        pairs = [program.let(hvx.call(name, one, dtype=hvx.PAIR)) for one in vectors]
        vectors = [half for pair in pairs for half in hvx.halves(pair)]
    return vectors


def transposed(program: Program, taps: list[Vector]) -> list[Vector]:
    """Each word of result `n` has byte `n` of that word of up to four taps, and then zeros."""

    def shuffled(size: str, low: Vector, high: Vector) -> list[Vector]:
        return hvx.halves(program.let(hvx.call(f"vshufoe{size}", high, low, dtype=hvx.PAIR)))

    zeros = [hvx.splat(0)] * 2
    a, b, c, d = [*taps, *zeros, *zeros][:WORD_BYTES]
    first, second = shuffled("b", a, b), shuffled("b", c, d) if len(taps) > 2 else zeros
    even, odd = (shuffled("h", first[n], second[n]) for n in (0, 1))
    return [even[0], odd[0], even[1], odd[1]]
