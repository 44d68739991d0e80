"""Each test shows a fault of TVM. When one fails, the work-around that its docstring names can go."""

import re

import numpy as np
import pytest
import tvm
from tvm import ir, s_tir, te, tirx, topi
from tvm.relax import op
from tvm.s_tir.dlight.analysis import normalize_prim_func
from tvm.sym import Analyzer

import snaplight as sl
from snaplight.analysis.expressions import dtype_of, find, is_call, substitute, variables
from snaplight.graph import pipeline as graph_pipeline
from snaplight.graph import vm_storage
from snaplight.schedule_rules.adreno import fallback
from snaplight.texture import lowering, pipeline
from snaplight.texture.scopes import GLOBAL, TEXTURE
from tests.support import assert_close, prim_func, random, relax_module, run, scheduled

SHAPE = (6, 8, 4)


def mapping(element, scope=TEXTURE, dtype="float32", name="x"):
    """A scheduled function whose output is `element(x, *indices)`."""
    x = te.placeholder(SHAPE, dtype, name)
    return scheduled(prim_func(x, te.compute(SHAPE, lambda *at: element(x, *at)), scopes=[scope]))


def is_right(func, x, expected, **options):
    try:
        return (run(sl.compile(func, **options), x)[0] == expected).all()
    except sl.SnaplightError:
        return False


def test_stock_texture_stores_are_scalar():
    """`lower_textures`, in place of `TextureFlatten`."""
    x = te.placeholder(SHAPE, name="x")
    func = scheduled(prim_func(x, x + x, scopes=[GLOBAL, TEXTURE])).with_attr("target", sl.target())
    flatten = s_tir.backend.adreno.transform.TextureFlatten()
    passes = [flatten if "use_images" in one.info.name else one for one in pipeline.lowering_passes().passes]
    mod = ir.transform.Sequential(passes[:-1])(tvm.IRModule({"main": func}))
    stores = [call for call in find(mod["main"].body, ir.Call) if is_call(call, "texture2d_store")]
    assert {dtype_of(call.args[-1]) for call in stores} == {"float32"}


def test_the_sampler_is_dropped_on_most_versions():
    """`ALWAYS_SAMPLE`."""
    source = sl.compile(mapping(lambda x, *at: x[at])).plan.kernels[0].source
    assert "read_imagef(image, coord)" in source.replace(pipeline.ALWAYS_SAMPLE, "")


X = random(SHAPE)
BYTES = (X * 20).astype("int8")


@pytest.mark.parametrize(
    ("func", "x", "expected"),
    [
        (mapping(lambda x, i, j, k: x[i, k, 0]), X, X[:, None, :4, 0]),
        (mapping(lambda x, *at: x[at] > 0, GLOBAL), X, X > 0),
        (mapping(lambda x, i, j, k: x[i, k, 0], GLOBAL, "int8"), BYTES, BYTES[:, None, :4, 0]),
    ],
    ids=["gathers", "bools", "bytes"],
)
def test_some_loops_vectorise_wrongly(monkeypatch, func, x, expected):
    """The tests in `_vectorises_correctly`."""
    assert is_right(func, x, expected)
    monkeypatch.setattr(lowering, "_vectorises_correctly", lambda loop: True)
    assert not is_right(func, x, expected)


def test_a_stored_value_is_reused_by_its_text(monkeypatch):
    """The names that `_write` and `_read` give to values."""
    x = te.placeholder(SHAPE, name="x")
    sch = s_tir.Schedule(prim_func(x, x + x, scopes=[GLOBAL, TEXTURE]))
    rows, columns, _ = sch.get_loops("T_add")
    sch.bind(rows, "threadIdx.x")
    sch.unroll(columns)
    assert is_right(sch.mod, X, X + X)
    write = lowering._write

    def write_unnamed(store, texel):
        bind, evaluate = write(store, texel)
        call = evaluate.value
        return [tirx.Evaluate(ir.Call(call.op, [*call.args[:-1], bind.value], ret_ty=call.ty))]

    monkeypatch.setattr(lowering, "_write", write_unnamed)
    assert not is_right(sch.mod, X, X + X)


