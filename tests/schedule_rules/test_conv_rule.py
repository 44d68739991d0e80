"""The conv rule on TOPI's NCHW4c conv, in a user's own module."""

import math
import re
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import tvm
from tvm import s_tir, te, topi
from tvm.s_tir import dlight

import snaplight as sl
from snaplight.analysis.expressions import rewrite
from snaplight.schedule_rules.adreno import Conv, Fallback, Reduction
from tests.support import assert_close, conv2d, prim_func, random_inputs, run, scheduled

TEXTURE, WEIGHT = "global.texture", "global.texture-weight"


@dataclass(frozen=True)
class Layer:
    data: tuple = (1, 8, 7, 9)
    features: int = 12
    taps: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1, 1, 1)
    dilation: tuple = (1, 1)
    groups: int = 1
    weight_rank: int = 5
    dtype: str = "float32"
    fused: bool = True  # with a bias, a residual and a ReLU
    textures: bool = True

    def func(self):
        batch, channels, *size = self.data
        inputs, slices = channels // self.groups, self.features // 4
        x = te.placeholder((batch, channels // 4, *size, 4), self.dtype, "x")
        window = self.stride, self.padding, self.dilation, "NCHW4c", "NCHW4c"
        if self.weight_rank == 5:
            w = te.placeholder((slices, inputs, *self.taps, 4), self.dtype, "w")
            y = topi.nn.conv2d_NCHWc_OIHWo(x, w, *window, self.dtype)
        else:
            w = te.placeholder((slices, inputs // 4, *self.taps, 4, 4), self.dtype, "w")
            with sl.target():
                y = topi.nn.conv2d_NCHWc(x, w, *window, self.dtype)
        extra = []
        if self.fused:
            extra = [te.placeholder(shape, self.dtype) for shape in ((1, slices, 1, 1, 4), y.shape)]
            y = topi.nn.relu(y + extra[0] + extra[1])
        scopes = [TEXTURE, WEIGHT, *[TEXTURE] * 3] if self.textures else []
        return prim_func(x, w, *extra, y, scopes=scopes)

    def reference(self, x, w, *extra):
        x = np.moveaxis(x.astype("float64"), 4, 2).reshape(self.data)
        w = np.moveaxis(w.astype("float64"), -1, 1)
        w = np.moveaxis(w, 5, 3) if self.weight_rank == 6 else w
        w = w.reshape(self.features, -1, *self.taps)
        y = conv2d(x, w, self.stride, self.padding, self.dilation)
        y = np.moveaxis(y.reshape(len(y), -1, 4, *y.shape[2:]), 2, 4)
        return np.maximum(y + extra[0] + extra[1], 0) if extra else y

    def check(self, func, device=None, tolerance=None):
        model = sl.compile(func)
        arrays = random_inputs(model)
        assert_close(run(model, *arrays, device=device)[0], self.reference(*arrays), tolerance)
        return model


LAYERS = {
    "plain": Layer(fused=False),
    "buffers": Layer(textures=False),
    "rank 6": Layer(weight_rank=6),
    "rank 6 in buffers": Layer(weight_rank=6, textures=False, fused=False),
    "groups": Layer((1, 16, 5, 5), 24, groups=2),
    "rank 6 groups": Layer((2, 24, 5, 5), 12, groups=3, weight_rank=6),
    "strided": Layer((2, 4, 11, 13), 20, (5, 3), (2, 3), (2, 0, 1, 1)),
    "dilated": Layer((1, 12, 13, 11), 4, (3, 2), (1, 2), (2, 3, 2, 3), (2, 3)),
    "pointwise": Layer((3, 48, 5, 1), 28, (1, 1), padding=(0, 0, 0, 0)),
    "one pixel": Layer((1, 32, 3, 3), 8, padding=(0, 0, 0, 0), weight_rank=6),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", LAYERS)
def test_topis_conv(name, dtype):
    layer = replace(LAYERS[name], dtype=dtype)
    func = scheduled(layer.func())
    tvm.ir.assert_structural_equal(func, scheduled(layer.func(), [Conv()]))
    assert len(layer.check(func).plan.launches) == 1


def test_float16_sums():
    layer = Layer(dtype="float16")
    model = layer.check(scheduled(layer.func(), sl.adreno_rules("float16")), tolerance=1e-2)
    assert not re.search(r"float4? sum", model.plan.kernels[0].source)


def test_padding_comes_from_the_border():
    (textured, buffered) = (sl.compile(scheduled(Layer(textures=one).func())) for one in (True, False))
    assert "condval" not in textured.plan.kernels[0].source
    assert "condval" in buffered.plan.kernels[0].source


@pytest.mark.parametrize("name", ["block", "root", "sum", "store"])
def test_blocks_are_not_matched_by_name(name):
    def rename(old):
        fields = old.iter_vars, old.reads, old.writes, name, old.body, old.init, old.alloc_buffers
        return s_tir.SBlock(*fields)

    func = Layer().func()
    func = func.with_body(rewrite(func.body, s_tir.SBlock, rename))
    assert len(Layer().check(scheduled(func)).plan.launches) == 1
    assert len(Layer().check(scheduled(func, sl.adreno_rules()[-1:])).plan.launches) == 2


STOCK = [dlight.gpu.Matmul(), dlight.gpu.GEMV(), dlight.gpu.Reduction(), dlight.gpu.GeneralReduction()]


@pytest.mark.parametrize(
    "rules",
    [
        [*STOCK, *sl.adreno_rules()],
        [*sl.adreno_rules()[:-1], *STOCK, dlight.gpu.Fallback()],
        [dlight.gpu.Fallback(), *sl.adreno_rules()],
        [dlight.adreno.Conv2d(), *sl.adreno_rules()],
    ],
    ids=["stock first", "ours first", "stock fallback first", "stock conv first"],
)
def test_stock_rules_in_the_same_list(rules):
    layer = Layer(fused=False)
    layer.check(scheduled(layer.func(), rules))
    a, b = te.placeholder((37, 24), name="a"), te.placeholder((24, 18), name="b")
    model = sl.compile(scheduled(prim_func(a, b, topi.nn.relu(topi.matmul(a, b))), rules))
    arrays = random_inputs(model)
    assert_close(run(model, *arrays)[0], np.maximum(arrays[0] @ arrays[1], 0))


def spread_of_plans(rule, func, target, count):
    """Schedules from all over the rule's ranking."""
    matched = rule.match(func)
    plans = rule.plan(matched, target)
    chosen = [plans[n] for n in np.unique(np.linspace(0, len(plans) - 1, count, dtype=int))]
    return [rule.schedule(matched, plan).mod for plan in chosen]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("groups", "float16"), ("strided", "float32"), ("dilated", "float16"), ("pointwise", "float32")],
)
def test_plans_other_than_the_default(name, dtype):
    layer = replace(LAYERS[name], dtype=dtype)
    sources = {
        layer.check(mod).plan.kernels[0].source
        for mod in spread_of_plans(Conv(), layer.func(), sl.target(), 6)
    }
    assert len(sources) > 1


@pytest.mark.parametrize(("threads", "local_bytes"), [(1, 0), (24, 512), (64, 2048)])
@pytest.mark.parametrize("rule", [Conv(), Reduction()], ids=lambda rule: rule.name)
def test_small_limits_are_obeyed(rule, threads, local_bytes):
    layer = Layer((1, 64, 3, 2), 8)
    target = sl.target(max_num_threads=threads, max_shared_memory_per_block=local_bytes)
    for mod in spread_of_plans(rule, layer.func(), target, 2):
        plan = layer.check(mod).plan
        assert math.prod(plan.launches[0].local_size) <= threads
        assert plan.kernels[0].local_bytes <= local_bytes


def test_a_tunable_rule_gives_a_schedule_for_each_plan():
    layer = Layer((1, 4, 1, 2), 4, (1, 1), padding=(0, 0, 0, 0))
    space = Conv().apply(layer.func(), sl.target(), tunable=True)
    assert len(space) > 1
    layer.check(space[-1].mod)


def check_under_oclgrind():
    for layer in (Layer((1, 16, 3, 5), 8), Layer((1, 8, 5, 3), 12, stride=(2, 1), textures=False)):
        for rule in (Conv(), Reduction(), Fallback()):
            for mod in spread_of_plans(rule, layer.func(), sl.target(), 3):
                layer.check(mod, "oclgrind")


def test_oclgrind_finds_no_race_and_no_stray_access(pytestconfig, monkeypatch):
    monkeypatch.setenv("OCLGRIND_DATA_RACES", "1")  # read once, so it needs a process of its own
    script = "from tests.schedule_rules.test_conv_rule import *; check_under_oclgrind()"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
