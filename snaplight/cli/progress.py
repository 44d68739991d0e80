"""Shows on standard error how far a compile has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Progress = Callable[[str, int, int], None]

SECONDS_BETWEEN_LINES = 10.0  # in a log; a shorter compile writes nothing


def progress() -> AbstractContextManager[Progress]:
    return _bar() if sys.stderr.isatty() else nullcontext(_lines())


def _lines() -> Progress:
    last = time.monotonic()

    def report(step: str, done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= SECONDS_BETWEEN_LINES:
            print(f"{step} {done}/{total}", file=sys.stderr)
            last = time.monotonic()

    return report


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import console, progress  # not at the top: only a terminal needs it

    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("Compiling", total=None)
        yield lambda step, done, total: bar.update(task, description=step, completed=done, total=total)
