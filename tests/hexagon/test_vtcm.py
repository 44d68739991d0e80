"""The launcher's DMA spoils its destination at once, and copies only when a wait requires it."""

import numpy as np
import pytest
from tvm import ir, s_tir, te, tirx, topi

import snaplight as sl
from snaplight.analysis.expressions import find, is_call, rewrite
from snaplight.hexagon import pipeline
from snaplight.hexagon.allocation import VTCM
from snaplight.schedule_rules.base import decide
from snaplight.schedule_rules.hexagon.vtcm import plan_staging, stage_in_vtcm
from snaplight.targets import HEXAGONS
from tests.hexagon import floats
from tests.hexagon.support import integers, run

SHAPE = 128, 256, 160
NARROWEST = 2 * 256 * 32 * 2  # bytes in two panels of 32 features


def small(capacity):
    return sl.target("hexagon-v68", vtcm_capacity=capacity)


def test_weights_are_staged_exactly_while_two_panels_fit():
    problem = floats.matmul(*SHAPE)
    fits, spills = (floats.check(*problem, target=small(NARROWEST - less)) for less in (0, 1))
    assert "in VTCM" in fits.kernels[0].plan and "dma_wait" in fits.assembly
    assert "in DDR" in spills.kernels[0].plan and "exceed" in spills.kernels[0].plan
    assert "dma_" not in spills.assembly and "alloc_nd" not in spills.assembly
    floats.assert_tight_qfloat_loops(fits.assembly)


def test_a_plan_for_more_vtcm_than_the_chip_has_fails():
    func, arrays, _ = floats.matmul(*SHAPE)
    scheduled = decide(func, sl.hexagon_rules(), small(NARROWEST)).func.with_attr("tirx.is_scheduled", True)
    with pytest.raises(sl.SnaplightError, match="VTCM"):
        run(scheduled, *arrays, target=small(NARROWEST - 1))


def test_odd_and_batched_weights_are_staged():
    arrays = a, b = floats.halves((2, 101, 255), (2, 70, 255))
    expected = a.astype("float32") @ b.astype("float32").transpose(0, 2, 1)
    ran = floats.check(floats.function(topi.nn.batch_matmul, a, b), arrays, expected)
    assert "in VTCM" in ran.kernels[0].plan and "dma_wait" in ran.assembly


def staged_sum(tiles):
    """A schedule that is not a rule's: the helper suits any loop over contiguous tiles."""
    source = te.placeholder((tiles, 4, 128), "int8", "source")
    func = te.create_prim_func([source, te.compute(source.shape, lambda *at: source[at] + source[at], "sum")])
    sch = s_tir.Schedule(func)
    tile, row, lane = sch.get_loops("sum")
    stage_in_vtcm(sch, "sum", func.params[0], tile)
    sch.parallel(row)
    sch.vectorize(lane)
    return sch.mod["main"].with_attr("tirx.is_scheduled", True)


@pytest.mark.parametrize("tiles", [2, 3, 5])
def test_two_tiles_are_in_vtcm_at_a_time(tiles):
    array = integers((tiles, 4, 128), "int8")
    assert VTCM in staged_sum(tiles).script()
    np.testing.assert_array_equal(run(staged_sum(tiles), array, target=small(2 * 512)).output, array + array)


@pytest.mark.parametrize("rule", [False, True])
def test_a_missing_wait_gives_a_wrong_result(monkeypatch, rule):
    def without_early_waits(func):
        """The last wait stays: the launcher would report its absence instead of a result."""
        early = [
            call for call in find(func.body, ir.Call) if is_call(call, "dma_wait") and call.args[1].value
        ]
        assert early
        body = rewrite(func.body, ir.Call, lambda call: tirx.const(0) if call in set(early) else call)
        return lower_allocations(func.with_body(body))

    lower_allocations = pipeline.lower_allocations
    monkeypatch.setattr(pipeline, "lower_allocations", without_early_waits)
    array = integers((3, 4, 128), "int8")
    func, arrays, expected = floats.matmul(*SHAPE) if rule else (staged_sum(3), [array], array + array)
    assert not np.allclose(run(func, *arrays).output, expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("tiles", "readers", "packets", "reason"),
    [(1, 64, 1e6, "one tile"), (4, 3, 1e6, "too little"), (4, 64, 100, "too little")],
)
def test_tiles_stay_in_ddr_where_a_copy_cannot_pay(tiles, readers, packets, reason):
    staging = plan_staging(HEXAGONS["hexagon-v68"], 1024, tiles, readers, packets)
    assert not staging.in_vtcm and reason in str(staging)


def requantised(sums, bias):
    return te.compute(
        sums.shape, lambda *at: tirx.max(tirx.min((sums[at] + bias[at[-1]]) >> 11, 127), -128).astype("int8")
    )


def centred(tensor, zero):
    return te.compute(tensor.shape, lambda *at: tensor[at].astype("int32") - zero)


@pytest.mark.parametrize(("m", "k", "n"), [(256, 256, 256), (261, 250, 333)])
def test_integer_weights_are_staged_at_little_cost(m, k, n):
    arrays = a, b, bias = (
        integers((m, k), "uint8"),
        integers((k, n), "int8"),
        integers((n,), "int16").astype("int32"),
    )
    func = floats.function(
        lambda a, b, c: requantised(topi.nn.matmul(centred(a, 3), centred(b, -2)), c), *arrays
    )
    needed = decide(func, sl.hexagon_rules(), sl.target("hexagon-v68")).plan.staging.vtcm_bytes
    staged, direct = (run(func, *arrays, target=small(needed - less)) for less in (0, 1))
    expected = np.clip((a.astype("int32") - 3) @ (b.astype("int32") + 2) + bias >> 11, -128, 127)
    for ran in (staged, direct):
        np.testing.assert_array_equal(ran.output, expected)
    assert "dma_wait" in staged.assembly and "dma_" not in direct.assembly
    assert staged.packets <= 1.03 * direct.packets


def test_an_integer_pointwise_conv_is_staged():
    arrays = x, w = integers((1, 17, 17, 256), "uint8"), integers((1, 1, 256, 384), "int8")
    ran = run(floats.function(lambda x, w: topi.nn.conv2d_nhwc(x, w, 1, 0, 1, "int32"), x, w), *arrays)
    np.testing.assert_array_equal(ran.output, x.astype("int32") @ w[0, 0].astype("int32"))
    assert "dma_wait" in ran.assembly
