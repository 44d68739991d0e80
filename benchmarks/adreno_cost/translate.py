"""One LLVM kernel to one NIR shader. The result is compiled to be counted, never run."""

from __future__ import annotations

import functools
import re
import struct
from typing import Any

from tinygrad.runtime.autogen import mesa

from . import Unsupported, maths
from .frontend import Function, layout, round_up, shape, split, typed
from .launch import Triple
from .nir import Builder, Def, Value, width

# Arguments arrive in uniform buffer 0: the global size, the global offset, then one slot per parameter.
GLOBAL_SIZE_AT, GLOBAL_OFFSET_AT, PARAMETERS_AT = 0, 16, 32
BINARY = {
    "add": "iadd",
    "sub": "isub",
    "mul": "imul",
    "sdiv": "idiv",
    "udiv": "udiv",
    "srem": "irem",
    "urem": "umod",
    "shl": "ishl",
    "lshr": "ushr",
    "ashr": "ishr",
    "and": "iand",
    "or": "ior",
    "xor": "ixor",
    "fadd": "fadd",
    "fsub": "fsub",
    "fmul": "fmul",
    "fdiv": "fdiv",
    "fneg": "fneg",
}
CASTS = {
    "trunc": "u2u",
    "zext": "u2u",
    "sext": "i2i",
    "fpext": "f2f",
    "fptrunc": "f2f",
    "sitofp": "i2f",
    "uitofp": "u2f",
    "fptosi": "f2i",
    "fptoui": "f2u",
    "ptrtoint": "u2u",
    "inttoptr": "u2u",
}
SPACES = {
    "ptr": "scratch",
    "ptr addrspace(1)": "ssbo",
    "ptr addrspace(2)": "ssbo",
    "ptr addrspace(3)": "shared",
}
IGNORED = ("lifetime", "assume", "experimental", "prefetch", "mem_fence", "read_mem_fence", "write_mem_fence")


def slots(function: Function) -> list[int]:
    """The byte offset of each parameter in the uniform buffer, then the buffer's size."""
    offsets = [PARAMETERS_AT]
    for type_, _ in function.parameters:
        offsets.append(offsets[-1] + round_up(layout(type_, {})[0], 8))
    return offsets


def is_image(type_: str) -> bool:
    return type_.startswith('target("spirv.Image')


