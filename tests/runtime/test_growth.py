"""Sizes and caches in a plan that is written by hand."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snaplight.errors import DeviceError, InputError
from snaplight.graph.steps import with_step
from snaplight.runtime.backend import DriverError
from snaplight.runtime.formulas import OPERATORS, Formula, evaluate, span_of
from snaplight.runtime.opencl import OpenCLRunner, _LocalBackend
from snaplight.runtime.plan import Buffer, Kernel, Launch, LaunchPlan, Port, Scalar
from snaplight.runtime.sizing import Sizing
from tests.support import assert_close

PLACE = Kernel(
    "place",
    """kernel void place(global float* x, global float* y, int offset) {
        y[offset + get_global_id(0)] = x[get_global_id(0)];
    }""",
)
X = np.arange(1, 9, dtype="float32")


def route(added):
    """Appends x to a cache of 8, and returns all that the cache holds."""
    total, one = Formula("+", "past", added), (1, 1, 1)
    launches = (
        Launch(0, (0, 1, Scalar(4, "int32", "past")), (4, 1, 1), one, (added, 1, 1)),
        Launch(0, (1, 2, Scalar(0, "int32")), (8, 1, 1), one, (total, 1, 1)),
    )
    x, y = Port("x", (4,), "float32", 0, (added,)), Port("y", (8,), "float32", 2, (total,))
    sizing = Sizing({"past": 8} | ({"n": 4} if added == "n" else {}), "past", added)
    return LaunchPlan(
        (PLACE,), (Buffer(16), Buffer(32), Buffer(48)), {}, (x,), (y,), launches, sizing, {"c": 1}
    )


def growing_plan():
    return with_step(route("n"), route(1))


def check_growth(runner):
    for start, stop in [(0, 3), (3, 4), (4, 5), (5, 7)]:
        assert_close(runner.run([X[start:stop]])[0], X[:stop])
    with pytest.raises(InputError, match="hold 7 positions, and 2 more would pass 8, the bound of 'past'"):
        runner.run([X[:2]])
    assert len(runner.profile([X[:1]], 2)) == 2
    assert runner.cached == 7
    assert_close(runner.run([X[7:]])[0], X)
    runner.reset()
    assert_close(runner.run([X[5:]])[0], X[5:])


def check_loss(runner):
    """Of a runner with caches whose connection has just ended."""
    for _ in range(2):
        with pytest.raises(DeviceError, match=r"caches were lost .* call reset\(\)"):
            runner.run([X[:1]])
    runner.reset()
    assert_close(runner.run([X[:2]])[0], X[:2])


@pytest.mark.parametrize("device", ["intel", "pocl", "oclgrind"])
def test_caches_grow_until_they_are_reset(device):
    check_growth(OpenCLRunner(growing_plan(), device, poison=True))


def test_a_failed_run_leaves_the_caches(monkeypatch):
    def failing(*_):
        raise DriverError("lost")

    runner = OpenCLRunner(growing_plan())
    runner.run([X[:2]])
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="lost"):
        patch.setattr(_LocalBackend, "read", failing)
        runner.run([-X[:4]])
    assert_close(runner.run([X[2:5]])[0], X[:5])


def test_a_run_binds_only_what_changed_and_moves_only_real_bytes(monkeypatch):
    runner, calls = OpenCLRunner(growing_plan()), []

    def record(name, note):
        real = getattr(_LocalBackend, name)
        monkeypatch.setattr(_LocalBackend, name, lambda *a: calls.append((name, note(*a))) or real(*a))

    runner.run([X[:2]])
    record("bind", lambda _self, _kernel, _position, value: value)
    record("write", lambda _self, _memory, data, _region: data.nbytes)
    record("read", lambda _self, _memory, nbytes, _region: nbytes)
    runner.reset()
    runner.run([X[:3]])
    runner.run([X[:2]])
    assert calls == [("write", 12), ("read", 12), ("bind", 3), ("write", 8), ("read", 20)]


def test_a_step_shares_kernels_caches_and_equal_constants():
    def weighted(added, *arrays):
        plan = route(added)
        launches = tuple(replace(plan.launches[1], arguments=(n, 2, Scalar(0, "int32"))) for n in (3, 4))
        memories = (*plan.memories, Buffer(32), Buffer(32))
        return replace(plan, memories=memories, constants=dict(enumerate(arrays, 3)), launches=launches)

    plan = with_step(weighted("n", X, -X), weighted(1, 2 * X, X.copy()))
    assert (len(plan.kernels), len(plan.constants), plan.step.caches) == (1, 3, plan.caches)
    assert plan.step.launches[1].arguments[0] == plan.launches[0].arguments[0]
    assert_close(plan.constants[plan.step.launches[0].arguments[0]], 2 * X)
    assert plan.at({"n": 1, "past": 0}).launches[0].arguments == plan.step.launches[0].arguments


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(
    st.recursive(
        st.sampled_from("ab") | st.integers(-4, 4),
        lambda inner: st.builds(Formula, st.sampled_from(list(OPERATORS)), inner, inner),
        max_leaves=6,
    )
)
def test_a_span_holds_every_value(formula):
    least, most = span_of(formula, {"a": (0, 5), "b": (1, 3)})
    assert all(least <= evaluate(formula, {"a": a, "b": b}) <= most for a in range(6) for b in (1, 2, 3))
