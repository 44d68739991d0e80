from dataclasses import replace

import pytest

from benchmarks.scoring import score_plan
from snaplight.runtime.plan import Buffer, Kernel, Launch, LaunchPlan, Scalar

SUM = Kernel(
    "sum",
    """__kernel void sum(__global const float* a, __global const float* b, __global float* y, int n) {
        float total = 0;
        for (int i = 0; i < n; ++i) total += a[i] * b[i];
        y[get_global_id(0)] = total;
    }""",
)
ITEMS, BYTES = 256, 1024


def plan_of(*launches: tuple[int, int, int, int]) -> LaunchPlan:
    """Each launch is three memories and a trip count."""
    made = (
        Launch(0, (*memories, Scalar(n, "int32")), (ITEMS, 1, 1), (64, 1, 1)) for *memories, n in launches
    )
    return LaunchPlan((SUM,), (Buffer(BYTES),) * 4, {}, (), (), tuple(made))


def test_scalars_reach_the_model() -> None:
    costs = score_plan(plan_of((0, 1, 2, 3), (0, 1, 2, 5)))
    assert [cost.counts["load"] for cost in costs] == [2 * 3 * ITEMS, 2 * 5 * ITEMS]


def test_launches_that_differ_only_in_which_memories_they_use_are_scored_once() -> None:
    first, second = score_plan(plan_of((0, 1, 2, 3), (1, 2, 3, 3)))
    assert first is second


def test_a_memory_that_is_passed_twice_is_fetched_once() -> None:
    costs = score_plan(plan_of((0, 1, 2, 3), (0, 0, 2, 3)))
    assert [cost.dram_bytes for cost in costs] == pytest.approx([3 * BYTES, 2 * BYTES])


def test_a_launch_with_an_empty_grid_costs_nothing() -> None:
    plan = plan_of((0, 1, 2, 3))
    (launch,) = plan.launches
    skipped, ran = score_plan(replace(plan, launches=(replace(launch, global_size=(0, 1, 1)), launch)))
    assert skipped.microseconds == 0 < ran.microseconds
