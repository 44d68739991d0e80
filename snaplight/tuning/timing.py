"""Compares two plans on a device whose clock drifts."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable

Timer = Callable[[int], float]  # from a number of repeats to the median microseconds, after a warm-up

ROUNDS = 5
MOST_REPEATS = 8
SAMPLE_MICROSECONDS = 20_000  # a slow kernel is repeated less
CLEARLY_SLOWER = 1.15  # twice in a row, and the other rounds are spared
TIE = 0.99  # a smaller gain is noise, and the incumbent stays


def time_alone(timer: Timer) -> float:
    repeat = _repeats(timer)
    return statistics.median(timer(repeat) for _ in range(3))


def time_against(candidate: Timer, best: Timer) -> tuple[float, float]:
    """The candidate's time, and that over the best's.

    Each round runs best, candidate, candidate, best, which cancels a steady drift. The median of the rounds
    drops one in which the clock jumped.
    """
    repeat, times, ratios = _repeats(best), [], []
    for _ in range(ROUNDS):
        before, first, second, after = (timer(repeat) for timer in (best, candidate, candidate, best))
        times += [first, second]
        ratios.append(math.sqrt(first * second / (before * after)))
        if len(ratios) > 1 and min(ratios) > CLEARLY_SLOWER:
            break
    ratio = statistics.median(ratios)
    return statistics.median(times), 1.0 if TIE < ratio < 1 else ratio


def _repeats(timer: Timer) -> int:
    return max(1, min(MOST_REPEATS, int(SAMPLE_MICROSECONDS / timer(1))))
