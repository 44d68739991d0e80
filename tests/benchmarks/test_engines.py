"""Each peer gives right results, and the score that the docs' comparisons rest on."""

from dataclasses import replace

import pytest

from benchmarks import suites
from benchmarks.clock import Clock
from benchmarks.engines import mnn, stock_tvm, tinygrad, yardstick
from benchmarks.layers import Layer
from benchmarks.workloads import Workload

SMALL_LAYER = "96,24,56,1,1"


@pytest.mark.parametrize(
    ("engine", "name", "microseconds", "launches", "conversions"),
    [
        (yardstick, SMALL_LAYER, 23.96, 1, 0),
        (yardstick, "3,64,224,7,2", 206.88, 1, 0),
        (tinygrad, SMALL_LAYER, 19.19, 1, 1),
        (stock_tvm, "64,64,56,3,1", 1052.52, 2, 2),
        (stock_tvm, "576,576,14,3,2,g576", 1260.24, 1, 0),
    ],
)
def test_a_peer_is_right_and_keeps_its_score(
    engine, name, microseconds, launches, conversions, clock
) -> None:
    timing = engine.measure(Workload.named(name), clock)
    assert timing.error < 1e-2
    assert timing.microseconds == pytest.approx(microseconds, abs=0.01)
    assert (timing.launches, timing.conversion_launches) == (launches, conversions)


@pytest.mark.parametrize("engine", [yardstick, tinygrad])
def test_a_device_can_stand_in_for_the_model(engine, clock: Clock) -> None:
    timing = engine.measure(Workload.named("8,8,8,1,1"), replace(clock, modelled=False))
    assert timing.error < 1e-2
    assert timing.launches == 1


@pytest.mark.parametrize("name", ["5,7,9x14,3,2,n3", "3,21,45x31,3,1,n3"])
def test_the_yardstick_takes_batches_and_ragged_shapes(name: str, clock: Clock) -> None:
    assert yardstick.measure(Workload.named(name), clock).error < 1e-2


@pytest.mark.parametrize(
    ("text", "tile"),
    [
        ("512,512,7,3,1", (2, 1, 1)),
        ("512,256,7,3,1", (1, 1, 1)),
        ("256,256,14,3,1", (2, 1, 2)),
        ("512,512,7,3,1,n4", (2, 2, 2)),
    ],
)
def test_the_yardstick_grows_its_tile_with_the_work(text: str, tile: tuple[int, int, int]) -> None:
    assert yardstick.choose_tile(Layer.parse(text), 740) == tile


@pytest.mark.parametrize("engine", [yardstick, tinygrad])
def test_a_peer_takes_a_matmul_but_no_other_operator(engine, clock: Clock) -> None:
    timing = engine.measure(Workload.named("matmul:37x32x16"), clock)
    assert timing.error < 1e-2
    assert timing.launches == 1
    assert engine.measure(Workload.named("softmax:8x8"), clock) is None


def test_the_yardstick_has_no_entry_for_grouped_convs(clock: Clock) -> None:
    assert yardstick.measure(Workload.named("8,8,8,3,1,g8"), clock) is None


def test_recorded_figures_appear_only_beside_the_model_that_made_them(clock: Clock) -> None:
    workload = Workload.named(SMALL_LAYER)
    assert mnn.measure(workload, clock)
    assert mnn.measure(workload, replace(clock, gpu=750)) is None
    assert mnn.measure(workload, replace(clock, modelled=False)) is None
    assert set(mnn.RECORDED) <= {
        *suites.DENSE_LAYERS,
        *suites.DEPTHWISE_LAYERS,
        *suites.NETWORKS,
        *suites.MATMULS,
        *suites.QUANTIZED_GEMVS,
    }


def test_a_cpu_is_never_timed(clock: Clock) -> None:
    assert Clock.choose(clock.device.id).modelled == (clock.device.kind != "gpu")
