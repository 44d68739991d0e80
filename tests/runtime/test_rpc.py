"""The RPC device, against TVM's own tracker and servers."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax, te

import snaplight as sl
from snaplight.cli import main
from snaplight.runtime.opencl import OpenCLRunner
from snaplight.runtime.plan import Buffer, Image, Kernel, Launch, LaunchPlan, Port, Scalar
from snaplight.runtime.rpc import connecting
from snaplight.runtime.rpc.connecting import Address, devices_under
from snaplight.runtime.rpc.remote import module_bytes
from snaplight.runtime.rpc.session import Session
from snaplight.runtime.runners import device_of, open_runner
from tests.runtime.test_growth import check_growth, check_loss, growing_plan
from tests.support import assert_close, conv2d, prim_func, random, relax_module
from tests.test_caches import OPTIONS, check_decoding, decoder

X = np.arange(4, dtype="float32")


@pytest.fixture(scope="module")
def at(tmp_path_factory):
    """The address of each server."""
    script, pipe = Path(__file__).with_name("rpc_servers.py"), subprocess.PIPE
    command = ["env", f"TMPDIR={tmp_path_factory.mktemp('servers')}", sys.executable, script]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as servers:
        ports = json.loads(servers.stdout.readline())
        specs = {name: f"rpc://127.0.0.1:{port}" for name, port in ports.items()}
        for _ in range(600):
            with suppress(sl.DeviceError):
                if len(devices_under(f"{specs['tracker']}/phone")) == 2:
                    break
            time.sleep(0.1)
        yield specs


def plan_of(name, amount=1.5):
    """One of the servers' host kernels, with an empty launch after it."""
    kernel = Kernel(name, f"kernel void {name}(global float* x, global float* y, float amount) {{}}")
    launch = Launch(0, (0, 1, Scalar(amount, "float32")), (4, 1, 1), (2, 1, 1))
    x, y = (Port(name, (4,), "float32", n) for n, name in enumerate("xy"))
    launches = launch, replace(launch, global_size=(0, 1, 1))
    return LaunchPlan((kernel,), (Buffer(16), Buffer(16)), {}, (x,), (y,), launches)


def refusal(action, *arguments, **options):
    with pytest.raises(sl.DeviceError) as caught:
        action(*arguments, **options)
    message = str(caught.value)
    del caught  # its traceback holds the session, and so the server
    assert "\n" not in message
    return message


@pytest.mark.parametrize(("server", "key"), [("lone", ""), ("keyed", "/desk"), ("tracker", "/phone")])
def test_runs_and_times(at, server, key):
    runner = open_runner(plan_of("add"), at[server] + key, poison=True)
    assert_close(runner.run([X])[0], X + 1.5)
    launched, empty = runner.profile([X], 3)
    assert launched > 0 == empty


