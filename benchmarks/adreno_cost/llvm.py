"""Just enough parsing of LLVM IR's text to translate one kernel."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from . import Unsupported

LOCAL_SPACE = 3
LOCAL_POINTER = f"ptr addrspace({LOCAL_SPACE})"
BITS = {"i1": 1, "i8": 8, "i16": 16, "half": 16, "i32": 32, "float": 32, "i64": 64}
TYPE = re.compile(r"<\d+ x \w+>|target\([^)]*\)|ptr(?: addrspace\(\d\))?|half|float|double|void|i\d+\b")
ANNOTATIONS = re.compile(
    r", ![\w.]+ !\d+| #\d+| ;.*|"
    r"\b(?:range|captures|initializes|dereferenceable|nofpclass)\((?:[^()]|\([^()]*\))*\) |"
    r"(?<=[ (])(?:tail|spir_func|noundef|nuw|nsw|nusw|nneg|exact|disjoint|samesign|inbounds|volatile|fast|"
    r"contract|nnan|ninf|nsz|arcp|afn|reassoc|nonnull|noalias|readonly|writeonly|readnone|signext|zeroext) "
)


class Typed(NamedTuple):
    type: str
    text: str  # a name or a constant


class Statement(NamedTuple):
    result: str  # empty if it has none
    opcode: str
    operands: str


class Variable(NamedTuple):
    name: str
    space: int
    type: str


class Layout(NamedTuple):
    """In bytes."""

    size: int
    alignment: int
    field_offsets: tuple[int, ...] = ()


@dataclass(frozen=True)
class Function:
    parameters: list[Typed]
    blocks: dict[str, list[Statement]]  # the entry block first
    variables: list[Variable]  # those of the module that it uses
    structs: dict[str, str]


def simplified(module: str) -> str:
    """Without annotations, and without the hyphens that some of LLVM's names hold."""
    return re.sub(r"(?<=[a-z])-(?=[a-z])", "_", ANNOTATIONS.sub("", module))


def find_kernel(module: str, name: str) -> Function:
    definition = rf"^define [^\n]*spir_kernel void @{re.escape(name)}\(([^\n]*)\)[^\n]*\{{\n(.*?)^\}}"
    found = re.search(definition, module, re.M | re.S)
    if not found:
        raise Unsupported(f"the program has no kernel named {name}")
    body = re.sub(r"switch [^\]]*\]", lambda switch: " ".join(switch[0].split()), found[2])
    parts = re.split(r"^([\w.]+):.*\n", body, flags=re.M)[1:]
    blocks = {
        label: [_statement(line.strip()) for line in text.splitlines() if line.strip()]
        for label, text in zip(parts[::2], parts[1::2], strict=True)
    }
    declared = re.findall(r"^(@[\w.]+) = [^\n]*?addrspace\((\d)\) (?:global|constant) (.*)", module, re.M)
    variables = [
        Variable(variable, int(space), re.sub(r" (undef|poison|zeroinitializer).*", "", rest))
        for variable, space, rest in declared
        if re.search(re.escape(variable) + r"\b", body)
    ]
    structs = dict(re.findall(r"^(%[\w.]+) = type \{ (.*) \}", module, re.M))
    return Function([typed(parameter) for parameter in split(found[1])], blocks, variables, structs)


def _statement(line: str) -> Statement:
    found = re.fullmatch(r"(?:(%[\w.]+) = )?(\w+) ?(.*)", line)
    if not found:
        raise Unsupported(f"the LLVM line {line[:60]!r}")
    return Statement(*found.groups(default=""))


def split(text: str) -> list[str]:
    """Splits at the commas outside all brackets."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"[<(\[>)\],]", text):
        depth += (mark[0] in "<([") - (mark[0] in ">)]")
        if mark[0] == "," and depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def typed(text: str) -> Typed:
    """Splits "i32 %x" into its type and the rest."""
    found = TYPE.match(text)
    if not found or "byval(" in text:
        raise Unsupported(f"the type of {text[:60]!r}")
    return Typed(found[0], re.sub(r"^align \d+ ", "", text[found.end() :].lstrip()))


def is_image(type_: str) -> bool:
    return type_.startswith('target("spirv.Image')


def is_pointer(type_: str) -> bool:
    return type_.startswith("ptr")


@functools.cache
def shape(type_: str) -> tuple[int, int]:
    """(components, bits) of a scalar, vector or pointer type."""
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", type_):
        return int(vector[1]), shape(vector[2])[1]
    if type_.startswith(("ptr", "target")):
        return 1, 32
    if type_ not in BITS:
        raise Unsupported(f"the type {type_}")
    return 1, BITS[type_]


def element_type(type_: str) -> str:
    """Of an array or a vector."""
    return type_[1:-1].split(" x ", 1)[1]


def layout(type_: str, structs: dict[str, str]) -> Layout:
    if array := re.fullmatch(r"\[(\d+) x (.*)\]", type_):
        element = layout(array[2], structs)
        return Layout(int(array[1]) * element.size, element.alignment)
    if type_ in structs:
        end, widest, offsets = 0, 1, []
        for field in (layout(member, structs) for member in split(structs[type_])):
            offsets.append(round_up(end, field.alignment))
            end, widest = offsets[-1] + field.size, max(widest, field.alignment)
        return Layout(round_up(end, widest), widest, tuple(offsets))
    components, bits = shape(type_)
    size = (4 if components == 3 else components) * max(bits, 8) // 8
    return Layout(size, size)


def round_up(x: int, step: int) -> int:
    return -(-x // step) * step
