"""A few seeds of what `python -m tests.fuzz` runs at length."""

from dataclasses import replace

import pytest

from tests.fuzz.recipes import Recipe, recipe_of
from tests.fuzz.trials import trial
from tests.fuzz.workers import Worker

SEEDS = {"adreno": range(24), "hexagon": range(2, 7)}
DEVICES = ["intel", "pocl", "oclgrind"]


def assert_right(outcome, recipe):
    assert outcome.verdict in ("passed", "vague"), f"{outcome.cause}\n{recipe}\n{outcome.details}"


@pytest.mark.parametrize(("target", "seed"), [(name, seed) for name, own in SEEDS.items() for seed in own])
def test_a_random_graph(target, seed):
    recipe = recipe_of(target, seed)
    assert_right(trial(recipe), recipe)


@pytest.mark.parametrize(("target", "count"), [("adreno", 12), ("hexagon", 3)])
def test_random_functions(target, count):
    for seed in range(count):
        recipe = recipe_of(target, seed, ["function"])
        assert_right(trial(recipe), recipe)


def test_three_implementations_agree_and_oclgrind_is_silent():
    with Worker(DEVICES) as worker:
        for seed, kind in enumerate(["vision", "transformer", "transformer", "mixed"]):
            drawn = recipe_of("adreno", seed, [kind])
            recipe = replace(drawn, steps=drawn.steps[:2], largest=9, precision=Recipe.precision)
            assert_right(outcome := worker.trial(recipe), recipe)
            assert sum(one.startswith("device ") for one in outcome.hit) == len(DEVICES)
