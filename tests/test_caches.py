"""Inputs that stay on the device, and grow with each run."""

import contextlib
import json
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tvm import relax, te, tirx
from tvm.relax import op

import snaplight as sl
from snaplight.cli import main
from snaplight.runtime.devices import find_device
from snaplight.runtime.opencl import OpenCLRunner
from tests.support import assert_close, prim_func, random, relax_module

NEW, PAST = (tirx.Var(name, "int64") for name in ("new", "past"))
KEYS, VALUES = (random((32, 32), seed=seed) / 6 for seed in range(2))
X = random((12, 32))
OPTIONS = {"bounds": {"new": 5, "past": 12}, "caches": {"keys": "output0", "values": "output2"}}


def decoder():
    def build(keys, x, values):
        emit = relax.BlockBuilder.current().emit
        keys, values = (
            emit(op.concat([past, op.matmul(x, relax.const(weights))]))
            for past, weights in ((keys, KEYS), (values, VALUES))
        )
        y = op.matmul(op.nn.softmax(op.matmul(x, op.permute_dims(keys))), values)
        return relax.Tuple([keys, y, values])

    return relax_module(build, keys=(PAST, 32), x=(NEW, 32), values=(PAST, 32))


def expected(start, stop):
    scores = np.exp(X[start:stop] @ (X[:stop] @ KEYS).T)
    return scores / scores.sum(1, keepdims=True) @ X[:stop] @ VALUES


def decode(run, *stops):
    for start, stop in zip((0, *stops), stops, strict=False):
        (y,) = run(X[start:stop])
        assert_close(y, expected(start, stop), 1e-4)


def check_decoding(model, disconnect):
    """On a remote device, whose connection `disconnect` ends."""
    decode(lambda x: model.run({"x": x}), 3, 4, 9, 10)
    assert len(model.profile({"x": X[:1]}, 1)) == len(model.step_kernels)
    disconnect()
    with pytest.raises(sl.DeviceError, match="caches were lost"):
        model.run({"x": X[10:]})
    model.reset()
    decode(lambda x: model.run({"x": x}), 1, 3)


@pytest.fixture(scope="module")
def compiled():
    return sl.compile(decoder(), **OPTIONS)


@pytest.fixture
def model(compiled):
    compiled.reset()
    return compiled


@pytest.mark.parametrize("device", ["intel", "oclgrind"])
def test_caches_grow_on_poisoned_memory(model, device):
    runner = OpenCLRunner(model.plan, device, poison=True)
    decode(lambda x: runner.run([x]), 3, 4, 5, 10, 11, 12)
    runner.reset()
    decode(lambda x: runner.run([x]), 1, 3)


def test_a_refused_run_changes_nothing(model):
    decode(lambda x: model.run({"x": x}), 5, 10)
    for inputs, device, cause in [
        ({"x": X[:3]}, None, "hold 10 positions, and 3 more would pass 12, the bound of 'past'"),
        ({"x": X[:6]}, None, "input 'x' .* the bound of 'new' is 5"),
        ({"x": X[:1], "keys": X}, None, "'keys' is a cache"),
        ({"x": X[:1]}, "oclgrind", "the caches are on device"),
    ]:
        with pytest.raises(sl.InputError, match=cause):
            model.run(inputs, device)
    assert len(model.profile({"x": X[:1]}, 1)) == len(model.step_kernels)
    assert model.cached == 10
    assert_close(model.run({"x": X[10:]})[0], expected(10, 12), 1e-4)
    model.reset()
    assert model.cached == 0


def test_any_name_of_the_device_finds_the_caches(model):
    names = iter([None, find_device().id, find_device().id.upper()])
    decode(lambda x: model.run({"x": x}, next(names)), 2, 3, 5)


def test_threads_cannot_start_the_caches_on_two_devices(model, monkeypatch):
    real, both_running = OpenCLRunner.run, threading.Barrier(2)

    def run(runner, inputs):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_running.wait(0.5)
        return real(runner, inputs)

    monkeypatch.setattr(OpenCLRunner, "run", run)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(model.run, {"x": X[:1]}, device) for device in (None, "oclgrind")]
    assert {type(one.exception()) for one in runs} == {type(None), sl.InputError}


def test_one_position_has_launches_of_its_own_and_the_same_weights(model):
    plan = model.plan
    assert [port.name for port in plan.inputs + plan.outputs] == ["x", "output1"]
    assert plan.route({"new": 1, "past": 3}) is plan.step and plan.route({"new": 2, "past": 3}) is plan
    assert plan.step.inputs[0].declared == (1, 32)
    assert sum(array.nbytes for array in plan.constants.values()) == KEYS.nbytes + VALUES.nbytes


def test_a_saved_plan_has_the_caches_and_each_weight_once(model, tmp_path, capsys):
    model.export(path := tmp_path / "net.plan")
    with zipfile.ZipFile(path) as archive:
        assert sum(one.file_size for one in archive.infolist()[1:]) == KEYS.nbytes + VALUES.nbytes
    saved = sl.load(path)
    decode(lambda x: saved.run({"x": x}), 2, 3)
    assert (saved.cached, saved.report(reasons=True)) == (3, model.report(reasons=True))
    assert main(["run", str(path), "--shape", "x=1,32", "--repeat", "1", "--json"]) == 0
    names = [kernel["name"] for kernel in json.loads(capsys.readouterr().out)["kernels"]]
    assert names == [kernel.name for kernel in model.step_kernels]
    assert main(["run", str(path), "--shape", "x=rows,32"]) == 2
    assert "--shape cannot rename" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"caches": ["keys"]}, "mapping"),
        ({"caches": {"k": "output0"}}, "no input 'k'"),
        ({"caches": {"keys": "y"}}, "no output 'y'"),
        ({"caches": {"keys": "output0", "values": "output0"}}, "two caches"),
        ({"caches": {"keys": "output1"}}, "'keys'.* cannot be a cache"),
        ({"bounds": {"new": 5}}, "give its length a bound"),
        ({"bounds": {"past": 5}}, "input 'x' has the symbolic shape"),
        ({"bounds": {"past": 4}, "shapes": {"x": (5, 32)}}, "adds 5 positions, but the bound of 'past' is 4"),
        ({"target": "hexagon-v68"}, "on an Adreno"),
    ],
    ids=str,
)
def test_bad_caches(options, cause):
    with pytest.raises((sl.InputError, sl.ModelError), match=cause):
        sl.compile(decoder(), **OPTIONS | options)


def test_caches_of_two_lengths_are_refused():
    def build(a, b, x):
        return relax.Tuple([op.concat([a, x]), op.concat([b, x]), op.exp(x)])

    mod = relax_module(build, a=(PAST,), b=(tirx.Var("other", "int64"),), x=(NEW,))
    with pytest.raises(sl.ModelError, match="one length"):
        sl.compile(mod, bounds={"past": 4, "other": 4, "new": 2}, caches={"a": "output0", "b": "output1"})


def test_a_prim_func_has_none():
    x = te.placeholder((PAST,), name="x")
    with pytest.raises(sl.InputError, match="ONNX and Relax"):
        sl.compile(prim_func(x, x + x), bounds={"past": 4}, caches={"x": "y"})
