"""What ir3's integer instructions compute, for many work-items at once.

A value is an unsigned bit pattern, as a Python int or an int64 array over work-items. Negative means unknown.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .isa import Assignment, Cell, Operand

Bits = Any
UNKNOWN = -1
TESTS = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": operator.eq,
    "ne": operator.ne,
}


def signed(x: Bits, bits: int) -> Bits:
    return (x & (1 << bits) - 1) - ((x & 1 << bits - 1) << 1)


def to_float(x: Bits) -> Any:
    return np.asarray(x).astype(np.uint32).view(np.float32)


def from_float(x: Any) -> Bits:
    return np.asarray(x, np.float32).view(np.uint32).astype(np.int64)


INTEGER: dict[str, Callable[..., Bits]] = {
    "mov": lambda a: a,
    "absneg": lambda a: a,
    "not": operator.inv,
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": np.minimum,
    "max": np.maximum,
    "shl": lambda a, n: a << (n & 31),
    "shr": lambda a, n: a >> (n & 31),
    "ashr": lambda a, n: a >> (n & 31),
    "shlm": lambda n, a, b: a << (n & 31) & b,
    "shrm": lambda n, a, b: a >> (n & 31) & b,
    "shlg": lambda n, a, b: a << (n & 31) | b,
    "shrg": lambda n, a, b: a >> (n & 31) | b,
    "andg": lambda a, b, c: a & b | c,
    "sad": lambda a, b, c: a + b + c,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "mull": lambda a, b: (a & 0xFFFF) * (b & 0xFFFF),
    "madsh": lambda a, b, c: ((a & 0xFFFF) * (b >> 16) << 16) + c,
}
# Integer division by a run-time value goes through these.
REAL: dict[str, Callable[..., Any]] = {
    "absneg": lambda a: a,
    "add": operator.add,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "rcp": np.reciprocal,
    "min": np.minimum,
    "max": np.maximum,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
}


def read(state: dict[Cell, Bits], source: Operand) -> Bits:
    if not source.cells:
        return source.constant
    low = state.get(source.cells[0], UNKNOWN)
    return low if len(source.cells) == 1 else low | state.get(source.cells[1], UNKNOWN) << 16


def modified(x: Any, source: Operand, bitwise: bool = False) -> Any:
    x = abs(x) if "abs" in source.modifiers else x
    return x if "neg" not in source.modifiers and "not" not in source.modifiers else ~x if bitwise else -x


def convert(types: str, x: Bits) -> Bits | None:
    source, target = re.findall(r"[fsu]\d+", types)
    if "f16" in (source, target):
        return None
    if source == "f32":
        return to_float(x).astype(np.int64)
    x = (
        signed(x, int(source[1:])) if source[0] == "s" or source == "u8" else x
    )  # the hardware sign-extends bytes
    return from_float(x) if target == "f32" else x


def apply(opcode: str, sources: tuple[Operand, ...], values: list[Bits]) -> Bits | None:
    """The result as if every source were known; None for an instruction that is not modelled."""
    name, kind, test = ([*opcode.split("."), "", ""])[:3]
    if name == "mov":
        return None if kind == "f16f16" and not sources[0].cells else values[0]
    if name == "cov":
        return convert(kind, values[0])
    if kind.startswith("f") or name == "rcp":
        if any(x.half for x in sources):
            return None
        reals = [modified(to_float(x), source) for x, source in zip(values, sources, strict=False)]
        return (
            TESTS[test](*reals) * 1
            if name == "cmps"
            else from_float(REAL[name](*reals))
            if name in REAL
            else None
        )
    if kind.startswith("s") or name == "ashr":
        values = [signed(x, 16 if source.half else 32) for x, source in zip(values, sources, strict=False)]
    if kind.endswith("24"):
        values[:2] = [signed(x, 24) if kind[0] == "s" else x & 0xFFFFFF for x in values[:2]]
    values = [modified(x, source, kind in ("b", "")) for x, source in zip(values, sources, strict=False)]
    return TESTS[test](*values) * 1 if name == "cmps" else INTEGER[name](*values) if name in INTEGER else None


def results(state: dict[Cell, Bits], assignment: Assignment) -> list[Bits]:
    """One value for each of the assignment's targets."""
    values = [read(state, source) for source in assignment.sources]
    if not values or len(assignment.targets) > 1:
        return values or [UNKNOWN] * len(assignment.targets)
    if assignment.opcode.startswith("sel.b"):
        return [np.where(values[1] != 0, values[0], values[2]) | values[1] >> 63]
    unknown = functools.reduce(operator.or_, values) >> 63
    with np.errstate(all="ignore"):
        result = apply(assignment.opcode, assignment.sources, values)
    return [UNKNOWN if result is None else result & 0xFFFFFFFF | unknown]
