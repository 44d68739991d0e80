"""The choice of scope, asked as a dlight rule asks it."""

import numpy as np
import pytest
import tvm
from tvm import s_tir, te, tirx, topi
from tvm.s_tir import dlight
from tvm.s_tir.dlight.analysis import get_sblock_info, normalize_prim_func
from tvm.target import Target

import snaplight as sl
from snaplight.runtime.plan import Image
from snaplight.texture import explain_texture_storage, get_texture_storage, image_extents
from snaplight.texture.scopes import GLOBAL, TEXTURE, TEXTURE_NHWC, TEXTURE_SCOPES, TEXTURE_WEIGHT
from tests.support import assert_close, prim_func, random, random_inputs, run, scheduled


def doubling(shape, dtype="float32"):
    x = te.placeholder(shape, dtype, "x")
    return x, te.compute(shape, lambda *at: x[at] + x[at], "doubled")


def storage(func, **limits):
    sch = s_tir.Schedule(func)
    with sl.target(**limits):
        return explain_texture_storage(get_sblock_info(sch, sch.get_sblock("doubled")))


A, B, C, D, E = 2, 3, 5, 7, 11
EXTENTS = {
    (A, B, 4): [(B, A, 1), (B, A, 1), (1, B, A)],
    (A, B, C, 4): [(C, B, A), (B * C, A, 1), (C, B, A)],
    (A, B, C, D, 4): [(D, C, A * B), (B * C * D, A, 1), (C * D, B, A)],
    (A, B, C, D, E, 4): [(E, D, A * B * C), (B * C * D * E, A, 1), (C * D * E, B, A)],
}


@pytest.mark.parametrize("shape", EXTENTS, ids=len)
@pytest.mark.parametrize("scope", TEXTURE_SCOPES)
def test_extents_are_those_that_tvm_allocates(shape, scope):
    extents = EXTENTS[shape][TEXTURE_SCOPES.index(scope)]
    assert image_extents(shape, scope) == extents
    x, doubled = doubling(shape)
    sch = s_tir.Schedule(prim_func(x, topi.flip(doubled, 1), scopes=[scope, scope]))
    sch.set_scope("doubled", 0, scope)
    sl.schedule_default(sch)
    model = sl.compile(sch.mod)
    assert model.plan.memories == (Image(*extents, "float32"),) * 3  # TVM's own pass sizes the last
    assert_close(run(model, random(shape))[0], 2 * random(shape)[:, ::-1])


@pytest.mark.parametrize(
    ("shape", "scope"),
    [
        ((1, 1, 2, 16384, 4), TEXTURE),
        ((1, 1, 2, 16385, 4), GLOBAL),
        ((1, 1, 16384, 2, 4), TEXTURE),
        ((1, 1, 16385, 2, 4), GLOBAL),
        ((1, 2048, 2, 2, 4), TEXTURE),
        ((1, 2049, 2, 2, 4), TEXTURE_NHWC),
        ((1, 16384, 2, 1, 4), TEXTURE_NHWC),
        ((1, 16385, 2, 1, 4), GLOBAL),
        ((16384, 1, 2, 1, 4), TEXTURE_WEIGHT),
        ((16385, 1, 2, 1, 4), GLOBAL),
    ],
    ids=str,
)
def test_both_sides_of_the_real_limits(shape, scope):
    func = prim_func(*doubling(shape))
    model = sl.compile(func)
    assert storage(func).scope == model.kernels[0].storage == scope
    assert_close(run(model, random(shape))[0], 2 * random(shape))


@pytest.mark.parametrize(
    ("shape", "scope"),
    [
        ((2, 2, 8, 8, 4), TEXTURE),
        ((5, 1, 2, 4, 4), TEXTURE_WEIGHT),
        ((5, 1, 3, 3, 4), GLOBAL),
        ((4, 8, 2, 4, 4), TEXTURE_NHWC),
        ((4, 9, 2, 4, 4), GLOBAL),
    ],
    ids=str,
)
def test_a_users_smaller_limits(shape, scope):
    limits = {"texture_spatial_limit": 8, "texture_depth_limit": 4}
    func = prim_func(*doubling(shape, "float16"))
    model = sl.compile(func, Target({"kind": "opencl", "device": "adreno", **limits}))
    assert storage(func, **limits).scope == model.kernels[0].storage == scope
    assert_close(run(model, random(shape, "float16"))[0], 2 * random(shape, "float16"))


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((2, 3, 4), "int8", "not int8"),
        ((2, 3, 4), "int32", "not int32"),
        ((2, 3, 4), "float64", "not float64"),
        ((2, 3, 4), "bfloat16", "not bfloat16"),
        ((2, 3, 8), "float16", "not the 4 lanes"),
        ((2, 3, 2), "float32", "not the 4 lanes"),
        ((3, 4), "float32", "at least 3 axes"),
        ((), "float32", "at least 3 axes"),
        ((0, 3, 4), "float32", "empty"),
        ((1, 1, 2, 16385, 4), "float32", "16385x2x1, with a side over 16384"),
        ((2049, 200, 200, 4), "float32", "200x200x2049, with over 2048 layers"),
        ((1, 16, 16384, 8192, 4), "float32", "32-bit indices"),
    ],
    ids=str,
)
def test_why_a_tensor_stays_a_buffer(shape, dtype, reason):
    chosen = storage(prim_func(*doubling(shape, dtype)))
    assert chosen.scope == GLOBAL
    assert reason in chosen.reason


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_a_tensor_past_32_bit_indices_is_refused(index):
    func = prim_func(*doubling([tirx.const(n, index) for n in (1, 16, 16384, 8192, 4)]))
    for attempt in (sl.compile, scheduled):
        with pytest.raises(sl.LoweringError, match=r"\[1, 16, 16384, 8192, 4\] is too large"):
            attempt(func)