class Translator:
    def __init__(
        self, compiler: Any, function: Function, local_size: Triple, has_offset: bool, local_bytes: int
    ) -> None:
        self.b, self.function, self.local_size, self.has_offset = (
            Builder(compiler),
            function,
            local_size,
            has_offset,
        )
        self.values: dict[str, Value] = {}
        self.image_slots: dict[str, int] = {}
        self.b.info.shared_size = round_up(local_bytes, 16)
        for i in range(3):
            self.b.info.workgroup_size[i] = local_size[i]

    def size(self, type_: str) -> int:
        return layout(type_, self.function.structs)[0]

    def uniform(self, at: int, bits: int = 32) -> Def:
        if bits == 64:
            return self.b.alu("pack_64_2x32_split", self.uniform(at), self.uniform(at + 4))
        b, word = self.b, at - at % 4
        (loaded,) = b.intrinsic(
            "load_ubo", [b.integer(0), b.integer(word)], 1, align_mul=4, range_base=word, range=4
        )
        return b.convert("u2u", b.alu("ushr", loaded, at % 4 * 8), bits)

    def value(self, text: str) -> Value:
        type_, rest = typed(text)
        if rest[0] in "%@":
            return self.values[rest]
        n, bits = shape(type_)
        if rest[0] == "<":
            return [self.scalar(element) for element in split(rest[1:-1])]
        if rest.startswith("splat"):
            return self.value(rest[len("splat (") : -1]) * n
        if rest.startswith("getelementptr"):
            return self.address(split(rest[rest.index("(") + 1 : -1]))
        if rest in ("poison", "undef", "zeroinitializer", "false", "true", "null"):
            return [self.b.integer(rest == "true", bits)] * n
        if rest.startswith("0xH"):
            return [self.b.integer(int(rest[3:], 16), 16)]
        if type_[0] == "i":
            return [self.b.integer(int(rest), bits)]
        return [
            self.b.real(
                struct.unpack(">d", int(rest, 16).to_bytes(8, "big"))[0]
                if rest.startswith("0x")
                else float(rest),
                bits,
            )
        ]

    def scalar(self, text: str) -> Def:
        return self.value(text)[0]

    def address(self, operands: list[str]) -> Value:
        b, type_, pointer = self.b, operands[0], self.scalar(operands[1])
        for depth, index in enumerate(operands[2:]):
            if depth and type_ in self.function.structs:
                member = int(typed(index)[1])
                pointer = b.alu("iadd", pointer, layout(type_, self.function.structs)[2][member])
                type_ = split(self.function.structs[type_])[member]
                continue
            if depth:
                type_ = re.fullmatch(r"[\[<]\d+ x (.*)[\]>]", type_)[1]
            pointer = b.alu(
                "iadd", pointer, b.alu("imul", b.alu("i2i32", self.scalar(index)), self.size(type_))
            )
        return [pointer]

    def compare(self, opcode: str, predicate: str, x: Def, y: Def) -> Def:
        op = self.b.alu
        if opcode == "icmp":
            kind, test = "u" if predicate[0] == "u" else "i", predicate[-2:]
        elif predicate[0] == "u":
            opposite = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "no": "rd"}[
                predicate[1:]
            ]
            return op("inot", self.compare(opcode, "o" + opposite, x, y))
        elif predicate == "one":
            return op("ior", op("flt", x, y), op("flt", y, x))
        elif predicate == "ord":
            return op("iand", op("feq", x, x), op("feq", y, y))
        else:
            kind, test = "f", predicate[1:]
        return (
            op(kind + {"gt": "lt", "le": "ge"}[test], y, x) if test in ("gt", "le") else op(kind + test, x, y)
        )

    def bitcast(self, value: Value, bits: int) -> Value:
        b, old = self.b, width(value[0])
        if old == bits:
            return value
        if old > bits:
            return [
                b.convert("u2u", b.alu("ushr", x, b.integer(at)), bits)
                for x in value
                for at in range(0, old, bits)
            ]
        parts = [
            b.alu("ishl", b.convert("u2u", x, bits), b.integer(i * old % bits)) for i, x in enumerate(value)
        ]
        return [
            functools.reduce(functools.partial(b.alu, "ior"), parts[i : i + bits // old])
            for i in range(0, len(parts), bits // old)
        ]

    def access(self, pointer: str, n: int, bits: int, alignment: int, data: Value | None = None) -> Value:
        """Loads, or stores `data`, four components at a time."""
        if bits == 64:
            words = self.access(pointer, 2 * n, 32, alignment, data and self.bitcast(data, 32))
            return words and self.bitcast(words, 64)
        b, space, loaded = self.b, SPACES.get(typed(pointer)[0]), []
        if not space or bits == 1:
            raise Unsupported(f"a {bits}-bit access through {typed(pointer)[0]}")
        for i in range(0, n, 4):
            where = [b.integer(0)] * (space == "ssbo") + [b.alu("iadd", self.scalar(pointer), i * bits // 8)]
            count, aligned = min(4, n - i), min(alignment, bits // 2)
            if data:
                b.intrinsic(
                    "store_" + space,
                    [b.vector(data[i : i + count]), *where],
                    stored=count,
                    write_mask=(1 << count) - 1,
                    align_mul=aligned,
                )
            else:
                loaded += b.intrinsic("load_" + space, where, count, bits, align_mul=aligned)
        return loaded

    def block_move(self, name: str, arguments: list[str]) -> None:
        length = typed(arguments[2])[1]
        if not length.isdigit():
            raise Unsupported(f"{name} of a variable length")
        alignment = min(
            int(x) for a in arguments[:2] if a.startswith("ptr") for x in re.findall(r"align (\d+)", a) or [1]
        )
        unit = next(x for x in (4, 2, 1) if alignment % x == 0 and int(length) % x == 0)
        n, bits = int(length) // unit, unit * 8
        data = (
            self.bitcast(self.value(arguments[1]) * unit, bits) * n
            if name == "memset"
            else self.access(arguments[1], n, bits, alignment)
        )
        self.access(arguments[0], n, bits, alignment, data)

    def position(self, name: str, argument: str) -> Value:
        b, dimension = self.b, typed(argument)[1]
        if dimension not in ("0", "1", "2"):
            raise Unsupported(f"{name}({dimension})")
        d = int(dimension)
        local = b.intrinsic("load_local_invocation_id", n=3)[d] if self.local_size[d] > 1 else b.integer(0)
        group, size = b.intrinsic("load_workgroup_id", n=3)[d], b.integer(self.local_size[d])
        total = self.uniform(GLOBAL_SIZE_AT + 4 * d)
        offset = self.uniform(GLOBAL_OFFSET_AT + 4 * d) if self.has_offset else b.integer(0)
        return [
            {
                "get_local_id": local,
                "get_group_id": group,
                "get_local_size": size,
                "get_global_size": total,
                "get_global_offset": offset,
                "get_num_groups": b.alu("udiv", b.alu("iadd", total, self.local_size[d] - 1), size),
                "get_global_id": b.alu("iadd", b.alu("iadd", b.alu("imul", group, size), local), offset),
            }[name]
        ]

    def image(self, name: str, signature: str, arguments: list[str]) -> Value:
        b, reading = self.b, name.startswith("read")
        coordinate, zero = arguments[-1 if reading else 1], b.integer(0)
        if "i32" not in typed(coordinate)[0]:
            raise Unsupported("image coordinates that are not integers")
        if typed(arguments[0])[1] not in self.image_slots:
            raise Unsupported("an image chosen at run time")
        texel = {"f": "float32", "h": "float16", "i": "int32", "ui": "uint32"}[name.split("image")[1]]
        nir_type = getattr(mesa, "nir_type_" + texel)
        kind = {
            "image_dim": mesa.GLSL_SAMPLER_DIM_3D if "image3d" in signature else mesa.GLSL_SAMPLER_DIM_2D,
            "image_array": "array" in signature,
        }
        sources = [self.scalar(arguments[0]), b.vector((self.value(coordinate) + [zero] * 3)[:4]), zero]
        if reading:
            return b.intrinsic(
                "image_load",
                [*sources, zero],
                4,
                int(texel[-2:]),
                dest_type=nir_type,
                access=mesa.ACCESS_CAN_REORDER | mesa.ACCESS_NON_WRITEABLE,
                **kind,
            )
        return b.intrinsic(
            "image_store",
            [*sources, b.vector(self.value(arguments[2])), zero],
            stored=4,
            src_type=nir_type,
            access=mesa.ACCESS_NON_READABLE,
            **kind,
        )

    def call(self, text: str) -> Value | None:
        returns, rest = typed(text)
        symbol, arguments = rest[1 : rest.index("(")], split(rest[rest.index("(") + 1 : -1])
        if mangled := re.match(r"_Z(\d+)(.*)", symbol):
            name, signature = mangled[2][: int(mangled[1])], mangled[2][int(mangled[1]) :]
        else:
            name, signature = symbol.removeprefix("llvm.").split(".")[0], ""
        if name in IGNORED:
            return None
        if name == "__translate_sampler_initializer":
            return [self.b.integer(0)]
        if name in ("memset", "memcpy", "memmove"):
            return self.block_move(name, arguments)
        if re.fullmatch("get_(global_(id|size|offset)|local_(id|size)|group_id|num_groups)", name):
            return self.position(name, arguments[0])
        if name in ("get_image_width", "get_image_height", "get_image_dim"):
            size = [self.uniform(self.image_slots[typed(arguments[0])[1]] + at) for at in (0, 4)]
            return size[name == "get_image_height" :][: shape(returns)[0]]
        if name in ("barrier", "work_group_barrier"):
            return self.b.intrinsic(
                "barrier",
                execution_scope=mesa.SCOPE_WORKGROUP,
                memory_scope=mesa.SCOPE_WORKGROUP,
                memory_semantics=mesa.NIR_MEMORY_ACQ_REL,
                memory_modes=mesa.nir_var_mem_shared,
            )
        if re.fullmatch("(read|write)_image(f|h|i|ui)", name):
            return self.image(name, signature, arguments)
        if returns == "void" or not arguments:
            raise Unsupported(f"a call to {name}")
        kind = (
            "f"
            if re.search("half|float", typed(arguments[0])[0])
            else "u"
            if re.match(r"(Dv\d+_)?[htjm]", signature)
            else "i"
        )
        return maths.call(self.b, name, kind, [self.value(x) for x in arguments], *shape(returns))

    def element(self, opcode: str, operands: list[str]) -> Value:
        b, vector, index = self.b, self.value(operands[0]), self.scalar(operands[-1])
        known = typed(operands[-1])[1]
        if opcode == "insertelement":
            new = self.scalar(operands[1])
            return [
                (new if k == int(known) else x)
                if known.isdigit()
                else b.alu("bcsel", b.alu("ieq", index, k), new, x)
                for k, x in enumerate(vector)
            ]
        if known.isdigit():
            return [vector[int(known)]]
        return [
            functools.reduce(
                lambda x, k: b.alu("bcsel", b.alu("ieq", index, k), vector[k], x),
                range(1, len(vector)),
                vector[0],
            )
        ]

    def statement(self, opcode: str, text: str) -> Value | None:
        if opcode == "call":
            return self.call(text)
        b, operands = self.b, split(text)
        if opcode in BINARY:
            values = [self.value(operands[0])] + [
                self.value(f"{typed(operands[0])[0]} {x}") for x in operands[1:]
            ]
            if opcode in ("shl", "lshr", "ashr"):
                values[1] = [b.convert("u2u", x, 32) for x in values[1]]
            return [b.alu(BINARY[opcode], *row) for row in zip(*values, strict=False)]
        if opcode in ("icmp", "fcmp"):
            predicate, left = operands[0].split(" ", 1)
            return [
                self.compare(opcode, predicate, x, y)
                for x, y in zip(self.value(left), self.value(f"{typed(left)[0]} {operands[1]}"), strict=False)
            ]
        if opcode in CASTS or opcode == "bitcast":
            source, type_ = text.rsplit(" to ", 1)
            value, bits = self.value(source), shape(type_)[1]
            return (
                self.bitcast(value, bits)
                if opcode == "bitcast"
                else [b.convert(CASTS[opcode], x, bits) for x in value]
            )
        if opcode == "select":
            condition, x, y = map(self.value, operands)
            return [
                b.alu("bcsel", *row)
                for row in zip(condition * (len(x) // len(condition)), x, y, strict=False)
            ]
        if opcode == "freeze":
            return self.value(text)
        if opcode in ("extractelement", "insertelement"):
            return self.element(opcode, operands)
        if opcode == "shufflevector":
            both, (type_, mask) = self.value(operands[0]) + self.value(operands[1]), typed(operands[2])
            picks = re.findall(r"i32 (\w+)", mask) or ["0"]
            return [both[int(i) if i.isdigit() else 0] for i in picks * (shape(type_)[0] // len(picks))]
        if opcode == "getelementptr":
            return self.address(operands)
        if opcode == "load":
            return self.access(operands[1], *shape(operands[0]), int(operands[2].split()[1]))
        if opcode == "store":
            return self.access(
                operands[1],
                *shape(typed(operands[0])[0]),
                int(operands[2].split()[1]),
                self.value(operands[0]),
            )
        if opcode == "alloca":  # a private array that LLVM could not keep in registers
            at = b.shader.contents.scratch_size
            b.shader.contents.scratch_size += round_up(self.size(operands[0]), 16)
            return [b.integer(at)]
        raise Unsupported(f"the instruction {opcode} {text[:60]}")

    def declare(self) -> None:
        b = self.b
        for i, (name, space, type_) in enumerate(self.function.variables):
            if space == 3:
                self.values[name] = [b.integer(b.info.shared_size)]
                b.info.shared_size += round_up(self.size(type_), 16)
            else:  # a table in global memory
                self.values[name] = [b.integer(i << 16)]
        for (type_, name), at in zip(self.function.parameters, slots(self.function), strict=False):
            if is_image(type_):
                self.values[name], self.image_slots[name] = [b.integer(b.info.num_images)], at
                b.info.num_images += 1
            else:
                n, bits = shape(type_)
                self.values[name] = [self.uniform(at + i * bits // 8, bits) for i in range(n)]

    def leave(self, opcode: str, text: str, targets: list[Any]) -> None:
        b = self.b
        if opcode in ("ret", "unreachable"):
            b.jump()
        elif opcode == "br" and len(targets) == 2:
            b.jump(targets[0], self.scalar(split(text)[0]), targets[1])
        elif opcode == "br":
            b.jump(targets[0])
        elif opcode == "switch":
            for case, target in zip(
                re.findall(r"i\d+ (-?\d+), label", text[text.index("[") :]), targets[1:], strict=False
            ):
                otherwise = b.new_block()
                b.jump(target, b.alu("ieq", self.scalar(split(text)[0]), int(case)), otherwise)
                b.enter(otherwise)
            b.jump(targets[0])
        else:
            raise Unsupported(f"the instruction {opcode}")

    def translate(self) -> Any:
        b, code = self.b, self.function.blocks
        successors = {
            label: re.findall(r"label %([\w.]+)", block[-1].operands) for label, block in code.items()
        }
        order: list[str] = []
        seen: set[str] = set()

        def visit(label: str) -> None:  # reverse post-order puts definitions before uses
            if label not in seen:
                seen.add(label)
                for successor in successors[label]:
                    visit(successor)
                order.insert(0, label)

        visit(next(iter(code)))
        self.declare()
        phis = {label: [s for s in code[label] if s.opcode == "phi"] for label in order}
        registers: dict[str, tuple[Value, int]] = {}  # phis go through NIR registers
        for phi in (s for label in order for s in phis[label]):
            n, bits = shape(typed(phi.operands)[0])
            registers[phi.result] = (
                [
                    b.intrinsic("decl_reg", n=1, num_components=1, bit_size=bits, divergent=1)[0]
                    for _ in range(n)
                ],
                bits,
            )
        blocks = {label: b.new_block() for label in order}
        b.jump(blocks[order[0]])
        for label in order:
            b.enter(blocks[label])
            for s in code[label][:-1]:
                if s.opcode == "phi":
                    self.values[s.result] = [
                        b.intrinsic("load_reg", [r], 1, registers[s.result][1])[0]
                        for r in registers[s.result][0]
                    ]
                else:
                    self.values[s.result] = self.statement(s.opcode, s.operands)
            for phi in (s for successor in successors[label] for s in phis[successor]):
                type_, edges = typed(phi.operands)
                incoming = next(
                    v for v, origin in (split(edge[1:-1]) for edge in split(edges)) if origin == "%" + label
                )
                for register, x in zip(
                    registers[phi.result][0], self.value(f"{type_} {incoming}"), strict=False
                ):
                    b.intrinsic("store_reg", [x, register], stored=1, write_mask=1)
            self.leave(
                code[label][-1].opcode, code[label][-1].operands, [blocks[x] for x in successors[label]]
            )
        return b.finish()
