"""OpenCL C to LLVM IR with clang, and just enough parsing of that IR's text."""

from __future__ import annotations

import functools
import re
import shlex
import subprocess
from dataclasses import dataclass

from . import Unsupported
from .launch import Program

# Generous to every kernel alike: 32-bit addresses and size_t, everything inlined, small loops unrolled.
CLANG = [
    "clang-22",
    "-x",
    "cl",
    "-cl-std=CL1.2",
    "-D__OPENCL_VERSION__=200",
    "-target",
    "spir",
    "-O2",
    "-w",
    "-S",
    "-emit-llvm",
    "-fno-vectorize",
    "-fno-slp-vectorize",
    "-fno-builtin",
    "-fno-jump-tables",
    "-fno-discard-value-names",
    "-mllvm",
    "-inline-threshold=1000000",
]
UNROLL, UNROLL_HARDER = (
    1000,
    8000,
)  # LLVM's -unroll-threshold; the second is also tried when private arrays remain
KEPT_OPTIONS = (
    "-D",
    "-U",
    "-I",
    "-cl-std=",
    "-cl-single-precision-constant",
    "-cl-fast-relaxed-math",
    "-cl-mad-enable",
)
TYPE = re.compile(r"<\d+ x \w+>|target\([^)]*\)|ptr(?: addrspace\(\d\))?|half|float|double|void|i\d+\b")
ANNOTATIONS = re.compile(
    r", ![\w.]+ !\d+| #\d+| ;.*|\b(?:range|captures|initializes|dereferenceable|nofpclass)\((?:[^()]|\([^()]*\))*\) |"
    r"(?<=[ (])(?:tail|spir_func|noundef|nuw|nsw|nusw|nneg|exact|disjoint|samesign|inbounds|volatile|fast|contract|nnan|"
    r"ninf|nsz|arcp|afn|reassoc|nonnull|noalias|readonly|writeonly|readnone|signext|zeroext) "
)


@dataclass(frozen=True)
class Statement:
    result: str | None
    opcode: str
    operands: str


@dataclass(frozen=True)
class Function:
    parameters: list[tuple[str, str]]  # (type, name)
    blocks: dict[str, list[Statement]]  # the entry block first
    variables: list[
        tuple[str, int, str]
    ]  # (name, address space, type) of the module's variables that it uses
    structs: dict[str, str]


@functools.cache
def prelude() -> str:
    """Bodies for vloadN and vstoreN, without which LLVM cannot keep a private array in registers."""
    inline = "static inline __attribute__((overloadable, always_inline))"
    lines = ["#pragma OPENCL EXTENSION cl_khr_fp16 : enable", "#define convert_int(x) ((int)(x))"]
    for n in (2, 3, 4, 8, 16):
        lines += [
            f"#define vload{n} vload{n}_",
            f"#define vstore{n} vstore{n}_",
            f"#define vload_half{n}(o, p) convert_float{n}(vload{n}(o, p))",
            f"#define vstore_half{n}(v, o, p) vstore{n}(convert_half{n}(v), o, p)",
        ]
        for t in ["float", "half", "char", "uchar", "short", "ushort", "int", "uint", "long", "ulong"]:
            lines.append(f"typedef {t}{n} __attribute__((aligned(sizeof({t})))) {t}{n}_;")
            for space in ("private", "global", "local", "constant"):
                whole = f"*({space} {t}{n}_ *)(p + {n} * o)"
                load = whole if n != 3 else f"({t}3)(p[3 * o], p[3 * o + 1], p[3 * o + 2])"
                store = f"{whole} = v" if n != 3 else "p[3 * o] = v.x, p[3 * o + 1] = v.y, p[3 * o + 2] = v.z"
                lines.append(
                    f"{inline} {t}{n} vload{n}_(size_t o, const {space} {t} *p) {{ return {load}; }}"
                )
                if space != "constant":
                    lines.append(
                        f"{inline} void vstore{n}_({t}{n} v, size_t o, {space} {t} *p) {{ {store}; }}"
                    )
    lines += [
        "#define vload_half(o, p) ((float)(p)[o])",
        "#define vstore_half(v, o, p) ((p)[o] = (half)(v))",
        "#line 1\n",
    ]
    return "\n".join(lines)


