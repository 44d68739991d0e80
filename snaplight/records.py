"""The records file: one JSON object for each tuning trial. docs/tuning.md defines the format.

Every later release must read version 1 and apply it. A field may be added, but never renamed or given
another meaning.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from snaplight.errors import InputError
from snaplight.files import checked_path

VERSION = 1
MARK = "snaplight_record"  # the field that holds the version; each record has it, so files can be joined

Data: TypeAlias = Mapping[str, Any]  # JSON

_OPENING = f'{{"{MARK}": '
_BETWEEN = re.compile(r"[\s\ufeff\x1a]*")  # joined files keep their byte order marks, and DOS's end marks
_NONE = type(None)
_FIELDS: dict[str, tuple[type, ...]] = {
    "rule": (str,),
    "problem": (dict,),
    "dtype": (str,),
    "target": (str,),
    "limits": (dict,),
    "device": (str,),
    "chip": (str, _NONE),
    "plan": (dict,),
    "unit": (str,),
    "cost": (int, float, _NONE),
    "relative": (int, float, _NONE),
    "failure": (str, _NONE),
}


def canonical(*values: object) -> str:
    """Text that is equal for equal data."""
    return json.dumps(values, sort_keys=True)


@dataclass(frozen=True)
class Record:
    rule: str
    problem: Data
    dtype: str
    target: str  # that the plan was made for
    limits: Data  # of that target
    device: str  # that measured it
    chip: str | None  # which that device is, or stands for; None for a CPU
    plan: Data
    unit: str
    cost: float | None = None
    relative: float | None = None  # the cost over the default plan's; unlike `cost`, it does not drift
    failure: str | None = None

    @cached_property
    def key(self) -> str:
        return canonical(self.rule, self.problem, self.dtype)

    @cached_property
    def plan_key(self) -> str:
        return canonical(self.plan)

    def line(self) -> str:
        return json.dumps({MARK: VERSION, **asdict(self)}, allow_nan=False) + "\n"


class Records:
    """Records by kernel."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._by_key: dict[str, list[Record]] = {}
        self.extend(records)

    def extend(self, records: Iterable[Record]) -> None:
        for record in records:
            self._by_key.setdefault(record.key, []).append(record)

    def of(self, key: str) -> Sequence[Record]:
        return self._by_key.get(key, ())


AnyRecords: TypeAlias = str | os.PathLike | Records | None


def records_of(source: AnyRecords) -> Records | None:
    if source is None or isinstance(source, Records):
        return source
    return Records(read_records(source))


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    try:
        data = Path(checked_path(path)).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return parse(decode(data, path), path)[0]


def decode(data: bytes, path: object) -> str:
    try:
        return data.decode(json.detect_encoding(data).removesuffix("-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not a records file: it is not UTF-8 text") from error


def parse(text: str, path: object, start: int = 0) -> tuple[list[Record], int]:
    """The records from `start`, and where they end: before a last line whose writing was cut short."""
    records: list[Record] = []
    decoder = json.JSONDecoder(parse_float=_number)
    while (start := _next_record(text, start)) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if _is_cut_short(text[start:]):
                break
            raise _refusal(text, path, start, "it is not a tuning record: mend or delete it") from error
        if fault := _fault(value):
            raise _refusal(text, path, start, fault)
        records.append(Record(**{name: value.get(name) for name in _FIELDS}))
        start = end
    return records, start


def winner(records: Sequence[Record]) -> Record | None:
    """The fastest, and of equals the first. A plan that failed once does not count."""
    failed = {record.plan_key for record in records if record.failure is not None}
    passed = (record for record in records if record.plan_key not in failed)
    return min(passed, key=lambda record: record.relative or math.inf, default=None)


def _number(text: str) -> float:
    """Some tools write 4 as 4.0, and it must still be the same key."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _next_record(text: str, start: int) -> int:
    gap = _BETWEEN.match(text, start)
    return gap.end() if gap else start


def _is_cut_short(rest: str) -> bool:
    return _OPENING.startswith(rest[: len(_OPENING)]) and not re.search(r"[\r\n]", rest)


def _fault(value: object) -> str | None:
    if not isinstance(value, dict) or type(value.get(MARK)) is not int or value[MARK] < 1:
        return "it is not a tuning record: mend or delete it"
    if value[MARK] > VERSION:
        return f"the record is of version {value[MARK]}, and this release reads {VERSION}: upgrade Snaplight"
    wrong = [name for name, types in _FIELDS.items() if type(value.get(name)) not in types]
    if not wrong and value.get("failure") is None:
        wrong = [name for name in ("cost", "relative") if not 0 < (value.get(name) or 0) < math.inf]
    return f"the record's {wrong[0]!r} is missing or wrong: mend or delete it" if wrong else None


def _refusal(text: str, path: object, start: int, fault: str) -> InputError:
    line = len(re.findall(r"\r\n?|\n", text[:start])) + 1
    return InputError(f"{path}, line {line}: {fault}")
