import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx

import snaplight as sl
from snaplight.analysis.expressions import index, load, new_buffer
from snaplight.hexagon.allocation import VTCM
from snaplight.runtime.hexagon.image import DIRT
from snaplight.runtime.hexagon.opcodes import unemulated
from tests.hexagon.support import NULL, integers, run
from tests.support import assert_close, prim_func, random, relax_module

SIZE = 256


def by_hand(params, *statements):
    return tirx.PrimFunc(params, tirx.stmt_seq(*statements)).with_attr("tirx.is_scheduled", True)


def loop(extent, body, kind=tirx.ForKind.SERIAL):
    i = tirx.Var("i", "int32")
    return tirx.For(i, index(0), index(extent), kind, body(i))


def copy(to, source):
    return loop(SIZE, lambda i: tirx.BufferStore(to, load(source, [i]), [i]))


def dma(name, *args):
    return tirx.Evaluate(tirx.call_intrin("int32", f"tirx.dma_{name}", *args))


def fetch(to, source, start=0, size=SIZE):
    return dma("copy", 0, *(tirx.address_of(load(one, [start])) for one in (to, source)), size, False)


def staged(steps):
    """A function that copies `a` to `b` through VTCM, by the statements that `steps` gives."""
    a, b = (new_buffer(name, [SIZE], "uint8") for name in "ab")
    tile = new_buffer("tile", [SIZE], "uint8", VTCM)
    return by_hand([a, b], tirx.AllocBuffer(tile), *steps(a, tile, b))


def run_staged(steps, **options):
    model = sl.compile(staged(steps), sl.target("hexagon-v68", **options))
    data = (np.arange(SIZE) % 200).astype("uint8")
    inputs = [data if port.name == "a" else np.zeros_like(data) for port in model.plan.inputs]
    return data, run(model, *inputs).outputs[-1]


def test_dma_completes_at_the_wait():
    data, result = run_staged(lambda a, tile, b: [fetch(tile, a), dma("wait", 0, 0), copy(b, tile)])
    assert_close(result, data)
    _, early = run_staged(lambda a, tile, b: [fetch(tile, a), copy(b, tile), dma("wait", 0, 0)])
    assert (early == DIRT).all()


def test_a_wait_leaves_the_newest_groups_in_flight():
    def steps(a, tile, b):
        parts = [fetch(tile, a, start, 64) for start in range(0, SIZE, 64)]
        group = [dma("start_group", 0), *parts[1:], dma("end_group", 0)]
        return [parts[0], *group, dma("wait", 0, 1), copy(b, tile), dma("wait", 0, 0)]

    data, result = run_staged(steps)
    assert_close(result[:64], data[:64])
    assert (result[64:] == DIRT).all()


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (lambda a, tile: [fetch(tile, a)], "without waiting for DMA queue 0"),
        (lambda a, tile: [fetch(tile, a, size=0)], "cannot copy 0 bytes"),
        (lambda a, tile: [dma("wait", 10, 0)], "no DMA queue 10"),
        (lambda a, tile: [dma("start_group", 0), dma("end_group", 0)], "empty DMA group"),
        (lambda a, tile: [loop(4, lambda i: fetch(tile, a), tirx.ForKind.PARALLEL)], "not thread-safe"),
    ],
)
def test_misused_dma_is_refused(steps, cause):
    with pytest.raises(sl.DeviceError, match=f"kernel main failed in qemu: .*{cause}"):
        run_staged(lambda a, tile, b: [*steps(a, tile), copy(b, tile)])


def test_vtcm_has_a_capacity():
    def steps(a, tile, b):
        return [copy(tile, a), copy(b, tile)]

    assert_close(*run_staged(steps, vtcm_capacity=SIZE))
    with pytest.raises(sl.DeviceError, match="needs 256 bytes of VTCM, but the chip has 255"):
        run_staged(steps, vtcm_capacity=SIZE - 1)


def test_the_threads_share_the_vtcm():
    a, b = (new_buffer(name, [4, SIZE], "uint8") for name in "ab")
    tile = new_buffer("tile", [SIZE], "uint8", VTCM)

    def task(n):
        fill = loop(SIZE, lambda i: tirx.BufferStore(tile, load(a, [n, i]), [i]))
        drain = loop(SIZE, lambda i: tirx.BufferStore(b, load(tile, [i]), [n, i]))
        return tirx.stmt_seq(tirx.AllocBuffer(tile), fill, drain)

    func, x = by_hand([a, b], loop(4, task, tirx.ForKind.PARALLEL)), integers((4, SIZE), "uint8")
    enough, short = (sl.compile(func, sl.target("hexagon-v68", vtcm_capacity=n * SIZE)) for n in (4, 3))
    inputs = [x] * len(enough.plan.inputs)
    assert_close(run(enough, *inputs).output, x)
    with pytest.raises(sl.DeviceError, match="bytes of VTCM"):
        run(short, *inputs)


def test_tvm_still_cannot_allocate_vtcm():
    """Once this fails, `allocation._in_vtcm` can go."""
    func = staged(lambda a, tile, b: [copy(tile, a), copy(b, tile)]).with_attr("global_symbol", "main")
    with pytest.raises(tvm.error.InternalError):
        tvm.compile(func, sl.target("hexagon-v68"), tir_pipeline="s_tir")


