"""Writes results and complaints. They never pass through rich, so no name or path is read as markup."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any


def show(*paragraphs: str) -> None:
    text = "\n\n".join(filter(None, paragraphs))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def show_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def complain(message: str) -> None:
    print(f"snaplight: {printable(message)}", file=sys.stderr)


def printable(text: str) -> str:
    """The text on one line, with nothing in it that a terminal would act on."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def counted(number: int, noun: str, ending: str = "s") -> str:
    return f"{number} {noun}{'' if number == 1 else ending}"
