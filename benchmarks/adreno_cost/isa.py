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
# Files: "r" registers, "s" registers shared by a wave, "c" constants, "u" the uniform buffer,
# "p" predicates, "m" spill slots.
Cell = tuple[str, int]
NO_IMAGE = -1
FIRST_SHARED = 48 * 4
SPILL_REACH = 4096  # beyond this offset a spill's address no longer shows in the instruction
BRANCHES = ("br", "bany", "ball", "braa", "brao")
SPECIAL_FUNCTIONS = ("rcp", "rsq", "sqrt", "log2", "exp2", "sin", "cos", "hrsq", "hlog2", "hexp2")
INSTRUCTION = re.compile(r"((?:\(\w+\)\s*)*)([a-z][\w.]*)\s*(.*)")  # flags, opcode, operands
FREE = ("shps", "shpe", "getone", "lock", "unlock", "fence", "resinfo")


class Event(NamedTuple):
    """An issue slot (half, full, special, nop, barrier), or one work-item's memory request."""

    kind: str
    size: int = 0  # bytes
    image: int = NO_IMAGE  # which of the kernel's images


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


def _number(pattern: str, text: str) -> int:
    """The number that the pattern's group matches, or zero."""
    found = re.search(pattern, text)
    return int(found[1]) if found else 0


