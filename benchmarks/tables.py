"""Results as Markdown, which reads in a terminal and pastes into the docs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benchmarks.results import BEST_PEER, LABELS, OURS, RIVALS, Row, Section


def section_tables(section: Section) -> str:
    engines = section.engines
    rows = [[row.name, *(_cell(row, engine, section.networks) for engine in engines)] for row in section.rows]
    errors = [_largest_error(section, engine) for engine in engines]
    unit = "us without conversions / with them (launches)" if section.networks else "us"
    header = [unit, *(LABELS[engine] for engine in engines)]
    times = table([header, *rows, ["largest error", *errors]])
    parts = [f"### {section.title}", times, _speedups(section), _floors(section), _footprints(section)]
    return "\n\n".join(filter(None, parts))


def compile_table(seconds: dict[str, dict[str, float]]) -> str:
    rows = [
        [
            network,
            f"{times['snaplight']:.2f}",
            f"{times['tvm']:.2f}",
            f"{times['snaplight'] / times['tvm']:.2f}",
        ]
        for network, times in seconds.items()
    ]
    return "### Compile time\n\n" + table([["measured seconds", "Snaplight", "Stock TVM", "ratio"], *rows])


def _cell(row: Row, engine: str, with_conversions: bool) -> str:
    timing = row.timings.get(engine)
    if not timing:
        return "failed" if engine in row.failures else ""
    text = _time(timing.microseconds)
    if with_conversions:
        if timing.conversion_launches:
            text += f" / {_time(timing.microseconds + timing.conversion_microseconds)}"
        text += f" ({timing.launches + timing.conversion_launches})"
    return " ".join(filter(None, [text, timing.note, "" if timing.correct else "WRONG"]))


def _largest_error(section: Section, engine: str) -> str:
    errors = [row.timings[engine].error for row in section.rows if engine in row.timings]
    checked = [error for error in errors if error is not None]
    return f"{np.max(checked):.1e}" if checked else ""


def _speedups(section: Section) -> str:
    peers = [BEST_PEER, *(engine for engine in section.engines if engine in RIVALS)]
    ours = [engine for engine in OURS if engine in section.engines]
    header = ["speed-up", *(LABELS[engine] for engine in ours)]
    rows = [
        [f"{row.name} over best peer", *(_ratio(row.speedup(engine, BEST_PEER)) for engine in ours)]
        for row in section.rows
    ]
    means = [
        [
            f"geometric mean over {LABELS.get(peer, peer)}",
            *(_ratio(section.mean_speedup(e, peer)) for e in ours),
        ]
        for peer in peers
    ]
    filled = [row for row in (*rows, *means) if any(row[1:])]
    return table([header, *filled]) if filled else ""


def _floors(section: Section) -> str:
    ours = [engine for engine in OURS if engine in section.engines]
    header = ["time over floor", "floor, us", "set by", *(LABELS[engine] for engine in ours)]
    rows = [
        [row.name, _time(floor.microseconds), floor.limit, *(_ratio(row.over_floor(one)) for one in ours)]
        for row in section.rows
        if (floor := row.floor)
    ]
    return table([header, *rows]) if rows else ""


def _footprints(section: Section) -> str:
    engine = next((engine for engine in OURS if engine in section.engines), OURS[0])
    header = [LABELS[engine], "launches a layer", "compile, measured s", "weights, MB", "working memory, MB"]
    rows = [
        [
            row.name,
            str(one.launches_a_layer or ""),
            f"{one.compile_seconds:.1f}",
            *(f"{size / 1e6:.1f}" for size in (one.weight_bytes, one.working_bytes)),
        ]
        for row in section.rows
        if engine in row.timings and (one := row.timings[engine].footprint)
    ]
    return table([header, *rows]) if rows else ""


def _time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.1f}"


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [rows[0], rule, *rows[1:]]))
