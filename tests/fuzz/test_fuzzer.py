"""The fuzzer must see faults, raise no false alarm, and outlive what it tests."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.fuzz.campaigns import Tally, save, shrunk
from tests.fuzz.graphs import Graph
from tests.fuzz.outcomes import Outcome
from tests.fuzz.recipes import Recipe, recipe_of
from tests.fuzz.reference import FLOAT16_NOISE, Estimate, Noise, estimates
from tests.fuzz.steps import KINDS, STEPS
from tests.fuzz.subjects import expected, feeds_of
from tests.fuzz.workers import Worker
from tests.graph.nets import reference


def estimate_of(graph, value, noise, observed=()):
    given = {one.name: Estimate(one.arrays[0]) for one in graph.inputs + graph.constants}
    return estimates(graph.nodes, given, noise, observed)[value.name]


@pytest.mark.parametrize("name", STEPS)
def test_every_step_can_be_taken(name):
    graphs = [Graph(9, [{"n": 3}, {"n": 1}]) for _ in range(8)]
    for seed, graph in enumerate(graphs):
        graph.reseed(seed)
    assert any(graph.grow(STEPS[name]) for graph in graphs)


@pytest.mark.parametrize("target", ["adreno", "hexagon"])
def test_onnxruntime_passes_and_one_misplaced_element_fails(target):
    noticed = []
    for seed in range(25):
        drawn = recipe_of(target, seed, [kind for kind in KINDS if kind != "decoder"])
        recipe = replace(drawn, largest=9, precision=("float32", *drawn.precision[1:]))
        (graph, outputs), rng = recipe.graph(), np.random.default_rng(seed)
        last = len(graph.sizes) - 1
        wanted = expected(recipe, graph, last, {})
        for one, array in zip(
            outputs, reference(graph.model(outputs), feeds_of(recipe, graph, last)), strict=True
        ):
            assert wanted[one.name].fault(array) is None
            for to, source in rng.integers(array.size, size=(5, 2)):
                spoilt = array.copy()
                spoilt.flat[to] = array.flat[source]
                if spoilt.flat[to] != array.flat[to]:
                    noticed.append(wanted[one.name].fault(spoilt) is not None)
    assert np.mean(noticed) > 0.85


def test_tolerance_follows_each_elements_conditioning():
    g = Graph(9)
    x = g.Mul(g.constant([100.0, 1.0, 0.01]), 1.5)
    noise, moved = Noise(FLOAT16_NOISE, FLOAT16_NOISE), g.Relu(g.Transpose(g.input([3, 4])))
    assert not estimate_of(g, moved, noise).tolerance.any()
    large, middling, _ = estimate_of(g, g.Sub(x, g.Identity(x)), noise).tolerance
    assert large > 150 * 2**-11 and middling < 0.05
    assert estimate_of(g, x, noise).fault(np.array([150, np.nan, 0.015])).startswith("has 1 of 3")


def test_a_quantised_layer_is_held_to_one_step_and_only_near_ties():
    g = Graph(9, is_quantized=True)
    x = g.input([40, 30])
    y = g.quantized(g.MatMul(x, g.weights([30, 20], 30))).integers
    steps = estimate_of(g, y, Noise(), {x.integers.name: x.integers.arrays[0]}).tolerance
    assert steps.max() == 1 and steps.mean() < 0.4


def test_a_failure_is_shrunk_and_saved(tmp_path):
    def trial(recipe):
        return Outcome("wrong" if "conv" in dict(recipe.steps) else "passed")

    steps = [("pool", 1), ("conv", 2), ("concat", 3)]
    recipe = Recipe(0, "adreno-740", "vision", steps, largest=40, limits={"max_num_threads": 1})
    simplest, outcome = shrunk(trial, recipe, trial(recipe), tries=30)
    assert simplest == replace(recipe, steps=[("conv", 2)], largest=5, limits={})
    save(tmp_path, simplest, outcome)
    graph, outputs = Recipe(**json.loads((tmp_path / "recipe.json").read_text())).graph()
    assert graph.model(outputs) == onnx.load(tmp_path / "model.onnx")
    (tally := Tally()).add(outcome)
    assert str(tally) == "0 passed, 0 vague, 0 refused, 1 wrong, 0 crashed"


def test_a_worker_outlives_its_process():
    recipe = Recipe(0, "adreno-740", "plain", [("activation", 1)])
    with Worker() as worker:
        assert worker.trial(replace(recipe, steps=[("no such step", 0)])).cause == "the process ended with 1"
        assert worker.trial(recipe).verdict == "passed"
