"""The tuning benchmark as an SVG plot: a panel for each chip, and a line for each layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from benchmarks.chart import MARGIN, WIDTH, page, text
from benchmarks.tuning import Section

TICKS = (0, 1, 2, 4, 8, 16, 32, 64)  # trials
GRID_LINES = 5
MEAN, LAYER, GRID = "#0b5cad", "#b7bec7", "#e8ebee"
# In pixels.
TOP, HEIGHT, PANEL, AXIS = 96, 220, (WIDTH - 2 * MARGIN) // 2, 44


def draw(sections: Sequence[Section]) -> str:
    shapes = [
        text(MARGIN, 28, "Cost above the exhaustive best, by trials a kernel", size=16, bold=True),
        text(MARGIN, 48, "The default plan is at 0. Grey lines are layers; blue is their geometric mean."),
    ]
    for number, section in enumerate(sections):
        shapes += _panel(section, MARGIN + number * PANEL + AXIS)
    return page(shapes, TOP + HEIGHT + 48)


def _panel(section: Section, left: int) -> Iterator[str]:
    worst = max(curve.excess(0) for curve in section.curves) - 1
    step = max(1, math.ceil(100 * worst / GRID_LINES))  # percent
    width = PANEL - AXIS - MARGIN
    last = max(1, *(len(curve.costs) - 1 for curve in section.curves))

    def x(trials: int) -> float:
        return left + width * math.log1p(trials) / math.log1p(last)

    def y(excess: float) -> float:
        return round(TOP + HEIGHT * (1 - 100 * (excess - 1) / (step * GRID_LINES)), 1)

    def line(excess: Callable[[int], float], colour: str, thickness: float) -> str:
        """Steps, since a cost holds until the next trial."""
        steps = (f"H{x(n):.1f}V{y(excess(n))}" for n in range(1, last + 1) if excess(n) != excess(n - 1))
        path = f"M{left},{y(excess(0))}{''.join(steps)}H{left + width}"
        return f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{thickness}"/>'

    yield text(left, TOP - 16, section.title, size=14, bold=True)
    for percent in range(0, step * GRID_LINES + 1, step):
        level = y(1 + percent / 100)
        yield f'<path d="M{left},{level}h{width}" stroke="{GRID}"/>'
        yield text(left - AXIS + 6, level + 4, f"+{percent}%", size=11)
    for trials in [*(tick for tick in TICKS if tick < last), last]:
        yield text(x(trials) - 3 * len(str(trials)), TOP + HEIGHT + 16, str(trials), size=11)
    yield text(left + width / 2 - 40, TOP + HEIGHT + 34, "trials a kernel", size=11)
    for curve in section.curves:
        yield line(curve.excess, LAYER, 1)
    yield line(section.excess, MEAN, 2.5)
