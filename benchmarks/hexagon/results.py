"""The counts of a run, as Markdown and as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from benchmarks.tables import table


@dataclass
class Row:
    name: str
    limit: int  # the packets that the multiplies alone need, or for an add the loads
    packets: int | None = None  # Snaplight's, with conversions
    conversion_packets: int = 0  # of launches that only repack the model's input or output
    steps: int | None = None  # the largest difference of a layer from onnxruntime
    error: float | None = None  # of a whole network, as a fraction of its largest output
    unscheduled: int | None = None  # stock TVM; for a network, only its convs
    intrinsic: int | None = None  # stock TVM with its `vrmpy` intrinsic
    by_hand: int | None = None  # recorded
    failures: dict[str, str] = field(default_factory=dict)  # by engine; a wrong result is one


Sections = Mapping[str, Sequence[Row]]


def to_json(chip: str, sections: Sections) -> str:
    rows = {title: [asdict(row) for row in section] for title, section in sections.items()}
    return json.dumps({"target": chip, "unit": "packets counted in qemu", "sections": rows}, indent=1) + "\n"


def to_markdown(title: str, rows: Sequence[Row]) -> str:
    """Without the columns that are empty."""
    cells = [_cells(row) for row in rows]
    columns = [name for name in cells[0] if any(row[name] for row in cells)]
    return f"### {title}\n\n" + table([columns, *([row[name] for name in columns] for row in cells)])


def _cells(row: Row) -> dict[str, str]:
    def count(packets: int | None, engine: str = "") -> str:
        return "failed" if engine in row.failures else f"{packets:,}" if packets else ""

    def with_ratio(packets: int | None) -> str:
        return f"{packets:,} ({packets / max(row.limit, 1):.2f}x)" if packets else ""

    right = None if "snaplight" in row.failures else row.packets
    return {
        "packets": row.name,
        "Issue limit": count(row.limit),
        "Snaplight": with_ratio(right and right - row.conversion_packets) or "failed",
        "With packing": with_ratio(right),
        "Steps": "" if row.steps is None else str(row.steps),
        "Error": "" if row.error is None else f"{row.error:.1e}",
        "TVM, unscheduled": count(row.unscheduled, "unscheduled"),
        "TVM's vrmpy": count(row.intrinsic, "intrinsic"),
        "By hand (recorded)": count(row.by_hand),
    }
