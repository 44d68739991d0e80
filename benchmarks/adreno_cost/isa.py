"""Reads ir3's disassembly into basic blocks: what each one costs, and what it does to the registers."""

from __future__ import annotations

import functools
import re
import struct
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from . import Unsupported
from .ir3 import Shader

# Sixteen bits of state: (file, index). Half registers overlay the full ones, so cells are the common unit.
# Files: "r" registers, "s" registers shared by a wave, "c" constants, "u" the uniform buffer, "p" predicates, "m" spill slots.
Cell = tuple[str, int]
FIRST_SHARED = 48 * 4
SPILL_REACH = 4096  # beyond this offset a spill's address no longer shows in the instruction
BRANCHES = ("br", "bany", "ball", "braa", "brao")
SPECIAL_FUNCTIONS = ("rcp", "rsq", "sqrt", "log2", "exp2", "sin", "cos", "hrsq", "hlog2", "hexp2")
FREE = ("shps", "shpe", "getone", "lock", "unlock", "fence", "resinfo")


class Event(NamedTuple):
    """Something that costs time: an issue slot (half, full, special, nop, barrier) or one work-item's memory request."""

    kind: str
    size: int = 0  # bytes
    image: int = -1


@dataclass(frozen=True)
class Operand:
    cells: tuple[Cell, ...] = ()
    constant: int = -1  # when there are no cells; -1 is unknown
    half: bool = False
    modifiers: str = ""


@dataclass(frozen=True)
class Assignment:
    """Several targets only for a parallel move. Without sources, the targets become unknown."""

    opcode: str
    targets: tuple[Operand, ...]
    sources: tuple[Operand, ...] = ()


@dataclass
class Block:
    events: Counter[Event] = field(default_factory=Counter)
    assignments: list[Assignment] = field(default_factory=list)
    condition: tuple[Operand, ...] = ()
    needs_all: bool = True  # of the condition's terms, to take the first successor
    successors: list[int] = field(default_factory=list)


def word(file: str, index: int) -> Operand:
    return Operand(((file, 2 * index), (file, 2 * index + 1)))


@functools.cache
def operand(text: str, step: int = 0) -> Operand:
    """Parses an operand, `step` components further on."""
    modifiers = "".join(re.findall(r"\((?:abs|neg|absneg|not)\)|!", text))
    text = re.sub(r"\((?:abs|neg|absneg|not|last|r|even|pos_infinity|neg_infinity)\)|!", "", text).strip()
    if found := re.fullmatch(r"(h?)([rcp])(\d+)\.([xyzw])", text):
        half, file, index = bool(found[1]), found[2], int(found[3]) * 4 + "xyzw".index(found[4]) + step
        if file == "r" and index >= FIRST_SHARED:
            file, index = "s", index - FIRST_SHARED
        if half or file == "p":
            return Operand(((file, 2 * index if file == "c" else index),), half=True, modifiers=modifiers)
        return replace(word(file, index), modifiers=modifiers)
    half, text = text.startswith("h"), text.lstrip("h").strip("()")
    if re.fullmatch(r"-?\d+|0x[0-9a-f]+", text):
        return Operand((), int(text, 0) & (0xFFFF if half else 0xFFFFFFFF), half, modifiers)
    if re.fullmatch(r"-?\d+\.\d+", text) and not half:
        return Operand((), int.from_bytes(struct.pack("<f", float(text)), "little"), half, modifiers)
    return Operand()


