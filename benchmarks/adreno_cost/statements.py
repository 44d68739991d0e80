"""LLVM's instructions in NIR, apart from control flow."""

from __future__ import annotations

import re

from . import Unsupported
from .calls import call
from .llvm import shape, split, typed
from .nir import Builder, Def, Value
from .scope import Scope

# fmt: off
ARITHMETIC = {
    "add": "iadd", "sub": "isub", "mul": "imul", "sdiv": "idiv", "udiv": "udiv", "srem": "irem",
    "urem": "umod", "shl": "ishl", "lshr": "ushr", "ashr": "ishr", "and": "iand", "or": "ior", "xor": "ixor",
    "fadd": "fadd", "fsub": "fsub", "fmul": "fmul", "fdiv": "fdiv", "fneg": "fneg",
}
CASTS = {
    "trunc": "u2u", "zext": "u2u", "sext": "i2i", "fpext": "f2f", "fptrunc": "f2f", "sitofp": "i2f",
    "uitofp": "u2f", "fptosi": "f2i", "fptoui": "f2u", "ptrtoint": "u2u", "inttoptr": "u2u",
}
# fmt: on
NEGATED = {"ueq": "one", "une": "oeq", "ult": "oge", "ule": "ogt", "ugt": "ole", "uge": "olt", "uno": "ord"}
SWAPPED = {"gt": "lt", "le": "ge"}  # NIR has only one of each pair


def statement(scope: Scope, opcode: str, text: str) -> Value:
    """The result, which is empty for an instruction that has none."""
    operands = split(text)
    match opcode:
        case "call":
            return call(scope, text)
        case _ if opcode in ARITHMETIC:
            return _arithmetic(scope, opcode, operands)
        case _ if opcode in CASTS or opcode == "bitcast":
            return _cast(scope, opcode, text)
        case "icmp" | "fcmp":
            predicate, left = operands[0].split(" ", 1)
            pairs = zip(*_alike(scope, left, operands[1]), strict=True)
            return [_compare(scope.nir, opcode, predicate, x, y) for x, y in pairs]
        case "select":
            condition, chosen, other = map(scope.value, operands)
            rows = zip(condition * (len(chosen) // len(condition)), chosen, other, strict=True)
            return [scope.nir.alu("bcsel", *row) for row in rows]
        case "freeze":
            return scope.value(text)
        case "extractelement":
            return [_extract(scope, *operands)]
        case "insertelement":
            return _insert(scope, *operands)
        case "shufflevector":
            return _shuffle(scope, *operands)
        case "getelementptr":
            return scope.address(operands)
        case "load":
            return scope.access(operands[1], *shape(operands[0]), _alignment(operands[2]))
        case "store":
            data = scope.value(operands[0])
            return scope.access(operands[1], *shape(typed(operands[0]).type), _alignment(operands[2]), data)
        case "alloca":  # an array that LLVM could not keep in registers
            return scope.allocate_private(operands[0])
    raise Unsupported(f"the instruction {opcode} {text[:60]}")


def _alignment(text: str) -> int:
    return int(text.removeprefix("align "))


def _alike(scope: Scope, first: str, *others: str) -> list[Value]:
    """The values of operands of which only the first states the type."""
    return [scope.value(first), *(scope.value(f"{typed(first).type} {other}") for other in others)]


def _arithmetic(scope: Scope, opcode: str, operands: list[str]) -> Value:
    values = _alike(scope, *operands)
    if opcode in ("shl", "lshr", "ashr"):
        values[1] = [scope.nir.convert("u2u", x, 32) for x in values[1]]
    return [scope.nir.alu(ARITHMETIC[opcode], *row) for row in zip(*values, strict=True)]


def _cast(scope: Scope, opcode: str, text: str) -> Value:
    source, type_ = text.rsplit(" to ", 1)
    value, bits = scope.value(source), shape(type_)[1]
    if opcode == "bitcast":
        return scope.bitcast(value, bits)
    return [scope.nir.convert(CASTS[opcode], x, bits) for x in value]


def _compare(nir: Builder, opcode: str, predicate: str, x: Def, y: Def) -> Def:
    op = nir.alu
    if opcode == "icmp":
        kind = "u" if predicate[0] == "u" else "i"
    elif predicate in NEGATED:
        return op("inot", _compare(nir, opcode, NEGATED[predicate], x, y))
    elif predicate == "one":
        return op("ior", op("flt", x, y), op("flt", y, x))
    elif predicate == "ord":
        return op("iand", op("feq", x, x), op("feq", y, y))
    else:
        kind = "f"
    test = predicate[-2:]
    return op(kind + SWAPPED[test], y, x) if test in SWAPPED else op(kind + test, x, y)


def _extract(scope: Scope, vector: str, index: str) -> Def:
    op, components, position = scope.nir.alu, scope.value(vector), scope.scalar(index)
    if typed(index).text.isdigit():
        return components[int(typed(index).text)]
    result = components[0]
    for i, component in enumerate(components[1:], 1):
        result = op("bcsel", op("ieq", position, i), component, result)
    return result


def _insert(scope: Scope, vector: str, element: str, index: str) -> Value:
    op, components, position = scope.nir.alu, scope.value(vector), scope.scalar(index)
    new = scope.scalar(element)
    if typed(index).text.isdigit():
        return [new if i == int(typed(index).text) else old for i, old in enumerate(components)]
    return [op("bcsel", op("ieq", position, i), new, old) for i, old in enumerate(components)]


def _shuffle(scope: Scope, first: str, second: str, mask: str) -> Value:
    both = scope.value(first) + scope.value(second)
    type_, text = typed(mask)
    picks = [int(pick) if pick.isdigit() else 0 for pick in re.findall(r"i32 (\w+)", text)] or [0]
    return [both[pick] for pick in picks * (shape(type_)[0] // len(picks))]
