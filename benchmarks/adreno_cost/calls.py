"""Calls to OpenCL's built-ins, in NIR: ids, images, barriers and block moves. Arithmetic is in `maths`."""

from __future__ import annotations

import re

from tinygrad.runtime.autogen import mesa

from . import Unsupported, maths
from .llvm import is_pointer, shape, split, typed
from .nir import Value
from .scope import Scope
from .uniforms import GLOBAL_OFFSET_AT, GLOBAL_SIZE_AT

IGNORED = ("lifetime", "assume", "experimental", "prefetch", "mem_fence", "read_mem_fence", "write_mem_fence")
TEXEL_TYPES = {"f": "float32", "h": "float16", "i": "int32", "ui": "uint32"}


def call(scope: Scope, text: str) -> Value:
    """The result, which is empty for a function that has none."""
    returns, rest = typed(text)
    symbol, _, argument_text = rest[1:-1].partition("(")
    (name, signature), arguments = _demangled(symbol), split(argument_text)
    if name in IGNORED:
        return []
    if name == "__translate_sampler_initializer":
        return [scope.nir.integer(0)]
    if name in ("memset", "memcpy", "memmove"):
        return _block_move(scope, name, arguments)
    if re.fullmatch("get_(global_(id|size|offset)|local_(id|size)|group_id|num_groups)", name):
        return _position(scope, name, arguments[0])
    if name in ("get_image_width", "get_image_height", "get_image_dim"):
        extents = [scope.uniform(scope.image_offsets[typed(arguments[0]).text] + at) for at in (0, 4)]
        return extents[1:] if name == "get_image_height" else extents[: shape(returns)[0]]
    if name in ("barrier", "work_group_barrier"):
        return _barrier(scope)
    if re.fullmatch("(read|write)_image(f|h|i|ui)", name):
        return _image_access(scope, name, signature, arguments)
    if returns == "void" or not arguments:
        raise Unsupported(f"a call to {name}")
    values = [scope.value(argument) for argument in arguments]
    return maths.call(scope.nir, name, _number_kind(arguments[0], signature), values, *shape(returns))


def _demangled(symbol: str) -> tuple[str, str]:
    """The function's name, and the mangled types of its parameters."""
    if mangled := re.match(r"_Z(\d+)(.*)", symbol):
        return mangled[2][: int(mangled[1])], mangled[2][int(mangled[1]) :]
    return symbol.removeprefix("llvm.").split(".")[0], ""


def _number_kind(argument: str, signature: str) -> str:
    """NIR's letter for a float, unsigned or signed type. LLVM's types have no sign, but mangled ones do."""
    if re.search("half|float", typed(argument).type):
        return "f"
    return "u" if re.match(r"(Dv\d+_)?[htjm]", signature) else "i"


def _block_move(scope: Scope, name: str, arguments: list[str]) -> Value:
    target, source, length = arguments[0], arguments[1], typed(arguments[2]).text
    if not length.isdigit():
        raise Unsupported(f"{name} of a variable length")
    pointers = filter(is_pointer, (target, source))
    alignment = min(int(x) for pointer in pointers for x in re.findall(r"align (\d+)", pointer) or [1])
    unit = next(size for size in (4, 2, 1) if alignment % size == 0 and int(length) % size == 0)
    count, bits = int(length) // unit, unit * 8
    if name == "memset":
        data = scope.bitcast(scope.value(source) * unit, bits) * count
    else:
        data = scope.access(source, count, bits, alignment)
    return scope.access(target, count, bits, alignment, data)


def _position(scope: Scope, name: str, argument: str) -> Value:
    nir, dimension = scope.nir, typed(argument).text
    if dimension not in ("0", "1", "2"):
        raise Unsupported(f"{name}({dimension})")
    axis = int(dimension)
    items = scope.variant.local_size[axis]
    local = nir.intrinsic("load_local_invocation_id", n=3)[axis] if items > 1 else nir.integer(0)
    group, size = nir.intrinsic("load_workgroup_id", n=3)[axis], nir.integer(items)
    total = scope.uniform(GLOBAL_SIZE_AT + 4 * axis)
    offset = scope.uniform(GLOBAL_OFFSET_AT + 4 * axis) if scope.variant.has_offset else nir.integer(0)
    positions = {
        "get_local_id": local,
        "get_group_id": group,
        "get_local_size": size,
        "get_global_size": total,
        "get_global_offset": offset,
        "get_num_groups": nir.alu("udiv", nir.alu("iadd", total, items - 1), size),
        "get_global_id": nir.alu("iadd", nir.alu("iadd", nir.alu("imul", group, size), local), offset),
    }
    return [positions[name]]


def _barrier(scope: Scope) -> Value:
    return scope.nir.intrinsic(
        "barrier",
        execution_scope=mesa.SCOPE_WORKGROUP,
        memory_scope=mesa.SCOPE_WORKGROUP,
        memory_semantics=mesa.NIR_MEMORY_ACQ_REL,
        memory_modes=mesa.nir_var_mem_shared,
    )


def _image_access(scope: Scope, name: str, signature: str, arguments: list[str]) -> Value:
    nir, reading = scope.nir, name.startswith("read")
    image, coordinate, zero = arguments[0], arguments[-1 if reading else 1], nir.integer(0)
    if "i32" not in typed(coordinate).type:
        raise Unsupported("image coordinates that are not integers")
    if typed(image).text not in scope.image_offsets:
        raise Unsupported("an image chosen at run time")
    texel = TEXEL_TYPES[name.split("image")[1]]
    indices = {
        "image_dim": mesa.GLSL_SAMPLER_DIM_3D if "image3d" in signature else mesa.GLSL_SAMPLER_DIM_2D,
        "image_array": "array" in signature,
        "dest_type" if reading else "src_type": getattr(mesa, f"nir_type_{texel}"),
    }
    sources = [scope.scalar(image), nir.vector([*scope.value(coordinate), zero, zero, zero][:4]), zero]
    if reading:
        access = mesa.ACCESS_CAN_REORDER | mesa.ACCESS_NON_WRITEABLE
        return nir.intrinsic("image_load", [*sources, zero], 4, int(texel[-2:]), access=access, **indices)
    sources += [nir.vector(scope.value(arguments[2])), zero]
    return nir.intrinsic("image_store", sources, stored=4, access=mesa.ACCESS_NON_READABLE, **indices)