class _Parser:
    """Adds one line after another to the last block."""

    def __init__(self, shader: Shader) -> None:
        self.shader = shader
        self.blocks = [Block(assignments=initial_moves(shader.assembly))]
        self.labels: dict[str, int] = {}
        self.jumps: list[tuple[Block, str]] = []
        self.predicated_regions = 0
        self.constant_base = 0  # the address register a1.x

    @property
    def block(self) -> Block:
        return self.blocks[-1]

    def start_block(self, falls_through: bool = True, label: str = "") -> None:
        if falls_through:
            self.block.successors.append(len(self.blocks))
        self.labels[label] = len(self.blocks)
        self.blocks.append(Block())

    def instruction(self, flags: str, opcode: str, operands: list[str]) -> None:
        name, events = opcode.split(".")[0], self.block.events
        issues = 1 + _number(r"\(rpt(\d)\)", flags)
        events[Event("nop")] += _number(r"\(nop(\d)\)", flags) + (issues if name == "nop" else 0)
        if name == "shpe":  # the preamble runs once per launch, so it is evaluated but not charged
            for earlier in self.blocks:
                earlier.events.clear()
        elif name in (*BRANCHES, "jump"):
            events[Event("full")] += 1
            self.branch(name, operands)
        elif name in ("predt", "predf", "prede"):
            events[Event("full")] += 1
            self.predicate(name)
        elif name == "bar":
            events[Event("barrier")] += 1
        elif name == "mova1":
            self.constant_base = operand(operands[1]).constant
        elif name in ("isam", "ldib", "stib", "ldl", "stl", "ldp", "stp"):
            events[Event("full")] += 1
            access = self.sample if name == "isam" else self.resource if name.endswith("ib") else self.scratch
            access(opcode, operands)
        elif name in (*FREE, "nop", "end"):
            pass
        elif name in ("ldg", "stg", "sam", "atomic") or not operands[0]:
            raise Unsupported(f"the ir3 instruction {opcode}")
        elif not re.fullmatch(r"ldc\.\d+\.k\.imm", opcode):
            self.compute(opcode, operands, issues)

    def branch(self, name: str, operands: list[str]) -> None:
        *terms, target = operands
        self.block.condition, self.block.needs_all = tuple(map(operand, terms)), name != "brao"
        self.jumps.append((self.block, target.removeprefix("#")))
        self.start_block(falls_through=name != "jump")

    def predicate(self, name: str) -> None:
        """predt or predf starts an if, or the else of an open one, and prede ends either."""
        opened = f"pred{self.predicated_regions}"
        if name == "prede":
            self.start_block(label=opened)
            return
        is_else = self.predicated_regions > 0 and opened not in self.labels
        self.predicated_regions += 1
        self.block.condition = () if is_else else (operand("!p0.x" if name == "predt" else "p0.x"),)
        self.jumps.append((self.block, f"pred{self.predicated_regions}"))
        self.start_block(falls_through=not is_else, label=opened if is_else else "")

    def sample(self, opcode: str, operands: list[str]) -> None:
        """A read through the texture unit."""
        found = re.match(r"\(\w(\d+)\)\((\w+)\)(.*)", operands[0])
        if not found:
            raise Unsupported(f"the ir3 instruction {opcode} {operands[0]}")
        bits, mask, first = found.groups()
        image = self.shader.texture_images[int(operands[-1].removeprefix("t#"))]
        self.block.events[Event("texel", 4 * int(bits) // 8, image)] += 1
        targets = tuple(operand(first, "xyzw".index(component)) for component in mask)
        self.block.assignments.append(Assignment("isam", targets))

    def resource(self, opcode: str, operands: list[str]) -> None:
        """A load or store. Resource 0 holds all buffers, and the others are images."""
        name, *suffixes = opcode.split(".")
        count, resource = int(suffixes[4]), int(operands[-1])
        is_bytes = suffixes[1] == "typed" and not resource  # buffers are typed only for bytes
        size = count * (1 if is_bytes else int(suffixes[3][1:]) // 8)
        load, store = ("texel", "image_store") if resource else ("load", "store")
        self.block.events[Event(store if name == "stib" else load, size, resource - 1)] += 1
        if name == "ldib":
            self.block.assignments.append(
                Assignment(name, tuple(operand(operands[0], i) for i in range(count)))
            )

    def scratch(self, opcode: str, operands: list[str]) -> None:
        """A load or store of local or private memory. Only spilled registers keep their values."""
        name, type_, *_ = opcode.split(".")
        storing, private, count, size = name[0] == "s", name[2] == "p", int(operands[2]), int(type_[1:]) // 8
        kind = f"{'private' if private else 'local'}_{'store' if storing else 'load'}"
        self.block.events[Event(kind, count * size)] += 1
        address, register = operands[:2] if storing else operands[1::-1]
        register = "h" * (size < 4) + register.replace("(last)", "").lstrip("h")
        offset = _number(r"\+(\d+)\]", address)
        is_spill = private and self.shader.array_bytes <= offset and self.shader.private_bytes <= SPILL_REACH
        if storing and not is_spill:
            return
        for i in range(count):
            cells = tuple(("m", (offset + i * size) // 2 + k) for k in range(max(size // 2, 1)))
            slot = Operand(cells, half=size < 4) if is_spill else Operand()
            self.move(*((slot, operand(register, i)) if storing else (operand(register, i), slot)))

    def compute(self, opcode: str, operands: list[str], issues: int) -> None:
        """An instruction that works on registers and constants."""
        name, target = opcode.split(".")[0], operands[0]
        if "<" in target or name in ("gat", "sct"):
            raise Unsupported(f"the ir3 instruction {opcode} {target}")
        half = operand(target).half and (target[0] != "p" or operand(operands[1]).half)
        self.block.events[Event("special" if name in SPECIAL_FUNCTIONS else "half" if half else "full")] += (
            issues
        )
        if name == "stc":
            at = self.constant_base * ("a1.x" in target) + _number(r"(\d+)\]", target)
            for i in range(int(operands[2])):
                self.move(word("c", at + i), operand(operands[1], i))
        elif found := re.fullmatch(r"ldc(?:\.u)?\.offset(\d)\.(\d)\.imm", opcode):
            for i in range(int(found[2])):
                known = operands[1].isdigit()
                source = word("u", 4 * int(operands[1]) + int(found[1]) + i) if known else Operand()
                self.move(operand(target, i), source)
        elif name == "swz":
            registers = tuple(map(operand, operands))
            self.block.assignments.append(Assignment("mov", registers[:2], registers[2:]))
        elif name != "alias":  # an alias names a texture coordinate and writes no register
            for i in range(issues):
                sources = tuple(operand(text, i if "(r)" in text else 0) for text in operands[1:])
                self.block.assignments.append(Assignment(opcode, (operand(target, i),), sources))

    def move(self, target: Operand, source: Operand) -> None:
        self.block.assignments.append(Assignment("mov", (target,), (source,)))


def parse(shader: Shader) -> list[Block]:
    """The blocks in program order; the last one ends the kernel."""
    parser = _Parser(shader)
    for line in shader.assembly.splitlines()[1:]:
        if not line or line[0] in ";@":
            continue
        if label := re.fullmatch(r"(l\d+):", line):
            parser.start_block(label=label[1])
        elif found := INSTRUCTION.fullmatch(line.strip()):
            flags, opcode, operands = found.groups()
            parser.instruction(flags, opcode, [text.strip() for text in operands.split(",")])
            if opcode == "end":
                break
        else:
            raise Unsupported(f"the disassembly line {line!r}")
    for block, target in parser.jumps:
        block.successors.insert(0, parser.labels[target])
    return parser.blocks
