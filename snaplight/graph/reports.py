"""What the compiler decided for each launch, and why."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from snaplight.runtime.plan import Triple


@dataclass(frozen=True)
class KernelReport:
    name: str
    rule: str
    plan: str
    storage: str  # the scope of its first output
    image: str  # that output's width x height x layers, if it is an image
    storage_reason: str
    declined: dict[str, str]  # why each earlier rule did not take it
    global_size: Triple
    local_size: Triple
    estimated_microseconds: float | None  # the planner's model of the target, not a measurement
    converts: bool  # it only changes the layout of a model input or output


def kernel_table(reports: Sequence[KernelReport], measured: Sequence[float] | None = None) -> str:
    header = ["#", "kernel", "rule", "storage", "image", "plan", "group", "est. us"]
    rows = [
        [
            *(str(number), one.name, one.rule, one.storage.removeprefix("global."), one.image, one.plan),
            "x".join(str(size) for size in one.local_size if size > 1) or "1",
            "" if one.estimated_microseconds is None else f"{one.estimated_microseconds:.0f}",
        ]
        for number, one in enumerate(reports, 1)
    ]
    if measured is not None:
        header.append("device us")
        rows = [[*row, f"{time:.0f}"] for row, time in zip(rows, measured, strict=True)]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    aligns = [">" if title == "#" or title.endswith(" us") else "<" for title in header]
    lines = ["  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in (header, *rows)]
    return "\n".join(lines)


def kernel_reasons(reports: Sequence[KernelReport]) -> str:
    lines = []
    for one in {report.name: report for report in reports}.values():
        lines += [f"{one.name}:", f"  stored in {one.storage}: {one.storage_reason}"]
        lines += [f"  not the {rule} rule: {reason}" for rule, reason in one.declined.items()]
    return "\n".join(lines)
