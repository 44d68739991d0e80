"""A phone's clock drifts, and must not choose the winner."""

import itertools
import random

import pytest

from snaplight.tuning.timing import time_against

CLOCKS = {
    "throttles": lambda step: 1.08**step,
    "wakes up": lambda step: 1 + 2 * 0.9**step,
    "jumps": lambda step: 1 if step < 4 else 3,
    "is noisy": lambda step: 1 + 0.02 * random.Random(step).random() + 4 * (step == 6),
}


def timers(clock, *costs):
    steps = itertools.count()
    return [lambda _repeat, cost=cost: cost * clock(next(steps)) for cost in costs]


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("ratio", [0.95, 1.05])
def test_a_drifting_clock_leaves_the_ratio_alone(clock, ratio):
    _, measured = time_against(*timers(CLOCKS[clock], 100 * ratio, 100))
    assert measured == pytest.approx(ratio, abs=0.015)


def test_a_gain_within_noise_is_a_tie():
    assert time_against(*timers(lambda _: 1, 99.5, 100)) == (99.5, 1)
