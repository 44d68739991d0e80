"""The public default schedules, and which functions the rules leave alone."""

import numpy as np
import pytest
import tvm
from tvm import s_tir, te, topi
from tvm.s_tir import dlight
from tvm.script import tirx as T
from tvm.target import Target

import snaplight as sl
from tests.support import assert_close, prim_func, random, run, scheduled

SHAPE = (2, 3, 5, 6, 4)


def pooling():
    """Pad, sum over a window, and scale. The blocks' names are no guide."""
    x = te.placeholder(SHAPE, name="x")
    padded, k = topi.nn.pad(x, (0, 0, 0, 1, 0), name="root_"), te.reduce_axis((0, 3))
    sums = te.compute(SHAPE, lambda n, s, i, j, c: te.sum(padded[n, s, i, j + k, c], k), "pad")
    result = te.compute(SHAPE, lambda *at: sums[at] * 2, "sum")
    return prim_func(x, result, scopes=["global.texture"] * 2)


def check_pooling(sch, launches):
    model, x = sl.compile(sch.mod), random(SHAPE)
    padded = np.pad(x, [(0, 0)] * 3 + [(1, 1), (0, 0)])
    assert [kernel.rule for kernel in model.kernels] == ["none"] * launches
    assert_close(run(model, x)[0], 2 * sum(padded[:, :, :, k : k + 6] for k in range(3)))
    return model


def names(sch, blocks):
    return [sch.get(block).name_hint for block in blocks]


def test_inlining_then_the_default_schedule():
    sch = s_tir.Schedule(pooling())
    remaining = sl.schedule_inline_blocks(sch)
    assert names(sch, remaining) == ["pad", "sum"]
    sl.schedule_default(sch, remaining)
    check_pooling(sch, launches=2)


def test_only_the_given_blocks_are_inlined():
    sch = s_tir.Schedule(pooling())
    assert names(sch, sl.schedule_inline_blocks(sch, blocks=[sch.get_sblock("pad")])) == ["pad"]
    assert sl.schedule_inline_blocks(sch, []) == []
    sl.schedule_default(sch)
    check_pooling(sch, launches=3)


def test_the_fallback_finishes_what_a_user_began():
    sch = s_tir.Schedule(pooling())
    block = sch.get_sblock("sum")
    *outer, _ = sch.get_loops(block)
    sch.bind(sch.fuse(*outer[:2]), "blockIdx.x")
    sch.bind(sch.fuse(*outer[2:]), "threadIdx.x")
    with sl.target(max_num_threads=16):
        sl.schedule_fallback(sch, block)
    assert [kernel.local_size[0] for kernel in check_pooling(sch, launches=2).kernels] == [16, 30]


def test_the_rules_finish_a_partly_scheduled_function():
    sch = s_tir.Schedule(pooling())
    with sl.target(max_num_threads=10):
        sl.schedule_default(sch, sch.get_sblock("sum"))
    model = check_pooling(s_tir.Schedule(scheduled(sch.mod["main"])), launches=2)
    assert [kernel.local_size[0] for kernel in model.kernels] == [128, 10]


def test_the_fallback_leaves_a_users_staging_in_place():
    sch = s_tir.Schedule(pooling())
    sch.set_scope("pad", 0, "local")
    sl.schedule_default(sch, sch.get_sblock("sum"))
    sch.compute_at("pad", sch.get_loops("sum")[1])
    sl.schedule_fallback(sch, None)
    assert len(check_pooling(sch, launches=1).plan.memories) == 2


@pytest.mark.parametrize("others", [[], ["second"]])
def test_a_schedule_of_a_function_that_is_not_main(others):
    sch = s_tir.Schedule(
        tvm.IRModule({name: pooling().without_attr("global_symbol") for name in ["first", *others]})
    )
    if others:
        sch.work_on("first")
    sl.schedule_fallback(sch)
    check_pooling(s_tir.Schedule(sch.mod["first"]), launches=2)


@T.prim_func(s_tir=True)
def calls_the_runtime(x: T.Buffer((4,), "int64")):
    x[0] = T.int64(1)
    T.call_packed("somewhere", x.data)


@pytest.mark.parametrize(
    "func",
    [
        pooling().with_attr("tirx.is_host_func", True),
        pooling().with_attr("target", Target("llvm")),
        pooling().with_attr("tirx.is_scheduled", True),
        scheduled(pooling(), [dlight.gpu.Fallback()]).without_attr("tirx.is_scheduled"),
        calls_the_runtime,
    ],
    ids=["host", "host target", "marked", "has threads", "calls the runtime"],
)
def test_host_and_scheduled_functions_are_untouched(func):
    assert scheduled(func).same_as(func)


@pytest.mark.parametrize("target", ["llvm", "opencl", "vulkan", "qcom/adreno-vulkan-texture"])
def test_other_targets_are_untouched(target):
    assert {rule.apply(pooling(), Target(target), False) for rule in sl.adreno_rules()} == {None}


def test_a_kernel_with_too_many_arguments_is_refused():
    parts = [te.placeholder((1, 3), name=f"x{n}") for n in range(9)]
    with pytest.raises(sl.LoweringError, match="takes 10 arguments, but the target allows 8"):
        sl.compile(prim_func(*parts, topi.concatenate(parts)), sl.target(max_function_args=8))