def test_the_command_runs_a_model(at, tmp_path, capsys):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[2, 3] x) => (float[2, 3] y) <float[3] b = {1, -2, 3}> { s = Add(x, b) y = Relu(s) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "net.onnx")
    device = f"{at['tracker']}/phone"
    assert main(["run", str(path), "--device", device, "--check", "--repeat", "1", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["device"]["id"] == device
    assert record["timing"]["device_microseconds"] > 0


def test_sizes_and_caches(at):
    runner = open_runner(growing_plan(), at["lone"], poison=True)
    check_growth(runner)
    Session.of(at["lone"]).lease(None).end()
    check_loss(runner)


def test_a_compiled_decoder(at):
    without_images = sl.target(texture_spatial_limit=0)  # the servers have only host memory
    model = sl.compile(decoder(), without_images, device=at["lone"], **OPTIONS)
    check_decoding(model, lambda: Session.of(at["lone"]).lease(None).end())


def test_runners_of_one_device_share_its_server(at):
    runners = [open_runner(plan_of("add", amount), at["lone"], timeout=30) for amount in (1, 2)]
    assert device_of(at["lone"]) == runners[0].device
    for amount in (1, 2, 1):
        assert_close(runners[amount - 1].run([X])[0], X + amount)
    del runners[0]  # which frees only its own memory
    with pytest.raises(sl.InputError):
        runners[0].run([X[:2]])
    assert_close(runners[0].run([X])[0], X + 2)


def test_workers_spread_over_the_servers_of_a_key(at):
    assert devices_under(at["lone"]) == [at["lone"]]
    with ThreadPoolExecutor() as pool:
        specs = devices_under(f"{at['tracker']}/phone")
        runners = list(pool.map(lambda spec: open_runner(plan_of("name_server"), spec), specs))
        assert len(set(pool.map(lambda runner: runner.run([X])[0][0], runners))) == 2


def test_says_when_no_device_is_free(at, monkeypatch):
    specs = [*devices_under(f"{at['tracker']}/phone"), at["lone"]]
    held = [open_runner(plan_of("add"), spec) for spec in specs]
    with monkeypatch.context() as patch:
        patch.setattr(connecting, "WAIT_SECONDS", 1.0)
        assert "came free" in refusal(device_of, f"{at['tracker']}/phone")
        assert "one client at a time" in refusal(device_of, f"{at['lone']}#2")
    held.clear()
    assert len([open_runner(plan_of("add"), spec) for spec in specs]) == 3


@pytest.mark.parametrize(
    ("server", "key", "message"),
    [
        ("tracker", "/tablet", "no device with the key 'tablet'; its keys are phone"),
        ("tracker", "", "needs rpc://HOST:PORT/KEY; its keys are phone"),
        ("keyed", "/lap", "refuses the key 'lap'"),
        ("keyed", "", "refuses a client without a key"),
        ("bare", "", "has no OpenCL device"),
    ],
)
def test_refusals(at, server, key, message):
    assert message in refusal(device_of, at[server] + key)


def test_an_unreachable_server():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal(device_of, f"rpc://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize(
    "spec", ["rpc:", "rpc://h", "rpc://:1", "rpc://h:0", "rpc://h:70000", "rpc://h:1/a b"]
)
def test_malformed_addresses(spec):
    assert "is not of the form" in refusal(Address.of, spec)


@pytest.mark.parametrize(
    ("kernel", "timeout", "message"),
    [
        ("broken", None, "could not run kernel broken: 1:9: error: no such type"),
        ("drop", None, "the connection was dropped"),
        ("hang", 2, "took over 2 s"),
    ],
)
def test_a_failure_costs_one_run(at, kernel, timeout, message):
    good, bad = (open_runner(plan_of(name), at["lone"], timeout=timeout) for name in ("add", kernel))
    assert message in refusal(bad.run, [X])
    assert_close(good.run([X])[0], X + 1.5)


def test_a_module_is_saved_as_tvm_saves_one():
    x = te.placeholder((2, 2, 2, 2, 2, 2))
    schedule = tvm.s_tir.Schedule(prim_func(x, te.compute(x.shape, lambda *i: x[i] + 1, name="y")))
    tags = [f"{level}.{axis}" for level in ("blockIdx", "threadIdx") for axis in "xyz"]
    for loop, tag in zip(schedule.get_loops("y"), tags, strict=True):
        schedule.bind(loop, tag)
    built = tvm.compile(schedule.mod, sl.target(), tir_pipeline=sl.TIR_PIPELINE).mod
    ours = module_bytes(Kernel("main_kernel", ""), (0, 1))
    header = ours[: ours.index(b"// Function") - 8]
    assert header in tvm.get_global_func("runtime.ModulePackImportsToTensor")(built).numpy().tobytes()


def test_flat_images_work_as_the_arrays_that_a_server_allocates():
    x, w = random((1, 8, 6, 6)), random((8, 8, 3, 3))
    plan = sl.compile(
        relax_module(lambda x: relax.op.nn.conv2d(x, relax.const(w), padding=1), x=x.shape)
    ).plan
    assert any(isinstance(one, Image) and not one.is_array for one in plan.memories)
    sources = (module_bytes(one, ()).split(b"// Function: ")[1].partition(b"\n")[2] for one in plan.kernels)
    arrays = replace(
        plan,
        kernels=tuple(
            replace(one, source=new.decode()) for one, new in zip(plan.kernels, sources, strict=True)
        ),
        memories=tuple(
            replace(one, is_array=True) if isinstance(one, Image) else one for one in plan.memories
        ),
    )
    assert_close(OpenCLRunner(arrays, poison=True).run([x])[0], conv2d(x, w, padding=(1, 1, 1, 1)))