@functools.cache
def to_llvm(program: Program, unroll: int) -> str:
    words = shlex.split(re.sub(r"(^|\s)(-[DUI])\s+", r"\1\2", program.options))
    options = [word for word in words if word.startswith(KEPT_OPTIONS)] + [
        "-mllvm",
        f"-unroll-threshold={unroll}",
    ]
    done = subprocess.run(
        [*CLANG, *options, "-", "-o", "-"], input=prelude() + program.source, capture_output=True, text=True
    )
    if done.returncode:
        raise Unsupported(
            "clang: " + next((x for x in done.stderr.splitlines() if "error" in x), done.stderr)
        )
    return re.sub(
        r"(?<=[a-z])-(?=[a-z])", "_", ANNOTATIONS.sub("", done.stdout)
    )  # some of LLVM's names hold hyphens


def find_kernel(module: str, name: str) -> Function:
    found = re.search(
        rf"^define [^\n]*spir_kernel void @{re.escape(name)}\(([^\n]*)\)[^\n]*\{{\n(.*?)^\}}",
        module,
        re.M | re.S,
    )
    if not found:
        raise Unsupported(f"the program has no kernel named {name}")
    body = re.sub(r"switch [^\]]*\]", lambda m: " ".join(m[0].split()), found[2])
    parts = re.split(r"^([\w.]+):.*\n", body, flags=re.M)[1:]
    blocks = {
        label: [
            Statement(*re.fullmatch(r"(?:(%[\w.]+) = )?(\w+) ?(.*)", line.strip()).groups())
            for line in text.splitlines()
            if line.strip()
        ]
        for label, text in zip(parts[::2], parts[1::2], strict=False)
    }
    declared = re.findall(r"^(@[\w.]+) = [^\n]*?addrspace\((\d)\) (?:global|constant) (.*)", module, re.M)
    variables = [
        (variable, int(space), re.sub(r" (undef|poison|zeroinitializer).*", "", rest))
        for variable, space, rest in declared
        if re.search(re.escape(variable) + r"\b", body)
    ]
    structs = dict(re.findall(r"^(%[\w.]+) = type \{ (.*) \}", module, re.M))
    return Function([typed(p) for p in split(found[1])], blocks, variables, structs)


def split(text: str) -> list[str]:
    """Splits at the commas outside all brackets."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"[<(\[>)\],]", text):
        depth += (mark[0] in "<([") - (mark[0] in ">)]")
        if mark[0] == "," and depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text.strip() else []


@functools.cache
def typed(text: str) -> tuple[str, str]:
    """Splits "i32 %x" into its type and the rest."""
    found = TYPE.match(text)
    if not found or "byval(" in text:
        raise Unsupported(f"the type of {text[:60]!r}")
    return found[0], re.sub(r"^align \d+ ", "", text[found.end() :].lstrip())


@functools.cache
def shape(type_: str) -> tuple[int, int]:
    """(components, bits) of a scalar, vector or pointer type."""
    if vector := re.fullmatch(r"<(\d+) x (\w+)>", type_):
        return int(vector[1]), shape(vector[2])[1]
    if type_.startswith(("ptr", "target")):
        return 1, 32
    bits = {"i1": 1, "i8": 8, "i16": 16, "half": 16, "i32": 32, "float": 32, "i64": 64}.get(type_)
    if not bits:
        raise Unsupported(f"the type {type_}")
    return 1, bits


def layout(type_: str, structs: dict[str, str]) -> tuple[int, int, list[int]]:
    """(size, alignment, offsets of a struct's fields), in bytes."""
    if array := re.fullmatch(r"\[(\d+) x (.*)\]", type_):
        size, alignment, _ = layout(array[2], structs)
        return int(array[1]) * size, alignment, []
    if type_ in structs:
        end, widest, offsets = 0, 1, []
        for size, alignment, _ in (layout(member, structs) for member in split(structs[type_])):
            offsets.append(round_up(end, alignment))
            end, widest = offsets[-1] + size, max(widest, alignment)
        return round_up(end, widest), widest, offsets
    n, bits = shape(type_)
    size = (n + (n == 3)) * max(bits, 8) // 8
    return size, size, []


def round_up(x: int, step: int) -> int:
    return -(-x // step) * step
