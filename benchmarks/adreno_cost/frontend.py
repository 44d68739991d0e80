"""OpenCL C to LLVM IR, with clang."""

from __future__ import annotations

import functools
import itertools
import re
import shlex
import subprocess
from collections.abc import Iterator

from . import Unsupported, llvm
from .launch import Program

CLANG = "clang-22"
# Generous to every kernel alike: 32-bit addresses and size_t, everything inlined, small loops unrolled.
FLAGS = shlex.split(
    "-x cl -cl-std=CL1.2 -D__OPENCL_VERSION__=200 -target spir -O2 -w -S -emit-llvm -fno-vectorize "
    "-fno-slp-vectorize -fno-builtin -fno-jump-tables -fno-discard-value-names "
    "-mllvm -inline-threshold=1000000"
)
UNROLL = 1000  # LLVM's -unroll-threshold
UNROLL_HARDER = 8000  # also tried when private arrays remain
KEPT_OPTIONS = (
    "-D",
    "-U",
    "-I",
    "-cl-std=",
    "-cl-single-precision-constant",
    "-cl-fast-relaxed-math",
    "-cl-mad-enable",
)
ELEMENT_TYPES = ("float", "half", "char", "uchar", "short", "ushort", "int", "uint", "long", "ulong")
VECTOR_WIDTHS = (2, 3, 4, 8, 16)


@functools.lru_cache(maxsize=64)
def kernel_function(program: Program, kernel: str, unroll: int) -> llvm.Function:
    return llvm.find_kernel(_to_llvm(program, unroll), kernel)


@functools.lru_cache(maxsize=64)
def _to_llvm(program: Program, unroll: int) -> str:
    words = shlex.split(re.sub(r"(^|\s)(-[DUI])\s+", r"\1\2", program.options))
    options = [word for word in words if word.startswith(KEPT_OPTIONS)]
    command = [CLANG, *FLAGS, *options, "-mllvm", f"-unroll-threshold={unroll}", "-", "-o", "-"]
    try:
        done = subprocess.run(command, input=_prelude() + program.source, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"the cost model needs {CLANG}: apt install {CLANG}") from error
    if done.returncode:
        errors = (line for line in done.stderr.splitlines() if "error" in line)
        raise Unsupported(f"clang: {next(errors, done.stderr)}")
    return llvm.simplified(done.stdout)


@functools.cache
def _prelude() -> str:
    """Bodies for vloadN and vstoreN, without which LLVM cannot keep a private array in registers."""
    lines = ["#pragma OPENCL EXTENSION cl_khr_fp16 : enable", "#define convert_int(x) ((int)(x))"]
    for n in VECTOR_WIDTHS:
        lines += [
            f"#define vload{n} vload{n}_",
            f"#define vstore{n} vstore{n}_",
            f"#define vload_half{n}(o, p) convert_float{n}(vload{n}(o, p))",
            f"#define vstore_half{n}(v, o, p) vstore{n}(convert_half{n}(v), o, p)",
        ]
    for n, element in itertools.product(VECTOR_WIDTHS, ELEMENT_TYPES):
        lines += _vector_accessors(element, n)
    lines += [
        "#define vload_half(o, p) ((float)(p)[o])",
        "#define vstore_half(v, o, p) ((p)[o] = (half)(v))",
        "#line 1\n",
    ]
    return "\n".join(lines)


def _vector_accessors(element: str, n: int) -> Iterator[str]:
    inline, vector = "static inline __attribute__((overloadable, always_inline))", f"{element}{n}"
    yield f"typedef {vector} __attribute__((aligned(sizeof({element})))) {vector}_;"
    for space in ("private", "global", "local", "constant"):
        if n == 3:
            load = f"({vector})(p[3 * o], p[3 * o + 1], p[3 * o + 2])"
            store = "p[3 * o] = v.x, p[3 * o + 1] = v.y, p[3 * o + 2] = v.z"
        else:
            load = f"*({space} {vector}_ *)(p + {n} * o)"
            store = f"{load} = v"
        yield f"{inline} {vector} vload{n}_(size_t o, const {space} {element} *p) {{ return {load}; }}"
        if space != "constant":
            yield f"{inline} void vstore{n}_({vector} v, size_t o, {space} {element} *p) {{ {store}; }}"
