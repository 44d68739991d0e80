"""Results as an SVG bar chart: a panel for each section, and a group of bars for each row."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from benchmarks.results import LABELS, OURS_FP16, OURS_FP32, Results, Row, Section, Timing

# Stock TVM is left out: its bars would flatten the others, and the model may overprice it.
COLOURS = {
    OURS_FP16: "#0b5cad",
    OURS_FP32: "#6db1f2",
    "mnn": "#d9822b",
    "yardstick": "#7d8590",
    "tinygrad": "#c4c9cf",
}

FONT = "Helvetica, Arial, sans-serif"

# In pixels.
WIDTH, MARGIN = 860, 20
COLUMNS, NAME_WIDTH, BAR_WIDTH = 2, 160, 170
BAR_HEIGHT, ROW_GAP, LINE_HEIGHT = 12, 12, 24
LETTER_WIDTH = 6.5


def draw(results: Results) -> str:
    sections = [section for section in results.sections if any(map(_bars, section.rows))]
    sections.sort(key=lambda section: not section.networks)
    shapes = [
        text(MARGIN, 28, "Microseconds, fp16 storage: shorter is better", size=16, bold=True),
        text(MARGIN, 48, f"Times are {results.clock}. Each group has its own scale."),
        text(MARGIN, 64, "A layer is input channels, output channels, size, filter and stride."),
        *_legend(sections, top=78),
    ]
    top = 100
    for section in sections:
        shapes.append(text(MARGIN, top + 16, section.title, size=14, bold=True))
        top += LINE_HEIGHT
        for start in range(0, len(section.rows), COLUMNS):
            rows = section.rows[start : start + COLUMNS]
            for column, row in enumerate(rows):
                shapes += _group(row, MARGIN + column * (WIDTH - 2 * MARGIN) // COLUMNS, top)
            top += max(len(_bars(row)) for row in rows) * BAR_HEIGHT + ROW_GAP
    return page(shapes, top + ROW_GAP)


def page(shapes: list[str], height: int) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="{FONT}" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="#ffffff"/>',  # keeps it legible on a dark page
            *shapes,
            "</svg>\n",
        ]
    )


def _bars(row: Row) -> dict[str, Timing]:
    return {engine: row.timings[engine] for engine in COLOURS if row.microseconds(engine)}


def _legend(sections: list[Section], top: int) -> Iterator[str]:
    shown = {engine for section in sections for row in section.rows for engine in _bars(row)}
    left: float = MARGIN
    for engine in (engine for engine in COLOURS if engine in shown):
        yield _bar(left, top, BAR_HEIGHT, engine)
        yield text(left + BAR_HEIGHT + 4, top + 10, LABELS[engine])
        left += 3 * BAR_HEIGHT + LETTER_WIDTH * len(LABELS[engine])


def _group(row: Row, left: int, top: int) -> Iterator[str]:
    bars = _bars(row)
    longest = max((timing.microseconds for timing in bars.values()), default=1)
    yield text(left, top + 10, row.name)
    for index, (engine, timing) in enumerate(bars.items()):
        y, length = top + index * BAR_HEIGHT, BAR_WIDTH * timing.microseconds / longest
        yield _bar(left + NAME_WIDTH, y, length, engine)
        label = f"{timing.microseconds:,.0f} {timing.note}".strip()
        yield text(left + NAME_WIDTH + length + 4, y + 9, label, size=10)


def _bar(x: float, y: float, length: float, engine: str) -> str:
    return (
        f'<rect x="{x:g}" y="{y:g}" width="{length:.1f}" height="{BAR_HEIGHT - 1}" fill="{COLOURS[engine]}"/>'
    )


def text(x: float, y: float, words: str, size: int = 12, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:g}" font-size="{size}"{weight}>{escape(words)}</text>'
