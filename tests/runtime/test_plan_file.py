"""Saved launch plans. Those beside this file stand for users' files: never write them again."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from tvm import te

import snaplight as sl
from snaplight.cli import main
from snaplight.runtime.plan import Buffer, Image, Kernel, Launch, LaunchPlan, Port, Scalar
from snaplight.runtime.plan_file import read_plan, write_plan
from tests.support import assert_close, conv2d, prim_func, random

VERSION_1 = Path(__file__).with_name("version1.plan")  # y = conv2d(x, WEIGHT), padded by 1
# past grows by x @ WEIGHT[:, :, 0, 0].T, and y is the sum of its rows
VERSION_2 = Path(__file__).with_name("version2.plan")
WEIGHT = (np.arange(288, dtype="float32").reshape(4, 8, 3, 3) % 7 - 3) / 4
X = random((1, 8, 3, 3))
Y = conv2d(X, WEIGHT, padding=(1, 1, 1, 1))


def edited(path, change, original=VERSION_1):
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(path, "w") as new:
        first, *rest = old.namelist()
        change(manifest := json.loads(old.read(first)))
        new.writestr(first, json.dumps(manifest))
        for name in rest:
            new.writestr(name, old.read(name))
    return path


def test_version_1_runs():
    model = sl.load(VERSION_1)
    assert_close(model.run({"x": X})[0], Y)
    assert len(model.profile({"x": X}, 1)) == len(model.kernels)
    assert "conv" in model.report()


def test_version_2_runs():
    model, rows = sl.load(VERSION_2), random((6, 8))
    for start, stop in [(0, 3), (3, 4), (4, 6)]:
        (y,) = model.run({"x": rows[start:stop]})
        assert_close(y, (rows[:stop] @ WEIGHT[:, :, 0, 0].T).sum(0))
    assert model.cached == 6 and "When 'new' is 1" in model.report()
    with pytest.raises(sl.InputError, match="the bound of 'new' is 4"):
        model.run({"x": rows})


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: plan["inputs"][0].update(shape=["other", 8]),
        lambda plan: plan["inputs"][0].update(shape=[["**", "new", 2], 8]),
        lambda plan: plan["sizing"]["bounds"].update(new=999),
        lambda plan: plan["sizing"].update(length="other"),
        lambda plan: plan["caches"][0].update(memory=99),
        lambda plan: plan["step"].update(inputs=[]),
    ],
)
def test_damaged_sizes_are_refused(tmp_path, change):
    with pytest.raises(sl.ModelError, match="damaged"):
        sl.load(edited(tmp_path / "net.plan", change, VERSION_2))


def test_the_command_runs_it_without_tvm(tmp_path):
    np.save(tmp_path / "x.npy", X)
    script = "import sys; sys.modules['tvm'] = sys.modules['tvm_ffi'] = None"
    script += "; from snaplight.cli import main; sys.exit(main())"
    words = ["run", VERSION_1, "--input", "x=x.npy", "--output", "y.npz", "--repeat", "1", "--json"]
    done = subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert "conv" in [one["rule"] for one in json.loads(done.stdout)["kernels"]]
    assert_close(np.load(tmp_path / "y.npz")["y"], Y)


def test_the_command_writes_one(tmp_path, capsys):
    text = '<ir_version: 8, opset_import: ["" : 17]> net (float[N] x) => (float[N] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), source := tmp_path / "net.onnx")
    options, path = ["--target", "adreno-650", "--dtype", "float16", "--shape", "x=3"], tmp_path / "net.plan"
    assert main(["compile", str(source), *options, "-o", str(path)]) == 0
    heading = capsys.readouterr().out.splitlines()[0].partition(" for ")[2]
    path = path.rename(tmp_path / "renamed")
    assert main(["explain", str(path), *options]) == 0
    assert heading in capsys.readouterr().out
    assert_close(sl.load(path).run({"x": [-1.0, 0.5, 2.0]})[0], [0, 0.5, 2])


def test_a_hexagon_plan(tmp_path):
    x = te.placeholder((5,), "int32", "x")
    sl.compile(prim_func(x, te.compute((5,), lambda i: x[i] + 1)), "hexagon-v68").export(tmp_path / "f.plan")
    model = sl.load(tmp_path / "f.plan")
    assert_close(model.run({"x": np.arange(5, dtype="int32")})[0], np.arange(1, 6))
    assert model.kernels[0].packets


def test_every_field_comes_back_and_equal_plans_give_equal_bytes(tmp_path):
    constants = {0: random((2, 3, 4), "float16").T, 2: np.array(7, ">i4"), 3: np.zeros((0, 2), bool)}
    memories = Image(3, 2, 1, "float16", is_array=False), Image(1, 2, 3, "float32"), Buffer(4), Buffer(0)
    launch = Launch(0, (1, Scalar(-np.inf, "float32"), Scalar(2**40, "int64")), (4, 2, 0), (2, 1, 1))
    port = Port("é/\n", (6, 4), "float32", 1)
    plan = LaunchPlan((Kernel("k", "source", 8),), memories, constants, (port,), (port,), (launch,))
    for name in ("a", "b"):
        write_plan(tmp_path / name, plan)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    read = read_plan(tmp_path / "a").plan
    assert vars(read) | {"constants": None} == vars(plan) | {"constants": None}
    assert all(np.array_equal(read.constants[n], array) for n, array in constants.items())
    assert sl.load(tmp_path / "a").kernels[0].name == "k"


def test_a_cut_or_changed_file_is_refused_or_unharmed(tmp_path):
    data, path, good = VERSION_1.read_bytes(), tmp_path / "net.plan", read_plan(VERSION_1).plan
    for at in range(0, len(data), 13):
        path.write_bytes(data[:at])
        with pytest.raises(sl.ModelError, match=r"cut short|not a Snaplight plan"):
            read_plan(path)
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        try:
            plan = read_plan(path).plan
        except sl.ModelError:
            continue
        assert (plan.kernels, plan.launches) == (good.kernels, good.launches)
        assert all(np.array_equal(plan.constants[n], array) for n, array in good.constants.items())


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        (lambda plan: plan.update(version=3, launches=None), [], "version 3"),
        (lambda plan: plan["launches"][0].update(kernel=99), [], "damaged"),
        (lambda plan: plan["launches"][0].update(arguments=[-1]), [], "damaged"),
        (lambda plan: plan["inputs"][0].update(shape=[999]), [], "damaged"),
        (lambda plan: plan["constants"][0].update(dtype="object"), [], "damaged"),
        (lambda plan: plan["notes"].update(kernels=[1]), [], "damaged"),
        (lambda plan: plan["notes"]["kernels"][0].update(estimated_microseconds="x"), [], "damaged"),
        (lambda plan: plan["notes"]["kernels"][0].update(declined=3), [], "damaged"),
        (lambda plan: plan["notes"].update(hexagon={"version": 68, "vtcm_bytes": 0}), [], "damaged"),
        (id, ["--check"], "needs the ONNX file"),
        (id, ["--dtype", "float16"], "already compiled"),
        (id, ["--shape", "x=2,8,3,3"], "'x'"),
    ],
)
def test_refusals_are_one_line(tmp_path, capsys, change, words, message):
    assert main(["run", str(edited(tmp_path / "net.plan", change)), *words]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and message in err


@pytest.mark.parametrize("words", [["compile", "-o"], ["tune", "--records"]])
def test_a_plan_cannot_be_compiled_or_tuned(tmp_path, capsys, words):
    assert main([*words, str(tmp_path / "out"), str(VERSION_1)]) == 2
    assert f"{words[0]} needs the ONNX file" in capsys.readouterr().err


def test_missing_and_foreign_files(tmp_path):
    with pytest.raises(sl.ModelError, match="cannot read"):
        sl.load(tmp_path / "net.plan")
    np.savez(tmp_path / "other.npz", x=X)
    with pytest.raises(sl.ModelError, match="is not a Snaplight plan"):
        sl.load(tmp_path / "other.npz")