def test_a_write_past_the_end_is_caught():
    b = new_buffer("b", [SIZE], "uint8")
    model = sl.compile(
        by_hand([b], loop(SIZE + 1, lambda i: tirx.BufferStore(b, tirx.const(1, "uint8"), [i]))),
        "hexagon-v68",
    )
    with pytest.raises(sl.DeviceError, match="past the end of a tensor of main"):
        run(model, *[np.zeros(SIZE, "uint8")] * len(model.plan.inputs))


def test_tables_become_pointers():
    table, storage = te.placeholder((3,), "uint32", "table"), te.placeholder((8192,), "uint8", "storage")
    func = prim_func(table, storage, te.compute((3,), lambda i: table[i]))
    arguments = {"tables": {"table": "storage"}}
    first, null, last = run(func, np.uint32([0, NULL, 4096]), np.zeros(8192, "uint8"), **arguments).output
    assert (first % 2048, null, last - first) == (0, 0, 4096) and first
    with pytest.raises(sl.InputError, match="outside its storage"):
        run(func, np.uint32([0, 0, 8192]), np.zeros(8192, "uint8"), **arguments)


def test_any_number_and_rank_of_tensors():
    shape = (1, 2) * 5
    parts = [te.placeholder(shape, "int32", f"x{n}") for n in range(20)]
    func = prim_func(*parts, te.compute(shape, lambda *at: sum(part[at] for part in parts)))
    arrays = [integers(shape, "int32", n) for n in range(20)]
    assert_close(run(func, *arrays).output, sum(arrays))


def test_a_model_shares_memory_and_counts_each_launch():
    def build(x):
        for _ in range(3):
            x = relax.op.cumsum(relax.op.permute_dims(x), 0, "int32")
        return x

    model = sl.compile(relax_module(build, x=relax.TensorType((24, 24), "int32")), "hexagon-v66")
    assert all(kernel.packets is None for kernel in model.kernels)
    expected = [x := integers((24, 24), "int32")]
    expected += [x := x.T.cumsum(0, dtype="int32") for _ in range(3)]
    assert_close(model.run({"x": expected[0]})[0], expected[-1])
    ran = run(model, expected[0])
    assert [one.packets for one in model.kernels] == [one.packets for one in ran.kernels]
    assert all(any(np.array_equal(one, tensors[-1]) for tensors in ran.tensors) for one in expected[1:])
    assert f"{ran.packets:,} packets" in model.report() and "not cycles" in model.report()
    with pytest.raises(sl.InputError, match="no clock"):
        model.profile({"x": x})


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("version", [66, 68, 73])
def test_float_vectors_run_from_a_scalar_build(version, dtype):
    a, x = te.placeholder((300,), dtype, "a"), random((300,), dtype)
    model = sl.compile(prim_func(a, te.compute((300,), lambda i: a[i] * a[i] + a[i])), f"hexagon-v{version}")
    assert_close(model.run({"a": x})[0], x * x + x)
    assert bool(unemulated(model.plan.kernels[0].source)) == (version > 66)
    assert (
        ("scalar build" in model.kernels[0].stand_in) == ("scalar build" in model.report()) == (version > 66)
    )


def test_a_kernel_that_names_a_float_instruction_is_not_run():
    a, b = (new_buffer(name, [32], "int32") for name in "ab")
    lanes = tirx.Ramp(index(0), index(1), 32)
    value = tirx.call_llvm_pure_intrin("int32x32", "llvm.hexagon.V6.vconv.sf.qf32.128B", load(a, [lanes]))
    model = sl.compile(by_hand([a, b], tirx.BufferStore(b, value, [lanes])), "hexagon-v68")
    with pytest.raises(sl.DeviceError, match="not run: qemu lacks float HVX"):
        run(model)


@pytest.mark.parametrize(
    ("line", "build"),
    [
        ("v0.qf16 = vadd(v1.hf,v2.hf)", "scalar"),
        ("v3.w = v2.sf", "scalar"),
        ("q0 = vcmp.gt(v0.sf,v1.sf)", "scalar"),
        ("v1:0.w = v6mpy(v3:2.ub,v5:4.b,#0):h", "v66"),
        ("v0.uh = vmpy(v1.uh,v2.uh):>>16", "v66"),
        ("v0.ub = vasr(v3:2.uh,v4.ub):rnd:sat", "v66"),
        ("v1:0.tmp = vcombine(v2,v3)", "v66"),
        ("dmstart(r0)", "v66"),
        ("v0.tmp = vmem(r0+#0)", None),
        ("v0.ub = vasr(v1.h,v2.h,r0):rnd:sat", None),
        ("r0 = sfadd(r1,r2)", None),
        ('.asciz "v0.hf"', None),
    ],
)
def test_the_scan_knows_what_qemu_lacks(line, build):
    assert getattr(unemulated(f"\t{line}\n"), "build", None) == build


def test_missing_tools_say_what_to_install(monkeypatch):
    a = te.placeholder((4,), "int8", "a")
    model = sl.compile(prim_func(a, te.compute((4,), lambda i: a[i])), "hexagon-v68")
    inputs = {"a": np.zeros(4, "int8")}
    with pytest.raises(sl.DeviceError, match="only on the device 'qemu'"):
        model.run(inputs, "cpu")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(sl.DeviceError, match=r"snaplight\[hexagon\]"):
        model.run(inputs)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(sl.DeviceError, match="apt install qemu-user"):
        model.run(inputs)


def test_bfloat16_tensors():
    x = te.placeholder((70,), "bfloat16", "x")
    given = np.arange(70).astype("bfloat16")
    assert (run(prim_func(x, te.compute(x.shape, lambda i: x[i] + x[i])), given).output == given * 2).all()