def initial_moves(assembly: str) -> list[Assignment]:
    """How the header says constants are filled, and where the work-item's ids (file "i") arrive."""
    moves = []
    for start, values in re.findall(r"^@const\((c\d+\.x)\)\s*(.*)", assembly, re.M):
        moves += [(operand(start, i), operand(value)) for i, value in enumerate(values.split(","))]
    for start, begin, end in re.findall(
        r"; +block: +0\n; +offset: +(c\d+\.x)\n; +size:.*\((\d+)b -> (\d+)b\)", assembly
    ):
        moves += [
            (operand(start, i), word("u", at // 4)) for i, at in enumerate(range(int(begin), int(end), 4))
        ]
    for start, name in re.findall(
        r"(r\d+\.[xyzw]) \(SYSTEM_VALUE_(LOCAL_INVOCATION_ID|WORKGROUP_ID) ", assembly
    ):
        moves += [(operand(start, i), word("i", i + 3 * (name == "WORKGROUP_ID"))) for i in range(3)]
    return [Assignment("mov", (target,), (source,)) for target, source in moves]


def memory(block: Block, opcode: str, operands: list[str], shader: Shader) -> None:
    """Adds a memory instruction to the block."""
    name, *suffixes = opcode.split(".")
    if name == "isam":
        type_, mask, first = re.match(r"\((\w+)\)\((\w+)\)(.*)", operands[0]).groups()
        image = shader.texture_images[int(operands[-1].removeprefix("t#"))]
        block.events[Event("texel", int(type_[1:]) // 2, image)] += 1
        block.assignments.append(Assignment(name, tuple(operand(first, "xyzw".index(x)) for x in mask)))
    elif name in ("ldib", "stib"):
        count, resource, typed = int(suffixes[4]), int(operands[-1]), suffixes[1] == "typed"
        size = count * (
            1 if typed and not resource else int(suffixes[3][1:]) // 8
        )  # buffers are typed only for bytes
        kinds = ("texel", "image_store") if resource else ("load", "store")
        block.events[Event(kinds[name == "stib"], size, resource - 1)] += 1
        if name == "ldib":
            block.assignments.append(Assignment(name, tuple(operand(operands[0], i) for i in range(count))))
    else:
        storing, count, size = name[0] == "s", int(operands[2]), int(suffixes[0][1:]) // 8
        block.events[
            Event(
                ("local" if name[2] == "l" else "private") + ("_store" if storing else "_load"), count * size
            )
        ] += 1
        register, address = (
            "h" * (size < 4) + operands[storing].replace("(last)", "").lstrip("h"),
            operands[not storing],
        )
        offset = int((re.findall(r"\+(\d+)\]", address) or [0])[0])
        spill = name[2] == "p" and shader.array_bytes <= offset and shader.private_bytes <= SPILL_REACH
        for i in range(count):
            at = (offset + i * size) // 2
            slot = (
                Operand(tuple(("m", at + k) for k in range(max(size // 2, 1))), half=size < 4)
                if spill
                else Operand()
            )
            if spill or not storing:
                target, source = (slot, operand(register, i)) if storing else (operand(register, i), slot)
                block.assignments.append(Assignment("mov", (target,), (source,)))


def compute(block: Block, opcode: str, operands: list[str], repeats: int, const_base: int) -> None:
    """Adds an instruction that works on registers and constants to the block."""
    name = opcode.split(".")[0]
    if "<" in operands[0] or name in ("gat", "sct"):
        raise Unsupported(f"the ir3 instruction {opcode} {operands[0]}")
    half = operand(operands[0]).half and (operands[0][0] != "p" or operand(operands[1]).half)
    block.events[Event("special" if name in SPECIAL_FUNCTIONS else "half" if half else "full")] += repeats
    if name == "stc":
        at = const_base * ("a1.x" in operands[0]) + int((re.findall(r"(\d+)\]", operands[0]) or [0])[0])
        block.assignments += [
            Assignment("mov", (word("c", at + i),), (operand(operands[1], i),))
            for i in range(int(operands[2]))
        ]
    elif found := re.fullmatch(r"ldc(?:\.u)?\.offset(\d)\.(\d)\.imm", opcode):
        for i in range(int(found[2])):
            source = (
                word("u", 4 * int(operands[1]) + int(found[1]) + i) if operands[1].isdigit() else Operand()
            )
            block.assignments.append(Assignment("mov", (operand(operands[0], i),), (source,)))
    elif name == "swz":
        block.assignments.append(
            Assignment("mov", tuple(map(operand, operands[:2])), tuple(map(operand, operands[2:])))
        )
    elif name != "alias":  # an alias names a texture coordinate and writes no register
        for i in range(repeats):
            sources = tuple(operand(x, i * ("(r)" in x)) for x in operands[1:])
            block.assignments.append(Assignment(opcode, (operand(operands[0], i),), sources))


def parse(shader: Shader) -> list[Block]:
    """The blocks in program order; the last one ends the kernel."""
    blocks = [Block(assignments=initial_moves(shader.assembly))]
    labels: dict[str, int] = {}
    jumps: list[tuple[Block, str]] = []
    predicated, const_base = 0, 0

    def start_block(falls_through: bool = True, label: str = "") -> None:
        blocks[-1].successors += [len(blocks)] * falls_through
        labels[label] = len(blocks)
        blocks.append(Block())

    for line in shader.assembly.splitlines()[1:]:
        if not line or line[0] in ";@":
            continue
        if found := re.fullmatch(r"(l\d+):", line):
            start_block(label=found[1])
            continue
        if not (found := re.fullmatch(r"((?:\(\w+\)\s*)*)([a-z][\w.]*)\s*(.*)", line.strip())):
            raise Unsupported(f"the disassembly line {line!r}")
        flags, opcode, operands = found[1], found[2], [x.strip() for x in found[3].split(",")]
        name, block = opcode.split(".")[0], blocks[-1]
        repeats, nops = (int((re.findall(rf"\({flag}(\d)\)", flags) or [0])[0]) for flag in ("rpt", "nop"))
        block.events[Event("nop")] += nops + (name == "nop") * (1 + repeats)
        if name == "end":
            break
        if name == "shpe":  # the preamble runs once per launch, so it is evaluated but not charged
            for earlier in blocks:
                earlier.events.clear()
        elif name in BRANCHES or name == "jump":
            block.events[Event("full")] += 1
            block.condition, block.needs_all = tuple(map(operand, operands[:-1])), name != "brao"
            jumps.append((block, operands[-1][1:]))
            start_block(falls_through=name != "jump")
        elif name in ("predt", "predf", "prede"):  # an if, perhaps an else, and their end
            block.events[Event("full")] += 1
            is_else = name != "prede" and predicated and f"pred{predicated}" not in labels
            opened = f"pred{predicated}"
            if name != "prede":
                predicated += 1
                block.condition = () if is_else else (operand("!p0.x" if name == "predt" else "p0.x"),)
                jumps.append((block, f"pred{predicated}"))
            start_block(falls_through=not is_else, label=opened if is_else or name == "prede" else "")
        elif name == "bar":
            block.events[Event("barrier")] += 1
        elif name == "mova1":
            const_base = operand(operands[1]).constant
        elif name in ("isam", "ldib", "stib", "ldl", "stl", "ldp", "stp"):
            block.events[Event("full")] += 1
            memory(block, opcode, operands, shader)
        elif name in ("ldg", "stg", "sam", "atomic") or (not operands[0] and name not in (*FREE, "nop")):
            raise Unsupported(f"the ir3 instruction {opcode}")
        elif name not in (*FREE, "nop") and not re.fullmatch(r"ldc\.\d+\.k\.imm", opcode):
            compute(block, opcode, operands, 1 + repeats, const_base)
    for block, label in jumps:
        block.successors.insert(0, labels[label])
    return blocks
