"""A thin builder for NIR, Mesa's intermediate form. A value is a list of scalar definitions."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from tinygrad.runtime.autogen import mesa

Def = Any  # a ctypes pointer to a nir_def
Value = list[Def]


def width(x: Def) -> int:
    return x.contents.bit_size


class Builder:
    def __init__(self, compiler: Any) -> None:
        self.raw = mesa.nir_builder_init_simple_shader(
            mesa.MESA_SHADER_COMPUTE, mesa.ir3_get_compiler_options(compiler), b"k"
        )
        self.shader = self.raw.shader
        self.info = self.shader.contents.info

    def insert(self, instruction: Any, components: int = 0, bits: int = 0) -> Def:
        if components:
            mesa.nir_def_init(instruction.contents.instr, instruction.contents._def, components, bits)
        mesa.nir_builder_instr_insert(self.raw, instruction.contents.instr)
        return ctypes.pointer(instruction.contents._def) if components else None

    def integer(self, value: int, bits: int = 32) -> Def:
        instruction = mesa.nir_load_const_instr_create(self.shader, 1, bits)
        ctypes.c_uint64.from_address(ctypes.addressof(instruction.contents.value)).value = value % (1 << bits)
        self.insert(instruction)
        return ctypes.pointer(instruction.contents._def)

    def real(self, value: float, bits: int) -> Def:
        return self.integer(int.from_bytes(struct.pack("<f" if bits == 32 else "<e", value), "little"), bits)

    def alu(self, op: str, *operands: Def | float) -> Def:
        """Python numbers become constants as wide as the last operand that is not one."""
        bits = next(width(x) for x in reversed(operands) if not isinstance(x, (int, float)))
        defs = [
            self.real(x, bits) if isinstance(x, float) else self.integer(x, bits) if isinstance(x, int) else x
            for x in operands
        ]
        return mesa.nir_build_alu_src_arr(
            self.raw, getattr(mesa, "nir_op_" + op), (type(defs[0]) * len(defs))(*defs)
        )

    def convert(self, op: str, x: Def, bits: int) -> Def:
        """`op` is a NIR conversion without its width, such as "i2f"."""
        if width(x) == 1:
            x = self.alu("bcsel", x, self.integer(-1 if op[0] == "i" else 1), 0)
        if bits == 1:
            return self.alu("ine", self.alu("iand", self.alu("u2u32", x), 1), 0)
        return self.alu(f"{op}{bits}", x)

    def vector(self, value: Value) -> Def:
        return self.alu(f"vec{len(value)}", *value) if len(value) > 1 else value[0]

    def components(self, vector: Def) -> Value:
        value = []
        for i in range(vector.contents.num_components):
            instruction = mesa.nir_alu_instr_create(self.shader, mesa.nir_op_mov)
            source = mesa.nir_alu_src.from_address(ctypes.addressof(instruction.contents.src))
            source.src.ssa, source.swizzle[0] = vector, i
            value.append(self.insert(instruction, 1, width(vector)))
        return value

    def intrinsic(
        self,
        name: str,
        sources: Sequence[Def] = (),
        n: int = 0,
        bits: int = 32,
        stored: int = 0,
        **indices: int,
    ) -> Value:
        """Returns `n` components, or writes `stored` of them."""
        op = getattr(mesa, "nir_intrinsic_" + name)
        instruction, about = mesa.nir_intrinsic_instr_create(self.shader, op), mesa.nir_intrinsic_infos[op]
        instruction.contents.num_components = stored or (0 if about.dest_components else n)
        slots = (mesa.nir_src * len(sources)).from_address(ctypes.addressof(instruction.contents.src))
        for slot, source in zip(slots, sources, strict=False):
            slot.ssa = source
        for key, value in indices.items():
            position = about.index_map[getattr(mesa, "NIR_INTRINSIC_" + key.upper())]
            assert position, (name, key)
            instruction.contents.const_index[position - 1] = value
        result = self.insert(instruction, n, bits)
        return self.components(result) if n > 1 else [result] * n

    def new_block(self) -> Any:
        """Appends a block to the function, which stays unstructured until `finish`."""
        function, block = self.raw.impl.contents, mesa.nir_block_create(self.shader)
        function.structured = False
        node, tail = block.contents.cf_node, function.body.tail_sentinel
        node.parent, node.node.next, node.node.prev = (
            ctypes.pointer(function.cf_node),
            ctypes.pointer(tail),
            tail.prev,
        )
        tail.prev.contents.next = ctypes.pointer(node.node)
        tail.prev = ctypes.pointer(node.node)
        return block

    def enter(self, block: Any) -> None:
        self.raw.cursor = mesa.nir_cursor(option=mesa.nir_cursor_after_block, block=block)

    def jump(self, target: Any = None, condition: Def = None, otherwise: Any = None) -> None:
        """Without a target, returns from the kernel."""
        instruction = mesa.nir_jump_instr_create(
            self.shader, mesa.nir_jump_goto_if if condition else mesa.nir_jump_goto
        )
        instruction.contents.target = target or self.raw.impl.contents.end_block
        if condition:
            instruction.contents.condition.ssa, instruction.contents.else_target = condition, otherwise
        self.insert(instruction)

    def finish(self) -> Any:
        mesa.nir_lower_goto_ifs(self.shader)
        mesa.nir_validate_shader(self.shader, b"after translation")
        mesa.nir_shader_gather_info(self.shader, self.raw.impl)
        self.info.num_ubos = self.info.num_ssbos = 1
        return self.shader
