"""The C runner through the real adb and adbd, with this machine as the phone."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from tvm import relax

import snaplight as sl
from benchmarks.clock import Clock
from snaplight.cli import main
from snaplight.errors import DeviceError, InputError
from snaplight.runtime.adb import installing
from snaplight.runtime.adb.runner import connect, disconnect
from snaplight.runtime.adb.session import Operation, Session
from snaplight.runtime.devices import find_device
from snaplight.runtime.drivers import _intel_runtime
from snaplight.runtime.opencl import OpenCLRunner
from snaplight.runtime.plan import Buffer, Image, Kernel, Launch, LaunchPlan, Port
from snaplight.runtime.runners import device_of, open_runner
from snaplight.runtime.sharing import Arena, Pool
from tests.runtime import adb_sandbox
from tests.runtime.adb_sandbox import SERIAL
from tests.runtime.test_growth import check_growth, check_loss, growing_plan
from tests.runtime.test_opencl import ADD_IMAGES, SCALE, X, scale_plan
from tests.support import random, random_inputs, relax_module
from tests.test_caches import OPTIONS, check_decoding, decoder
from tests.test_cli import conv

ENDLESS = Kernel(
    "scale",
    "__kernel void scale(volatile __global float* x, __global float* y, float f) { while (x[0] == 0); }",
)


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adb")
    drivers = _intel_runtime() or ["libpocl.so.2"]  # that of the default device
    with adb_sandbox.sandbox(folder, drivers) as adb, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADB", str(adb))
        patch.setenv("XDG_CACHE_HOME", str(folder / "host"))
        patch.delenv("ANDROID_SERIAL", raising=False)
        yield folder
        disconnect()


def adb(*arguments):
    return subprocess.check_output([os.environ["ADB"], *arguments], stdin=subprocess.DEVNULL, text=True)


def files(folder, pattern):
    """Each with its inode, which writing it again changes."""
    return {path: path.stat().st_ino for path in folder.glob(f"*phone*/snaplight/device/{pattern}")}


def runner_processes():
    return adb("shell", "grep -l '^runner-' /proc/[0-9]*/comm || true").split()


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the arrays that go to the phone."""
    sizes, post = [], Session.post

    def counting(session, operation, *words, **options):
        sizes.extend([len(options["data"])] if operation == Operation.STAGE else [])
        return post(session, operation, *words, **options)

    monkeypatch.setattr(Session, "post", counting)
    return sizes


def weighted_plan():
    """y = 6 * constant, with a constant that is large enough to cache."""
    return replace(scale_plan((1 << 14,)), inputs=(), constants={0: random((1 << 14,))})


def test_the_daemon_is_confined():
    assert adb("shell", "readlink /proc/self/ns/net").strip() != adb_sandbox.network_namespace()
    assert "Seccomp:\t2" in adb("shell", "cat /proc/self/status")
    assert ":5555" not in subprocess.check_output(["ss", "--vsock", "--listening", "--numeric"], text=True)


def test_the_sandbox_notices_a_missing_guard():
    with pytest.raises(SystemExit, match="not private"):
        adb_sandbox.check_network(adb_sandbox.network_namespace())
    with pytest.raises(SystemExit, match="vsock"):
        adb_sandbox.check_vsock()


def test_the_phone_is_described_as_pyopencl_describes_it():
    phone, local = device_of("adb"), find_device()
    assert phone == replace(local, id=f"adb:{SERIAL}")
    assert phone.identity == local.identity
    assert connect(phone.id) is connect("adb")


def test_plain_adb_follows_the_chosen_serial(monkeypatch):
    connect("adb")
    monkeypatch.setenv("ANDROID_SERIAL", "another")
    with pytest.raises(DeviceError, match="no phone 'another'"):
        connect("adb")


def test_sizes_and_caches():
    runner = open_runner(growing_plan(), "adb", poison=True)
    check_growth(runner)
    disconnect()
    check_loss(runner)


