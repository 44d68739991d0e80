"""Reads the little that the launcher needs of a 32-bit ELF file."""

from __future__ import annotations

import struct

FLAGS_OFFSET = 36  # of e_flags, whose low byte is the Hexagon version as two hexadecimal digits
_SYMBOL_TABLES = (2, 11)  # SHT_SYMTAB and SHT_DYNSYM


def symbols(elf: bytes) -> dict[str, int | None]:
    """The address of each global symbol, or None if the file does not define it."""
    start, size, count = struct.unpack_from("<I10xHH", elf, 32)
    sections = [struct.unpack_from("<4xI8xIII", elf, start + n * size) for n in range(count)]
    found = {}
    for kind, offset, length, link in sections:
        if kind in _SYMBOL_TABLES:
            for name, address, info, section in struct.iter_unpack("<II4xBxH", elf[offset : offset + length]):
                if info >> 4:
                    at = sections[link][1] + name
                    found[elf[at : elf.index(0, at)].decode()] = address if section else None
    return found
