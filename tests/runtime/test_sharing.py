"""Tensors share storage only when their lives do not overlap."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snaplight as sl
from benchmarks import models
from snaplight.runtime.backend import DriverError
from snaplight.runtime.checks import sharing_on
from snaplight.runtime.devices import find_device
from snaplight.runtime.opencl import OpenCLRunner, _LocalBackend
from snaplight.runtime.plan import Buffer, Image, Launch, LaunchPlan, Port
from snaplight.runtime.sharing import Arena, Pool, lifetimes, live_peak_bytes, span_bytes
from tests.runtime.test_opencl import scale_plan
from tests.support import assert_close, random

MEMORIES = st.builds(Buffer, st.integers(0, 20000)) | st.builds(
    Image, st.sampled_from([7, 70]), st.sampled_from([3, 9]), st.just(1), st.just("float16"), st.just(False)
)


@st.composite
def plans(draw):
    memories = draw(st.lists(MEMORIES, min_size=2, max_size=12))
    numbers = st.integers(0, len(memories) - 1)
    uses = draw(st.lists(st.lists(numbers, min_size=1, max_size=3), max_size=12))
    launches = tuple(Launch(0, tuple(used), (1, 1, 1), (1, 1, 1)) for used in uses)
    inputs, outputs = ((Port("port", (), "uint8", draw(numbers)),) for _ in range(2))
    return LaunchPlan((), tuple(memories), {}, inputs, outputs, launches)


@given(plans())
@settings(derandomize=True, deadline=None)
def test_tensors_that_are_alive_together_do_not_overlap(plan):
    lives, arena, pool = lifetimes(plan), Arena.of(plan), Pool.of(plan)
    ends = {n: offset + span_bytes(plan.memories[n]) for n, offset in arena.offsets.items()}
    assert max(ends.values()) <= arena.nbytes
    for number, slot in pool.slots.items():
        wanted, given_ = plan.memories[number], pool.objects[slot]
        assert given_ == wanted if isinstance(wanted, Image) else given_.nbytes >= wanted.nbytes
    for one, other in itertools.combinations(lives, 2):
        if set(lives[one]) & set(lives[other]):
            assert ends[one] <= arena.offsets[other] or ends[other] <= arena.offsets[one]
            assert pool.slots[one] != pool.slots[other]


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "squeezenet"])
def test_a_network_takes_little_more_than_its_live_tensors(name):
    plan = sl.compile(models.load(name), dtype="float16").plan
    assert Arena.of(plan).nbytes <= 1.25 * live_peak_bytes(plan)


def test_the_runner_uses_one_buffer_where_the_device_allows():
    plan = sl.compile(models.load("squeezenet", size=96)).plan
    assert isinstance(OpenCLRunner(plan, "intel").sharing, Arena)


def test_a_device_that_refuses_the_arenas_alignment_gets_separate_objects(monkeypatch):
    def refusing(*_):
        raise DriverError("clCreateSubBuffer failed: MISALIGNED_SUB_BUFFER_OFFSET")

    monkeypatch.setattr(_LocalBackend, "sub_buffer", refusing)
    plan, x = replace(scale_plan((1024,)), memories=(Buffer(4096),) * 3), random((1024,))
    assert isinstance(sharing_on(plan, find_device("intel")), Arena)
    runner = OpenCLRunner(plan, "intel")
    assert isinstance(runner.sharing, Pool)
    assert_close(runner.run([x])[0], 6 * x)
