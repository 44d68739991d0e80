"""Results as JSON or as a table."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from .launch import Launch
from .roofline import Cost, Gpu

Result = tuple[Launch, Cost | str]  # a string says why the launch could not be scored
COLUMNS = {
    "half": ["half"],
    "full": ["full"],
    "special": ["special"],
    "texels": ["texel"],
    "loads": ["load"],
    "load B": ["load_bytes"],
    "stores": ["store", "image_store"],
    "local": ["local_load", "local_store"],
    "private": ["private_load", "private_store"],
}
HEADER = ["kernel", "global", "local", "regs", "waves", "resident", *COLUMNS, "limit", "us"]


def summary(gpu: Gpu, results: list[Result], captured: int) -> dict[str, Any]:
    """`microseconds` is null unless every launch was scored."""
    costs = [cost for _, cost in results if isinstance(cost, Cost)]
    launches = [
        dict(
            kernel=launch.kernel,
            global_size=launch.global_size,
            local_size=launch.local_size,
            **asdict(cost) if isinstance(cost, Cost) else {"unsupported": cost},
        )
        for launch, cost in results
    ]
    unsupported = len(results) - len(costs)
    return {
        "gpu": gpu.gpu_id,
        "microseconds": None if unsupported else sum(cost.microseconds for cost in costs),
        "captured": captured,
        "unsupported": unsupported,
        "counts": sum((Counter(cost.counts) for cost in costs), Counter()),
        "launches": launches,
    }


def table(gpu: Gpu, results: list[Result], captured: int) -> str:
    rows = [HEADER, *(_row(launch, cost) for launch, cost in results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    notes = (f"UNSUPPORTED {launch.kernel}: {cost}" for launch, cost in results if isinstance(cost, str))
    total = summary(gpu, results, captured)["microseconds"]
    verdict = "no total, as some are unsupported" if total is None else f"{total:.1f} us modelled"
    footer = f"a{gpu.gpu_id}, {len(results)} of {captured} launches, counts per work-item: {verdict}"
    return "\n".join([*lines, *dict.fromkeys(notes), footer])


def _row(launch: Launch, cost: Cost | str) -> list[str]:
    sizes = ("x".join(map(str, size)) if size else "auto" for size in (launch.global_size, launch.local_size))
    row = [launch.kernel, *sizes]
    if isinstance(cost, str):
        return row + ["-"] * (len(HEADER) - len(row))
    items = math.prod(launch.global_size)
    per_item = [sum(cost.counts.get(kind, 0) for kind in kinds) / items for kinds in COLUMNS.values()]
    row += [str(cost.registers), f"{cost.waves}x{cost.wave_size}", str(cost.resident_waves)]
    row += [f"{count:.0f}" if count >= 100 else f"{count:.3g}" for count in per_item]
    return [*row, cost.limit, f"{cost.microseconds:.1f}"]