def test_a_compiled_decoder():
    check_decoding(sl.compile(decoder(), device="adb", **OPTIONS), disconnect)


def test_a_model_gives_the_same_bits_as_pyopencl():
    def network(x):
        for seed in range(3):
            weights = relax.const(random((8, 8, 3, 3), seed=seed))
            x = relax.op.nn.relu(relax.op.nn.conv2d(x, weights, padding=1))
        return x

    dtype = "float16" if find_device().fp16 else None
    model = sl.compile(relax_module(network, x=(1, 8, 32, 60)), dtype=dtype, device="adb")
    inputs, runner = random_inputs(model), open_runner(model.plan, "adb", poison=True)
    (expected,) = OpenCLRunner(model.plan).run(inputs)
    assert isinstance(runner.sharing, Arena if runner.device.images_over_buffers else Pool)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(runner.run(inputs)[0], expected, strict=True)
    np.testing.assert_array_equal(model.run({"x": inputs[0]})[0], expected, strict=True)


def test_image_arrays_as_ports_and_constants():
    shape = 2, 3, 5, 4
    plan = LaunchPlan(
        kernels=(ADD_IMAGES,),
        memories=(Image(5, 3, 2, "float32"),) * 3,
        constants={1: random(shape, seed=1)},
        inputs=(Port("x'; exit #", shape, "float32", 0),),
        outputs=(Port("$(y)", shape, "float32", 2),),
        launches=(Launch(0, (0, 1, 2), (5, 3, 2), (1, 1, 1)),),
    )
    inputs = [random(shape)]
    np.testing.assert_array_equal(open_runner(plan, "adb").run(inputs), OpenCLRunner(plan).run(inputs))


@pytest.mark.parametrize("shape", [(), (0, 3), (1 << 19,)])
def test_tensors_from_empty_to_larger_than_a_pipe(shape):
    x = np.asarray(random(shape))
    (y,) = open_runner(scale_plan(shape), "adb").run([x])
    np.testing.assert_array_equal(y, 3 * (2 * x), strict=True)
    assert y.flags.writeable


def test_profiling_sends_an_input_once_for_all_runners(sent):
    plan, x = scale_plan(), X + 0.25
    plan = replace(plan, launches=(replace(plan.launches[0], global_size=(0, 1, 1)), *plan.launches))
    for _ in range(2):
        empty, *others = open_runner(plan, "adb").profile([x], repeat=40)
        assert empty == 0 and len(others) == 2 and min(others) > 0
    assert sent == [x.nbytes]


def test_threads_take_turns():
    runners = [open_runner(scale_plan(), "adb") for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: runners[n % 2].run([X + n])[0], range(16)))
    np.testing.assert_array_equal(results, [6 * (X + n) for n in range(16)])


def test_a_second_connection_pushes_and_builds_nothing(home, sent):
    open_runner(weighted_plan(), "adb")
    before = files(home, "runner-*") | files(home, "cache/*")
    assert {path.name.split("-")[0] for path in before} == {"runner", "program", "constant"}
    disconnect()
    shutil.rmtree(home / "host/snaplight", ignore_errors=True)
    sent.clear()
    (y,) = open_runner(weighted_plan(), "adb").run([])
    np.testing.assert_array_equal(y, 3 * (2 * random((1 << 14,))))
    assert files(home, "runner-*") | files(home, "cache/*") == before
    assert not sent and not (home / "host/snaplight").exists()


