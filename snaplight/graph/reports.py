"""What the compiler decided for each launch, and why."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from snaplight.runtime.plan import LaunchPlan, Triple

WIDTH = 100  # columns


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
    packets: int | None = None  # on Hexagon, as the emulator counted them in the last run, over all threads
    stand_in: str = ""  # on Hexagon, which other build the emulator runs and counts instead, and why
    tuned: bool = False  # a record chose the plan, and it is not the default one
    plan_reason: str = ""  # what the records say of it, if any were given


def with_packets(reports: Sequence[KernelReport], packets: Sequence[int] | None) -> tuple[KernelReport, ...]:
    if packets is None:
        return tuple(reports)
    return tuple(replace(one, packets=count) for one, count in zip(reports, packets, strict=True))


def plan_report(
    plan: LaunchPlan,
    kernels: Sequence[KernelReport],
    step: Sequence[KernelReport],
    on_hexagon: bool,
    reasons: bool,
) -> str:
    """A plan's table, its bounds, the table of its step, and with `reasons`, why each kernel is as it is."""
    parts, sizing = [packet_table(kernels) if on_hexagon else kernel_table(kernels)], plan.sizing
    if sizing.bounds:
        limits = ", ".join(f"{size!r} up to {bound}" for size, bound in sizing.bounds.items())
        parts.append(f"One plan for {limits}. Images and estimates are for the largest sizes.")
    if plan.step:
        parts += [f"When {sizing.added!r} is 1:", kernel_table(step)]
    if reasons:
        parts.append(kernel_reasons([*kernels, *step]))
    return "\n\n".join(parts)


def kernel_table(reports: Sequence[KernelReport], measured: Sequence[float] | None = None) -> str:
    """A row for each launch. Measured microseconds replace the estimates, which may be for another device."""
    cost = "est. us" if measured is None else "device us"
    times = [one.estimated_microseconds for one in reports] if measured is None else measured
    columns = {
        "#": [str(number) for number in range(1, len(reports) + 1)],
        "kernel": [one.name for one in reports],
        "rule": [one.rule for one in reports],
        "storage": [one.storage.removeprefix("global.") for one in reports],
        "image": [one.image for one in reports],
        "plan": [_plan(one).replace("sum split", "split").replace(" ways", "") for one in reports],
        "group": ["x".join(str(size) for size in one.local_size if size > 1) or "1" for one in reports],
        cost: ["" if time is None else f"{time:.0f}" for time in times],
    }
    text = table(columns, numbers={"#", cost})
    if max(map(len, text.splitlines())) > WIDTH:
        del columns["group"]  # it says the least, and a wrapped table is unreadable
        text = table(columns, numbers={"#", cost})
    return text


def packet_table(reports: Sequence[KernelReport]) -> str:
    """A row for each launch on a Hexagon, with its packets once it has run, and what they mean."""
    marks = {
        text: "*" * n
        for n, text in enumerate(dict.fromkeys(one.stand_in for one in reports if one.stand_in), 1)
    }
    columns = {
        "#": [str(number) for number in range(1, len(reports) + 1)],
        "kernel": [one.name for one in reports],
        "rule": [one.rule for one in reports],
        "plan": [_plan(one) for one in reports],
    }
    notes = [
        f"{mark} In the emulator: {text}. The chip's own code was only compiled."
        for text, mark in marks.items()
    ]
    if counts := [one.packets for one in reports if one.packets is not None]:
        columns["packets"] = [f"{count:,}" for count in counts]
        notes.append(
            f"{sum(counts):,} packets, counted in qemu and summed over all threads. They are not cycles."
        )
    columns[""] = [marks.get(one.stand_in, "") for one in reports]
    return "\n\n".join(filter(None, [table(columns, numbers={"#", "packets"}), "\n".join(notes)]))


def _plan(report: KernelReport) -> str:
    return f"{report.plan}, tuned" if report.tuned else report.plan


def kernel_reasons(reports: Sequence[KernelReport]) -> str:
    """Why each kernel has its storage and its rule. Kernels with the same reasons share an entry."""
    entries: dict[tuple[str, ...], list[str]] = {}
    for one in {report.name: report for report in reports}.values():
        declined = (f"  not the {rule} rule: {reason}" for rule, reason in one.declined.items())
        stored = [f"  stored in {one.storage}: {one.storage_reason}"] if one.storage_reason else []
        recorded = [f"  {one.plan_reason}"] if one.plan_reason else []
        if reasons := (*stored, *declined, *recorded):
            entries.setdefault(reasons, []).append(one.name)
    lines = []
    for reasons, names in entries.items():
        lines += [*textwrap.wrap(f"{', '.join(names)}:", WIDTH), *reasons]
    return "\n".join(lines)


def table(columns: Mapping[str, Sequence[str]], numbers: Collection[str]) -> str:
    """Plain text, with the columns that `numbers` names aligned to the right."""
    padded = []
    for title, cells in columns.items():
        width, pad = max(map(len, (title, *cells))), str.rjust if title in numbers else str.ljust
        padded.append([pad(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