@pytest.mark.parametrize(("bound", "scope"), [(None, GLOBAL), (8192, TEXTURE), (8193, GLOBAL)])
def test_a_symbolic_extent_needs_a_bound(bound, scope):
    func = prim_func(*doubling((3, 2 * te.var("n", "int64"), 4)))
    assert storage(func.with_attr("tir_var_upper_bound", {"n": bound}) if bound else func).scope == scope


def test_symbolic_lanes_are_never_a_texel():
    func = prim_func(*doubling((1, 2, 3, 3, te.var("n", "int64"))))
    assert storage(func.with_attr("tir_var_upper_bound", {"n": 4})).scope == GLOBAL


@pytest.mark.parametrize(("second", "scope"), [("float16", TEXTURE), ("int32", GLOBAL)])
def test_the_scope_suits_every_output(second, scope):
    x = te.placeholder((2, 3, 4), name="x")
    k = te.reduce_axis((0, 2))
    pair = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda a, b: (tirx.const(0, a), tirx.const(0, b))
    )
    both = te.compute(x.shape, lambda _, j, c: pair((x[k, j, c], x[k, j, c].astype(second)), k), "doubled")
    assert storage(prim_func(x, *both)).scope == scope


def test_the_choice_follows_the_reads():
    x, doubled = doubling((2, 6, 5, 3, 4))
    k, r = te.reduce_axis((0, 3)), te.reduce_axis((0, 6))
    readers = {
        TEXTURE: te.compute((2, 6, 3, 3, 4), lambda n, s, y, z, c: te.sum(doubled[n, s, y + k, z, c], k)),
        TEXTURE_NHWC: te.compute(
            (2, 4, 5, 3, 4), lambda n, y, z, s, c: te.sum(doubled[n, y + k, z, s, c], k)
        ),
        TEXTURE_WEIGHT: te.compute((2, 4), lambda s, c: te.sum(doubled[s, r, 0, k, c], [r, k])),
    }
    chosen = [storage(prim_func(x, reader)) for reader in readers.values()]
    assert [one.scope for one in chosen] == list(readers)
    assert ["border" in one.reason for one in chosen] == [True, True, False]


def test_each_block_info_finds_its_own_schedule():
    schedules = [s_tir.Schedule(prim_func(*doubling((2, 3, lanes)))) for lanes in (4, 5)]
    infos = [normalize_prim_func(sch)[0] for sch in schedules]
    assert [get_texture_storage(info) for info in infos] == [TEXTURE, GLOBAL]
    assert get_texture_storage(infos[0], schedules[0], sl.target(texture_spatial_limit=2)) == GLOBAL
    with Target("llvm"):
        assert get_texture_storage(infos[0]) == GLOBAL


def test_a_block_info_that_outlives_its_schedule_is_refused():
    info = normalize_prim_func(s_tir.Schedule(prim_func(*doubling((2, 3, 4)))))[0]
    with pytest.raises(sl.InputError, match="no longer exists"):
        get_texture_storage(info)


class ThroughTextures(dlight.ScheduleRule):
    """A user's rule: the first block's result goes through the scope that is chosen for it."""

    def __init__(self, primitive):
        self.primitive = primitive

    def apply(self, func, target, tunable):
        sch = s_tir.Schedule(func)
        info = normalize_prim_func(sch)[0]
        getattr(sch, self.primitive)(info.block_rv, 0, get_texture_storage(info))
        sl.schedule_default(sch)
        return sch


@pytest.mark.parametrize("primitive", ["set_scope", "cache_write"])
@pytest.mark.parametrize(("shape", "images"), [((1, 2, 5, 6, 4), 1), ((2, 5, 6, 3), 0)], ids=str)
def test_a_users_rule_applies_the_choice(primitive, shape, images):
    x, doubled = doubling(shape)
    padding = [0] * (len(shape) - 2) + [1, 0]
    func = scheduled(prim_func(x, topi.nn.pad(doubled, padding)), [ThroughTextures(primitive)])
    built = tvm.compile(func, sl.target(), tir_pipeline=sl.TIR_PIPELINE)
    assert built.mod.imports[0].inspect_source().count("write_imagef(") == images
    model = sl.compile(func)
    (array,) = random_inputs(model)
    assert_close(run(model, array)[0], np.pad(2 * array, [(n, n) for n in padding]))
