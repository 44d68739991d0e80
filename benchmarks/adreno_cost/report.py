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
    rows = [["kernel", "global", "local", "regs", "waves", "resident", *COLUMNS, "limit", "us"]]
    notes = []
    for launch, cost in results:
        row = [
            launch.kernel,
            *(
                "x".join(map(str, size)) if size else "auto"
                for size in (launch.global_size, launch.local_size)
            ),
        ]
        if isinstance(cost, Cost):
            per_item = [
                sum(cost.counts.get(kind, 0) for kind in kinds) / math.prod(launch.global_size)
                for kinds in COLUMNS.values()
            ]
            row += [
                str(cost.registers),
                f"{cost.waves}x{cost.wave_size}",
                str(cost.resident_waves),
                *(f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in per_item),
                cost.limit,
                f"{cost.microseconds:.1f}",
            ]
        else:
            notes.append(f"UNSUPPORTED {launch.kernel}: {cost}")
        rows.append(row + ["-"] * (len(rows[0]) - len(row)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    total = summary(gpu, results, captured)["microseconds"]
    verdict = "no total, as some are unsupported" if total is None else f"{total:.1f} us modelled"
    return "\n".join(
        [
            *lines,
            *dict.fromkeys(notes),
            f"a{gpu.gpu_id}, {len(results)} of {captured} launches, counts per work-item: {verdict}",
        ]
    )
