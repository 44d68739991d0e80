"""The command line, in-process where it can be, on tiny models."""

import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import snaplight as sl
from snaplight.cli import main, progress
from snaplight.cli.reference import tolerance
from snaplight.graph.reports import kernel_table
from snaplight.runtime.opencl import OpenCLRunner

NAN, INF = np.nan, np.inf


def model_of(nodes, inputs, outputs, weights=()):
    """`inputs` maps a name to (dtype, shape), and `outputs` a name to a dtype."""

    def value(name, dtype, shape=None):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    graph = helper.make_graph(
        nodes,
        "tiny",
        [value(name, *spec) for name, spec in inputs.items()],
        [value(name, dtype) for name, dtype in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in dict(weights).items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def conv(dtype="float32", batch=1):
    weights = {"w": np.random.default_rng(0).normal(size=(8, 4, 3, 3)).astype(dtype)}
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    return model_of([node], {"x": (dtype, [batch, 4, 6, 6])}, {"y": dtype}, weights)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(conv(), "conv.onnx")
    onnx.save(conv(batch="batch"), "batched.onnx")
    np.save("x.npy", np.ones((1, 4, 6, 6), np.float32))


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs a command that must end with `status`, and returns its standard output and error."""
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", INF)

    def call(*argv, status=0):
        assert main(argv) == status, capfd.readouterr()
        return capfd.readouterr()

    return call


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def fresh_process(*argv, **options):
    return subprocess.run([sys.executable, *argv], **{"capture_output": True, "text": True, **options})


def test_run_shows_the_kernels_and_says_what_is_random_or_estimated(cli):
    out, err = cli("run", "conv.onnx", "--check")
    for piece in ("conv2d_0", "texture", "seeded random", "not a measurement", "Matches onnxruntime"):
        assert piece in out
    assert not err
    assert max(map(len, out.splitlines())) <= 100


@pytest.mark.parametrize(("options", "runs"), [((), 1), (("--repeat", "3"), 5)])
def test_the_model_runs_once_unless_it_is_timed(cli, monkeypatch, options, runs):
    calls, enqueue = [], OpenCLRunner._enqueue
    monkeypatch.setattr(OpenCLRunner, "_enqueue", lambda *args: calls.append(1) or enqueue(*args))
    out, _ = cli("run", "conv.onnx", "--check", "--output", "y.npz", *options)
    assert len(calls) == runs
    assert ("device us" in out) == ("not an Adreno" in out) == ("est. us" not in out) == bool(options)


def test_json_is_one_object(cli):
    result = strict(
        cli("run", "batched.onnx", "--shape", "x=2,4,6,6", "--check", "--repeat", "1", "--json").out
    )
    assert "conv" in [kernel["rule"] for kernel in result["kernels"]]
    assert all(kernel["name"] and kernel["device_microseconds"] >= 0 for kernel in result["kernels"])
    assert result["inputs"][0]["random"]
    assert result["outputs"] == [{"name": "y", "dtype": "float32", "shape": [2, 8, 6, 6]}]
    assert result["check"]["passed"]


@pytest.mark.parametrize("target", ["adreno-740", "hexagon-v68"])
def test_a_bound(cli, target):
    nodes = [helper.make_node("Concat", ["x", "z"], ["y"], axis=0)]
    inputs = {"x": ("float32", ["n", 3]), "z": ("float32", ["n + 1", 3])}
    onnx.save(model_of(nodes, inputs, {"y": "float32"}), "m.onnx")
    words = "m.onnx", "--bound", "n=5", "--target", target, "--json"
    for options, rows in [((), 11), (("--shape", "x=2,3"), 5)]:
        assert strict(cli("run", *words, "--check", *options).out)["outputs"][0]["shape"] == [rows, 3]
    shape = strict(cli("explain", *words).out)["inputs"][0]["shape"]
    assert shape == ["n" if target.startswith("adreno") else 5, 3]


def test_an_input_fixes_the_shape_and_may_be_another_float(cli):
    np.save("three.npy", np.asfortranarray(np.ones((3, 4, 6, 6), ">f8")))
    out, _ = cli("run", "batched.onnx", "--input", "x=three.npy", "--check")
    assert "[3, 8, 6, 6]" in out
    assert "random" not in out


def test_random_inputs_suit_their_dtypes_and_repeat(cli):
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Not", ["mask"], ["inverse"]),
        helper.make_node("Cast", ["pixels"], ["wide"], to=TensorProto.INT32),
        helper.make_node("Neg", ["scalar"], ["negated"]),
    ]
    inputs = {"ids": ("int64", [32]), "mask": ("bool", [32]), "pixels": ("uint8", [32])}
    inputs["scalar"] = ("float32", [])
    outputs = {"rows": "float32", "inverse": "bool", "wide": "int32", "negated": "float32"}
    onnx.save(model_of(nodes, inputs, outputs, {"table": np.eye(2, dtype=np.float32)}), "m.onnx")
    cli("run", "m.onnx", "--check", "--output", "first")
    cli("run", "m.onnx", "--shape", "scalar=", "--output", "second")
    with np.load("first") as first, np.load("second") as second:
        assert all(np.array_equal(first[name], second[name]) for name in outputs)
        assert all(len(np.unique(first[name])) > 1 for name in ("rows", "inverse", "wide"))


def test_odd_names_pass_through_unchanged(cli):
    names = ["/a/b:0", "file", "allow_pickle", "'\"", "выход", "[/red]", "y", "y.npy", "../up", "dir/"]
    nodes = [helper.make_node("Add", [a, "a=b"], [b]) for a, b in zip(["a", *names], names, strict=False)]
    inputs = dict.fromkeys(("a", "a=b"), ("float32", ["n"]))
    onnx.save(model_of(nodes, inputs, dict.fromkeys(names, "float32")), "[bold].onnx")
    np.save("zeros.npy", np.zeros(2, np.float32))
    np.save("c=d.npy", np.ones(2, np.float32))
    options = ("--input", "a=zeros.npy", "--input", "a=b=c=d.npy", "--shape", "a=b=2", "--output", "out.bin")
    out, _ = cli("run", "[bold].onnx", "--check", *options)
    assert "[bold].onnx" in out
    assert "[/red]" in out
    with np.load("out.bin") as saved:
        assert saved.files == names
        assert [saved[name][0] for name in names] == list(range(1, len(names) + 1))


@pytest.mark.parametrize(
    ("stored", "options", "allowed"),
    [
        ("float32", ("--accumulate", "float16"), 1e-4),
        ("float32", ("--dtype", "float16"), 2e-2),
        ("float16", (), 2e-2),
        ("float32", ("--dtype", "float16", "--accumulate", "float16"), 5e-2),
    ],
)
def test_the_tolerance_follows_the_precision(cli, stored, options, allowed):
    onnx.save(conv(stored), "m.onnx")
    assert strict(cli("run", "m.onnx", "--check", "--json", *options).out)["check"]["tolerance"] == allowed


@pytest.mark.parametrize(("source", "to", "allowed"), [("x", "FLOAT16", 2e-2), ("w", "FLOAT", 1e-4)])
def test_float16_arithmetic_widens_the_tolerance_and_float16_storage_does_not(source, to, allowed):
    node = helper.make_node("Cast", [source], ["inner"], to=getattr(TensorProto, to))
    model = model_of([node], {"x": ("float32", [1])}, {}, {"w": np.ones(1, np.float16)})
    assert tolerance(model, None, "float32") == allowed


@pytest.mark.parametrize("fault", [1.0, NAN])
def test_a_wrong_output_fails_the_check_and_is_still_saved(cli, monkeypatch, fault):
    run = OpenCLRunner.run
    monkeypatch.setattr(OpenCLRunner, "run", lambda *args: [one + np.float32(fault) for one in run(*args)])
    out, err = cli("run", "conv.onnx", "--check", "--json", "--output", "y.npz", status=1)
    assert not strict(out)["check"]["passed"]
    assert err == "snaplight: the check against onnxruntime failed for 'y'\n"
    assert Path("y.npz").exists()


@pytest.fixture
def bad_files():
    Path("cut.onnx").write_bytes(Path("conv.onnx").read_bytes()[:200])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    Path("header.npy").write_bytes(Path("x.npy").read_bytes().replace(b"}", b"("))
    Path("latin.onnx").write_bytes(Path("conv.onnx").read_bytes().replace(b"\x01y", b"\x01\xe9"))
    Path("garbled.onnx").write_bytes(Path("conv.onnx").read_bytes().replace(b"Conv", b"C\xe9nv"))
    Path("empty").touch()
    Path("link").symlink_to("conv.onnx")
    os.mkfifo("pipe")
    np.save("objects.npy", np.array([{}]))
    np.save("ints.npy", np.ones((1, 4, 6, 6), np.int32))
    np.save("flat.npy", np.ones(3, np.float32))
    np.savez("archive.npz", x=np.ones(3))
    onnx.save(conv(), "split.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    Path("inner").mkdir()
    for name, location in [
        ("above", "../weights"),
        ("absolute", str(Path("weights").absolute())),
        ("lost", "gone"),
    ]:
        model = onnx.load("split.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        Path("inner", f"{name}.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required"),
        ("train conv.onnx", "'train'"),
        ("tune conv.onnx", "--records"),
        ("run", "MODEL"),
        ("explain conv.onnx --check", "--check"),
        ("run missing\n[/b].onnx", "cannot read missing\\n[/b].onnx"),
        ("run cut.onnx", "cut.onnx is not a complete ONNX model"),
        ("explain x.npy --json", "x.npy is not a complete ONNX model"),
        ("run latin.onnx", "the name b'\\xe9' is not UTF-8"),
        ("run garbled.onnx", "the name b'C\\xe9nv' is not UTF-8"),
        ("run batched.onnx --shape x=0,4,6,6", "positive integers"),
        ("run inner", "cannot read inner"),
        ("run inner/lost.onnx", "cannot read the external data of inner/lost.onnx"),
        ("run inner/above.onnx", "outside the directory"),
        ("run inner/absolute.onnx", "absolute path"),
        ("run conv.onnx --target mali", "unknown target 'mali'"),
        ("run conv.onnx --dtype int8", "'int8'"),
        ("run conv.onnx --accumulate half", "'half'"),
        ("run conv.onnx --device abacus", "no OpenCL device matches 'abacus'"),
        ("run conv.onnx --repeat 0", "--repeat"),
        ("run batched.onnx", "--shape or --input"),
        ("run batched.onnx --shape 1,4,6,6", "NAME="),
        ("run batched.onnx --shape x=1,4,six,6", "'six'"),
        ("run batched.onnx --shape x=99999999999999999999,4,6,6", "whole number"),
        ("run batched.onnx --shape x=1,4,6,7", "the model declares [batch, 4, 6, 6]"),
        ("run batched.onnx --shape z=1", "no input 'z'; its inputs are 'x'"),
        ("run batched.onnx --shape x=1,4,6,6 --shape x=2,4,6,6", "--shape is given twice for 'x'"),
        ("run batched.onnx --shape x=2,4,6,6 --input x=x.npy", "--shape says (2, 4, 6, 6)"),
        ("run batched.onnx --bound batch", "NAME=N"),
        ("run batched.onnx --bound rows=4", "no input has a symbolic dimension 'rows'; they have 'batch'"),
        ("run batched.onnx --bound batch=4 --bound batch=5", "--bound is given twice for 'batch'"),
        ("run batched.onnx --bound batch=4 --shape x=5,4,6,6", "the bound of 'batch' is 4"),
        ("run batched.onnx --shape x=99999999,4,6,6", "too large for 32-bit indices"),
        ("run conv.onnx --input x.npy", "NAME=FILE.npy"),
        ("run conv.onnx --input x=", "NAME=FILE.npy"),
        ("run conv.onnx --input z=x.npy", "no input 'z'"),
        ("run conv.onnx --input x=x.npy --input x=x.npy", "--input is given twice for 'x'"),
        ("run conv.onnx --input x=missing.npy", "cannot read missing.npy"),
        *(
            (f"run conv.onnx --input x={file}", f"{file} is not a complete .npy file")
            for file in ("cut.npy", "header.npy", "empty", "objects.npy", "archive.npz")
        ),
        ("run conv.onnx --input x=ints.npy", "dtype int32"),
        ("run conv.onnx --input x=flat.npy", "cannot have the shape [3]"),
        ("run conv.onnx --output=", "needs a path"),
        ("run conv.onnx --output missing/y.npz", "No such file"),
        ("run conv.onnx --output x.npy/y.npz", "Not a directory"),
        (f"run conv.onnx --output {'y' * 300}", "too long"),
        *((f"run conv.onnx --output {path}", "not a regular file") for path in (".", "new/", "pipe")),
        ("run conv.onnx --output link", "overwrite conv.onnx"),
        ("run conv.onnx --input x=x.npy --output ./x.npy", "overwrite x.npy"),
        ("run split.onnx --output weights", "overwrite weights"),
    ],
)
def test_bad_input_gets_one_line_before_any_compile(cli, monkeypatch, bad_files, command, cause):
    monkeypatch.setattr(sl, "compile", lambda *args, **options: pytest.fail("it compiled"))
    out, err = cli(*filter(None, command.split(" ")), status=2)
    assert not out
    assert cause in err
    assert err.count("\n") == 1


def test_check_names_the_extra_that_it_needs(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "snaplight[check]" in cli("run", "conv.onnx", "--check", status=2).err


def test_a_model_that_onnxruntime_refuses_gets_one_line(cli):
    model = conv()
    model.ir_version = 99
    onnx.save(model, "m.onnx")
    out, err = cli("run", "m.onnx", "--check", status=2)
    assert (out, err.count("\n")) == ("", 1)
    assert "onnxruntime cannot run m.onnx" in err


def test_explain_needs_no_device():
    Path("no-drivers").mkdir()
    environment = {**os.environ, "OCL_ICD_VENDORS": "no-drivers"}
    refused = fresh_process("-m", "snaplight", "devices", env=environment)
    assert (refused.returncode, "no OpenCL device" in refused.stderr) == (2, True)
    done = fresh_process("-m", "snaplight", "explain", "conv.onnx", env=environment)
    assert done.returncode == 0, done.stderr
    for piece in ("conv", "6x6x1", "tile", "est. us", "stored in global.texture: ", "not the conv rule: "):
        assert piece in done.stdout


def test_the_table_keeps_to_100_columns_with_long_names():
    kernels = [replace(one, name="n" * 30, image="640x640x128") for one in sl.compile("conv.onnx").kernels]
    assert max(map(len, kernel_table(kernels).splitlines())) <= 100


def test_devices_and_version(cli):
    first = strict(cli("devices", "--json").out)["devices"][0]
    assert f"The default is {first['id']}." in cli("devices").out
    assert cli("--version").out == f"snaplight {metadata.version('snaplight')}\n"


def test_help_and_devices_do_not_import_tvm():
    script = (
        "import sys; from snaplight.cli import main;"
        "assert main(['run', '--help']) == 0 and 'numpy' not in sys.modules;"
        "assert main(['devices']) == 0 and not {'tvm', 'tvm_ffi', 'onnx'} & set(sys.modules)"
    )
    done = fresh_process("-c", script)
    assert done.returncode == 0, done.stderr


def test_progress_in_a_log_is_plain_lines(cli, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    out, err = cli("run", "conv.onnx", "--json")
    assert strict(out)
    assert {line.split()[0] for line in err.splitlines()} == {"Scheduling", "Building"}
    assert err.replace("\n", "").isprintable()


def test_progress_on_a_terminal_is_a_bar(cli, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert strict(cli("explain", "conv.onnx", "--json").out)
    assert "Compiling" in terminal.getvalue()


@pytest.mark.parametrize("disguise", [KeyboardInterrupt, RuntimeError, sl.ModelError])
def test_an_interrupt_is_quiet_whatever_error_it_becomes(cli, monkeypatch, disguise):
    def interrupt(*args, **options):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise disguise from None

    monkeypatch.setattr(sl, "compile", interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert cli("run", "conv.onnx", status=130) == ("", "")
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = fresh_process(
            "-m", "snaplight", "devices", capture_output=False, stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (141, "")
