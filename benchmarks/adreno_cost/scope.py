"""The values of a kernel while it is translated: its parameters, constants, addresses and memory accesses."""

from __future__ import annotations

import functools
import struct

from . import Unsupported
from .launch import Variant
from .llvm import (
    LOCAL_POINTER,
    LOCAL_SPACE,
    Function,
    element_type,
    is_image,
    layout,
    round_up,
    shape,
    split,
    typed,
)
from .nir import Builder, Def, Value, width
from .uniforms import parameter_offsets

SPACES = {"ptr": "scratch", "ptr addrspace(1)": "ssbo", "ptr addrspace(2)": "ssbo", LOCAL_POINTER: "shared"}
ALIGNMENT = 16  # bytes, of local and private arrays


class Scope:
    def __init__(self, nir: Builder, function: Function, variant: Variant) -> None:
        self.nir = nir
        self.function = function
        self.variant = variant
        self.values: dict[str, Value] = {}
        self.image_offsets: dict[str, int] = {}  # of each image's extents in the uniform buffer
        nir.info.shared_size = round_up(variant.local_bytes, ALIGNMENT)
        for axis, size in enumerate(variant.local_size):
            nir.info.workgroup_size[axis] = size
        self._declare_variables()
        self._declare_parameters()

    def _declare_variables(self) -> None:
        nir = self.nir
        for i, variable in enumerate(self.function.variables):
            if variable.space == LOCAL_SPACE:
                self.values[variable.name] = [nir.integer(nir.info.shared_size)]
                nir.info.shared_size += round_up(self._size(variable.type), ALIGNMENT)
            else:  # a table in global memory
                self.values[variable.name] = [nir.integer(i << 16)]

    def _declare_parameters(self) -> None:
        nir = self.nir
        for (type_, name), at in zip(self.function.parameters, parameter_offsets(self.function), strict=True):
            if is_image(type_):
                self.values[name], self.image_offsets[name] = [nir.integer(nir.info.num_images)], at
                nir.info.num_images += 1
            else:
                components, bits = shape(type_)
                self.values[name] = [self.uniform(at + i * bits // 8, bits) for i in range(components)]

    def _size(self, type_: str) -> int:
        return layout(type_, self.function.structs).size

    def allocate_private(self, type_: str) -> Value:
        shader = self.nir.shader.contents
        at = shader.scratch_size
        shader.scratch_size += round_up(self._size(type_), ALIGNMENT)
        return [self.nir.integer(at)]

    def uniform(self, at: int, bits: int = 32) -> Def:
        nir, word = self.nir, at - at % 4
        if bits == 64:
            return nir.alu("pack_64_2x32_split", self.uniform(at), self.uniform(at + 4))
        where = [nir.integer(0), nir.integer(word)]
        (loaded,) = nir.intrinsic("load_ubo", where, 1, align_mul=4, range_base=word, range=4)
        return nir.convert("u2u", nir.alu("ushr", loaded, at % 4 * 8), bits)

    def value(self, operand: str) -> Value:
        type_, text = typed(operand)
        if text[0] in "%@":
            return self.values[text]
        components, bits = shape(type_)
        if text[0] == "<":
            return [self.scalar(element) for element in split(text[1:-1])]
        if text.startswith("splat"):
            return self.value(text[len("splat (") : -1]) * components
        if text.startswith("getelementptr"):
            return self.address(split(text[text.index("(") + 1 : -1]))
        if text in ("poison", "undef", "zeroinitializer", "false", "true", "null"):
            return [self.nir.integer(text == "true", bits)] * components
        if text.startswith("0xH"):
            return [self.nir.integer(int(text[3:], 16), 16)]
        if type_[0] == "i":
            return [self.nir.integer(int(text), bits)]
        if text.startswith("0x"):  # the bits of a double, whatever the type
            return [self.nir.real(struct.unpack(">d", int(text, 16).to_bytes(8, "big"))[0], bits)]
        return [self.nir.real(float(text), bits)]

    def scalar(self, operand: str) -> Def:
        return self.value(operand)[0]

    def address(self, operands: list[str]) -> Value:
        """The result of a getelementptr."""
        nir, structs = self.nir, self.function.structs
        type_, pointer = operands[0], self.scalar(operands[1])
        for depth, index in enumerate(operands[2:]):
            if depth and type_ in structs:
                member = int(typed(index).text)
                offset, type_ = layout(type_, structs).field_offsets[member], split(structs[type_])[member]
            else:
                type_ = element_type(type_) if depth else type_
                offset = nir.alu("imul", nir.alu("i2i32", self.scalar(index)), self._size(type_))
            pointer = nir.alu("iadd", pointer, offset)
        return [pointer]

    def bitcast(self, value: Value, bits: int) -> Value:
        nir, old = self.nir, width(value[0])
        if old == bits:
            return value
        if old > bits:
            shifted = (nir.alu("ushr", x, nir.integer(at)) for x in value for at in range(0, old, bits))
            return [nir.convert("u2u", x, bits) for x in shifted]
        widened = (nir.convert("u2u", x, bits) for x in value)
        parts = [nir.alu("ishl", x, nir.integer(i * old % bits)) for i, x in enumerate(widened)]
        merge, step = functools.partial(nir.alu, "ior"), bits // old
        return [functools.reduce(merge, parts[i : i + step]) for i in range(0, len(parts), step)]

    def access(
        self, pointer: str, components: int, bits: int, alignment: int, data: Value | None = None
    ) -> Value:
        """Loads, or stores `data`, four components at a time."""
        if bits == 64:
            words = self.access(pointer, 2 * components, 32, alignment, data and self.bitcast(data, 32))
            return words and self.bitcast(words, 64)
        nir, space = self.nir, SPACES.get(typed(pointer).type)
        if not space or bits == 1:
            raise Unsupported(f"a {bits}-bit access through {typed(pointer).type}")
        loaded = []
        for i in range(0, components, 4):
            binding = [nir.integer(0)] * (space == "ssbo")
            where = [*binding, nir.alu("iadd", self.scalar(pointer), i * bits // 8)]
            count, aligned = min(4, components - i), min(alignment, bits // 2)
            if data:
                sources, mask = [nir.vector(data[i : i + count]), *where], (1 << count) - 1
                nir.intrinsic(f"store_{space}", sources, stored=count, write_mask=mask, align_mul=aligned)
            else:
                loaded += nir.intrinsic(f"load_{space}", where, count, bits, align_mul=aligned)
        return loaded