def test_flattening_loses_an_offset(monkeypatch):
    """`flattening.py`."""
    x = te.placeholder((8,), name="x")
    func, array = scheduled(prim_func(x, te.compute((8,), lambda i: x[((i + 1) % 8 + 1) % 8]))), random((8,))
    assert is_right(func, array, array[[2, 3, 4, 5, 6, 7, 0, 1]])
    monkeypatch.setattr(pipeline, "hide_divisions", lambda body: body)
    assert not is_right(func, array, array[[2, 3, 4, 5, 6, 7, 0, 1]])


def test_names_are_printed_as_they_are(monkeypatch):
    """`with_valid_names`."""
    monkeypatch.setattr(pipeline, "with_valid_names", lambda kernel: kernel)
    assert "two words" in sl.compile(mapping(lambda x, *at: x[at], name="two words")).plan.kernels[0].source


def test_a_texture_allocation_does_not_lower(monkeypatch):
    """`lower_allocations`."""
    x = te.placeholder(SHAPE, name="x")
    sch = s_tir.Schedule(prim_func(x, topi.flip(x + x)))
    sch.set_scope("T_add", 0, TEXTURE)
    sl.schedule_default(sch)
    monkeypatch.setattr(pipeline, "lower_allocations", lambda host: host)
    with pytest.raises(tvm.error.InternalError, match="tvm_stack_make_shape"):
        tvm.compile(sch.mod, sl.target(), tir_pipeline=sl.TIR_PIPELINE)


def test_host_code_launches_an_empty_grid(monkeypatch):
    """`skip_empty_launches`. The runtime's part, one group in place of none, is not in the wheel."""
    x = te.placeholder((te.var("n", "int32"),), name="x")
    func = scheduled(prim_func(x, x + x)).with_attr("target", sl.target())

    def guarded_launches():
        mod = pipeline.host_passes().passes[1](pipeline.packed_passes()(tvm.IRModule({"main": func})))
        return [
            one.condition
            for one in find(mod["main"].body, tirx.IfThenElse)
            if isinstance(one.then_case, tirx.Evaluate) and is_call(one.then_case.value, "call_ffi_kernel")
        ]

    (condition,) = guarded_launches()
    (size,) = variables(condition)
    assert [bool(Analyzer().simplify(substitute(condition, {size: n}))) for n in (0, 1)] == [False, True]
    monkeypatch.setattr(pipeline, "skip_empty_launches", lambda body: body)
    assert not guarded_launches()


def test_a_scope_is_taken_for_a_device(monkeypatch):
    """`_on_physical_devices`."""
    monkeypatch.setattr(vm_storage, "_on_physical_devices", lambda mod: mod)
    mod = relax_module(lambda x, w: op.nn.conv2d(x, w), x=(1, 4, 5, 5), w=(4, 4, 3, 3))
    lowered = sl.relax_pipeline("adreno-740")(mod)["main"].script()
    assert re.search(r"alloc_storage\(R.shape\(\[\d+\]\), [1-9]", lowered)


def test_a_block_info_does_not_know_its_schedule():
    """`schedule_of`."""
    x = te.placeholder(SHAPE, name="x")
    sch = s_tir.Schedule(prim_func(x, x + x))
    (info,) = normalize_prim_func(sch)
    assert not any(isinstance(value, s_tir.Schedule) for value in vars(info).values())
    with pytest.raises(TypeError, match="sch"):
        info.write_bufs()


def test_tvm_is_the_version_that_needs_the_ffi_pin():
    """The pin of apache-tvm-ffi. Later ones make this TVM segfault in `save_json`; try them with the next."""
    assert tvm.__version__ == "0.27.0.post1"


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        (lambda x, *at: tirx.tan(x[at]), "float32"),
        (lambda x, *at: x[at] % (x[at] - tirx.const(9, "int8")), "int8"),
    ],
    ids=["tan", "select"],
)
def test_some_calls_are_not_opencl(monkeypatch, element, dtype):
    """`with_opencl_builtins`."""
    func, zeros = mapping(element, GLOBAL, dtype), np.zeros(SHAPE, dtype)
    assert is_right(func, zeros, 0)
    monkeypatch.setattr(pipeline, "with_opencl_builtins", lambda body: body)
    assert not is_right(func, zeros, 0)


