"""One LLVM kernel to one NIR shader. The result is compiled to be counted, never run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from . import Unsupported
from .launch import Variant
from .llvm import Function, Statement, shape, split, typed
from .nir import Builder, Value
from .scope import Scope
from .statements import statement


def translate(compiler: Any, function: Function, variant: Variant) -> Any:
    nir, code = Builder(compiler), function.blocks
    scope, order = Scope(nir, function, variant), _reverse_post_order(code)
    # Phis go through NIR's registers, one for each component.
    registers = {phi.result: _declare(nir, phi) for label in order for phi in _phis(code[label])}
    blocks = {label: nir.new_block() for label in order}
    nir.jump(blocks[order[0]])
    for label in order:
        *body, last = code[label]
        nir.enter(blocks[label])
        for result, opcode, operands in body:
            if opcode == "phi":
                bits = shape(typed(operands).type)[1]
                scope.values[result] = [nir.intrinsic("load_reg", [x], 1, bits)[0] for x in registers[result]]
            else:
                scope.values[result] = statement(scope, opcode, operands)
        for phi in (phi for successor in _successors(last) for phi in _phis(code[successor])):
            for register, x in zip(registers[phi.result], scope.value(_incoming(phi, label)), strict=True):
                nir.intrinsic("store_reg", [x, register], stored=1, write_mask=1)
        _leave(scope, last, [blocks[successor] for successor in _successors(last)])
    return nir.finish()


def _successors(terminator: Statement) -> list[str]:
    return re.findall(r"label %([\w.]+)", terminator.operands)


def _reverse_post_order(code: dict[str, list[Statement]]) -> list[str]:
    """The reachable blocks, with definitions before their uses."""
    order: list[str] = []
    seen: set[str] = set()

    def visit(label: str) -> None:
        if label not in seen:
            seen.add(label)
            for successor in _successors(code[label][-1]):
                visit(successor)
            order.append(label)

    visit(next(iter(code)))
    return order[::-1]


def _phis(block: list[Statement]) -> Iterator[Statement]:
    return (line for line in block if line.opcode == "phi")


def _declare(nir: Builder, phi: Statement) -> Value:
    components, bits = shape(typed(phi.operands).type)
    options = {"num_components": 1, "bit_size": bits, "divergent": 1}
    return [nir.intrinsic("decl_reg", (), 1, **options)[0] for _ in range(components)]


def _incoming(phi: Statement, label: str) -> str:
    """The operand that the phi takes when control comes from this block."""
    type_, edges = typed(phi.operands)
    pairs = (split(edge[1:-1]) for edge in split(edges))
    return next(f"{type_} {value}" for value, origin in pairs if origin == f"%{label}")


def _leave(scope: Scope, terminator: Statement, targets: list[Any]) -> None:
    nir, (_, opcode, text) = scope.nir, terminator
    if opcode in ("ret", "unreachable"):
        nir.jump()
    elif opcode == "br" and len(targets) == 2:
        nir.jump(targets[0], scope.scalar(split(text)[0]), targets[1])
    elif opcode == "br":
        nir.jump(targets[0])
    elif opcode == "switch":
        cases = re.findall(r"i\d+ (-?\d+), label", text[text.index("[") :])
        for case, target in zip(cases, targets[1:], strict=False):
            otherwise = nir.new_block()
            nir.jump(target, nir.alu("ieq", scope.scalar(split(text)[0]), int(case)), otherwise)
            nir.enter(otherwise)
        nir.jump(targets[0])
    else:
        raise Unsupported(f"the instruction {opcode}")