@pytest.mark.parametrize("damage", [lambda data: data[:5], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_damaged_cache_entries_are_made_again(home, damage):
    for path in files(home, "cache/*"):
        path.unlink()
    (expected,) = open_runner(weighted_plan(), "adb").run([])
    for path in (before := files(home, "cache/*")):
        path.write_bytes(damage(path.read_bytes()))
    np.testing.assert_array_equal(open_runner(weighted_plan(), "adb").run([])[0], expected)
    assert len(before) == 2 and all(path.stat().st_ino != inode for path, inode in before.items())


def test_what_has_lain_unused_is_removed(home):
    open_runner(weighted_plan(), "adb")
    old, *recent = files(home, "cache/*")
    os.utime(old, (0, 0))
    installing.install(connect("adb").session.phone)
    assert set(files(home, "cache/*")) == set(recent)


def test_failures_of_one_plan_leave_the_connection_usable(home):
    backend, plan = connect("adb"), scale_plan()
    with pytest.raises(
        DeviceError, match=r"\Akernel scale does not build .*'first'; see .*failed-build.txt\Z"
    ):
        open_runner(
            scale_plan(kernel=replace(SCALE, source=SCALE.source.replace("factor *", "first *"))), "adb"
        )
    assert "first *" in (home / "host/snaplight/failed-build.txt").read_text()
    with pytest.raises(DeviceError, match="create kernel absent: clCreateKernel failed: INVALID_KERNEL_NAME"):
        open_runner(scale_plan(kernel=replace(SCALE, name="absent")), "adb")
    with pytest.raises(DeviceError, match="bytes in one allocation"):
        open_runner(replace(plan, memories=(*plan.memories, Buffer(2**50))), "adb")
    with pytest.raises(InputError, match="time-out"):
        open_runner(plan, "adb", timeout=0)
    np.testing.assert_array_equal(open_runner(plan, "adb").run([X])[0], 6 * X)
    assert connect("adb") is backend


def test_a_hang_is_killed_and_costs_one_call():
    disconnect()
    bystander = open_runner(scale_plan(), "adb")
    open_runner(scale_plan(kernel=ENDLESS), "adb")  # so that no build is under the short time-out
    with pytest.raises(DeviceError, match="took over 1 s"):
        open_runner(scale_plan(kernel=ENDLESS), "adb", timeout=1).run([X])
    assert not runner_processes()
    np.testing.assert_array_equal(bystander.run([X])[0], 6 * X)


def test_a_crash_is_named():
    wild = replace(SCALE, source=SCALE.source.replace("y[get_global_id(0)]", "y[1L << 50]"))
    with pytest.raises(DeviceError, match=r"died \(.*\): `adb logcat"):
        open_runner(scale_plan(kernel=wild), "adb").run([X])


def test_a_dropped_connection_costs_one_call():
    plan = replace(scale_plan(), kernels=(SCALE, SCALE))
    runner = open_runner(plan, "adb")
    try:
        with pytest.raises(DeviceError, match=r"connection to .* dropped .*: reconnect it"):
            open_runner(plan, "adb", progress=lambda built, _: built == 1 and adb("disconnect", SERIAL))
    finally:
        adb("connect", SERIAL)
        adb("wait-for-device")
    np.testing.assert_array_equal(runner.run([X])[0], 6 * X)


def test_a_phone_without_opencl(monkeypatch):
    disconnect()
    monkeypatch.setattr(installing, "LIBRARIES", ("/vendor/lib64/libOpenCL.so", "libm.so.6"))
    with pytest.raises(DeviceError, match="has no OpenCL library"):
        device_of("adb")


def test_the_commands(tmp_path, capfd):
    onnx.save(conv(), path := str(tmp_path / "conv.onnx"))
    assert main(["run", path, "--device", "adb", "--check", "--repeat", "2", "--json"]) == 0
    record = json.loads(capfd.readouterr().out)
    assert (record["device"]["id"], record["target"]) == (f"adb:{SERIAL}", "adreno-740")
    assert record["check"]["passed"] and record["timing"]["device_microseconds"] > 0
    assert main(["devices", "--adb"]) == 0
    assert f"adb:{SERIAL}" in capfd.readouterr().out


def test_the_benchmarks_clock():
    clock = Clock(device_of("adb"), 740, modelled=False)
    np.testing.assert_array_equal(clock.run(scale_plan(), [X])[0], 6 * X)
    assert min(clock.microseconds(scale_plan(), [X])) > 0