@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        (lambda x: x * x, "int8"),
        (lambda x: x * x, "uint16"),
        (lambda x: x + x, "int16"),
        (lambda x: (x >> 1) - x, "uint8"),
        (lambda x: ~x, "uint8"),
        (lambda x: x << (x & 3), "uint8"),
    ],
)
def test_narrow_integers_do_not_wrap(monkeypatch, step, dtype):
    """`_in_32_bits`."""
    x, data = te.placeholder((50,), dtype), np.linspace(0, np.iinfo(dtype).max, 50).astype(dtype)
    func = scheduled(prim_func(x, te.compute(x.shape, lambda i: step(x[i]).astype("float32"))))
    assert is_right(func, data, step(data))
    monkeypatch.setattr(pipeline, "with_opencl_builtins", lambda body: body)
    assert not is_right(func, data, step(data))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_extremes_of_floats_are_undefined_for_infinities(monkeypatch, dtype):
    """`_defined_for_infinities`. The drivers here get them right either way, so the text is checked."""
    low, high = tirx.const(-2, dtype), tirx.const(6, dtype)
    func = mapping(lambda x, *at: tirx.min(tirx.max(x[at], low), high), dtype=dtype)
    x = np.resize(np.array([-np.inf, 1, np.inf], dtype), SHAPE)
    assert is_right(func, x, x.clip(-2, 6))
    assert not re.search(r"\b(min|max)\(", sl.compile(func).plan.kernels[0].source)
    monkeypatch.setattr(pipeline, "with_opencl_builtins", lambda body: body)
    assert re.search(r"\bmin\(.*\bmax\(", sl.compile(func).plan.kernels[0].source)


def test_a_division_is_declared_inside_its_store(monkeypatch):
    """`name_store_indices`."""
    x = te.placeholder((te.var("n", "int64"), 8, 4), name="x")
    sch = s_tir.Schedule(prim_func(x, x + x))
    rows, columns, lanes = sch.get_loops("T_add")
    sch.reorder(columns, rows)
    sch.bind(sch.fuse(columns, rows), "blockIdx.x")
    sch.vectorize(lanes)
    assert is_right(sch.mod, X, X + X, bounds={"n": 9})
    monkeypatch.setattr(pipeline, "name_store_indices", lambda body: body)
    assert not is_right(sch.mod, X, X + X, bounds={"n": 9})


def test_the_stock_running_sum_needs_lockstep(monkeypatch):
    """`sum_in_blocks`."""
    mod, ones = relax_module(lambda x: op.cumsum(x, 0), x=(700,)), np.ones(700, "float32")
    assert is_right(mod, ones, ones.cumsum())
    monkeypatch.setattr(graph_pipeline, "sum_in_blocks", ir.transform.Sequential([]))
    assert not is_right(mod, ones, ones.cumsum())


def test_fusing_fails_on_some_symbolic_extents(monkeypatch):
    """`with_named_extents`."""
    x = te.placeholder((te.var("n", "int32"),), name="x")
    func = prim_func(x, te.compute((3, (x.shape[0] + 2) // 6 - 2, 5), lambda i, j, k: x[i + j + k]))
    scheduled(func)
    monkeypatch.setattr(fallback, "with_named_extents", lambda func: func)
    with pytest.raises(tvm.error.InternalError, match="padding factor"):
        scheduled(func)


def test_region_analysis_divides_by_zero(monkeypatch):
    """`with_unsigned_divisors`."""
    m, k = te.var("m", "int64"), te.reduce_axis((0, 8))
    a, b = te.placeholder((8, m, 8)), te.placeholder((8, 8, m))
    dots = te.compute((8, m, m), lambda n, i, j: te.sum(a[n, i, k] * b[n, k, j], k))
    mask = te.placeholder((m,))
    func = scheduled(prim_func(a, b, mask, te.compute(dots.shape, lambda n, i, j: dots[n, i, j] + mask[j])))
    a, b, mask = arrays = random((8, 13, 8)), random((8, 8, 13)), random((13,))
    assert_close(run(sl.compile(func, bounds={"m": 40}), *arrays)[0], a @ b + mask)
    monkeypatch.setattr(pipeline, "with_unsigned_divisors", lambda func: func)
    with pytest.raises(sl.ModelError, match="Divide by zero"):
        sl.compile(func, bounds={"m": 40})
