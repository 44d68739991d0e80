"""Quantises float32 with integer instructions on its bits, which every HVX has."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from snaplight.analysis.expressions import Expr, dtype_of
from snaplight.analysis.stages import Declined
from snaplight.hexagon import instructions as hvx
from snaplight.hexagon.instructions import Vector
from snaplight.schedule_rules.hexagon.hvx.program import Program

MANTISSA_BITS, EXPONENT_BIAS, INFINITY, SIGN = 23, 127, 0x7F800000, -(2**31)  # of a float32
ONE_BIT = 30  # where a mantissa's leading one goes, below an int32's sign
FRACTION_BITS = 20  # of a product as it is rounded
MOST_STEPS = 255  # a larger product is only known to be at least this


@dataclass(frozen=True, eq=False)
class Rounding:
    """`int32(min(max(value * factor, low), high) + rounder)`, in which the sum has no bits for a fraction."""

    value: Expr
    factor: Expr
    low: int
    high: int
    rounder: int

    @classmethod
    def of(cls, total: Expr) -> Rounding:
        """From what is cast to int32."""
        constants = []
        for kind in (tirx.Add, tirx.Min, tirx.Max):
            if not isinstance(total, kind) or not isinstance(total.b, tirx.FloatImm) or total.b.value % 1:
                raise Declined("it computes in float32")
            constants.append(int(total.b.value))
            total = total.a
        rounder, high, low = constants
        is_whole = rounder + low >= 2**MANTISSA_BITS and rounder + high < 2 ** (MANTISSA_BITS + 1)
        is_narrow = -MOST_STEPS <= low <= high <= MOST_STEPS
        if not (is_whole and is_narrow and rounder % 2 == 0 and isinstance(total, tirx.Mul | tirx.Div)):
            raise Declined("it computes in float32")
        factor = total.b if isinstance(total, tirx.Mul) else tirx.const(1, dtype_of(total)) / total.b
        return cls(total.a, factor, low, high, rounder)

    def words(self, program: Program, parts: list[Vector], factor: Expr) -> list[Vector]:
        """From vectors of the value's bits, and the factor as a scalar."""
        splat, bits = hvx.splat, program.let(tirx.reinterpret("int32", factor))
        multiplier, sign = program.let(splat(_mantissa(bits))), program.let(splat(bits & SIGN))
        # The high word of the mantissas' product has its one at bit `2 * ONE_BIT - 31`.
        unit = 2 * ONE_BIT - 31 - FRACTION_BITS + 2 * EXPONENT_BIAS - _exponent(bits)
        results = []
        for part in parts:
            mantissa = program.let(_mantissa(part))
            product = hvx.call(
                "vmpyowh.sacc", hvx.call("vmpyewuh", mantissa, multiplier), mantissa, multiplier
            )
            shift = tirx.max(tirx.min(splat(unit) - _exponent(part), splat(31)), splat(1))
            fixed = program.let(hvx.call("vasrwv", product, shift))
            odd = fixed >> splat(FRACTION_BITS) & splat(1)  # ties go to even
            steps = program.let((fixed + odd + splat(2 ** (FRACTION_BITS - 1) - 1)) >> splat(FRACTION_BITS))
            # As an unsigned number, a NaN also exceeds infinity. It goes to the lower bound.
            is_low = hvx.call("vgtuw", part ^ sign, splat(INFINITY), dtype=hvx.PREDICATE)
            signed = hvx.call("vmux", is_low, splat(0) - steps, steps)
            clamped = tirx.min(tirx.max(signed, splat(self.low)), splat(self.high))
            results.append(program.let(clamped + splat(self.rounder)))
        return results


def _mantissa(bits: Expr) -> Expr:
    return bits << _like(bits, ONE_BIT - MANTISSA_BITS) & _like(bits, 2**ONE_BIT - 1) | _like(
        bits, 2**ONE_BIT
    )


def _exponent(bits: Expr) -> Expr:
    return bits >> _like(bits, MANTISSA_BITS) & _like(bits, 0xFF)


def _like(bits: Expr, number: int) -> Expr | int:
    return hvx.splat(number) if hvx.is_vector(bits) else number
