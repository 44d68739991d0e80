import json

import numpy as np
import onnx
import pytest

from snaplight.cli import main
from snaplight.cli.comparison import compare
from snaplight.cli.steps import Steps

MODEL = """
<ir_version: 9, opset_import: ["" : 17]>
net (float[1, 4, 6, 40] x) => (float[1, 4, 3, 20] pooled, float[1, 4, 6, 40] squared)
<float scale = {0.05}, uint8 zero = {120}> {
    bytes = QuantizeLinear(x, scale, zero)
    real = DequantizeLinear(bytes, scale, zero)
    most = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(real)
    again = QuantizeLinear(most, scale, zero)
    pooled = DequantizeLinear(again, scale, zero)
    squared = Mul(x, x)
}
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "net.onnx")

    def call(command, *options):
        return main([command, "net.onnx", "--target", "hexagon-v68", *options]), *capsys.readouterr()

    return call


def test_run_counts_packets_and_checks_in_steps(cli):
    status, out, _ = cli("run", "--check", "--json", "--output", "out.npz")
    record = json.loads(out)
    assert status == 0 and record["check"]["passed"] and record["device"]["id"] == "qemu"
    assert "0 quantisation steps apart" in record["check"]["outputs"][0]["detail"]
    assert all(kernel["packets"] > 0 and kernel["rule"] for kernel in record["kernels"])
    assert any(kernel["stand_in"].startswith("scalar build") for kernel in record["kernels"])
    assert np.load("out.npz")["pooled"].shape == (1, 4, 3, 20)


def test_the_reports_say_what_ran(cli):
    ran, explained = cli("run")[1], cli("explain")[1]
    assert "They are not cycles" in ran and "Ran in qemu" in ran and "packets" not in explained.split("\n")[2]
    assert "scalar build" in ran and "scalar build" in explained


def test_compile_writes_a_library(cli, tmp_path):
    status, out, _ = cli("compile", "-o", "net.so")
    assert status == 0 and "It was not run" in out
    assert (tmp_path / "net.so").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "--repeat", "2"], "no clock"),
        (["run", "--device", "cpu"], "only on the device 'qemu'"),
        (["compile"], "required: -o"),
        (["compile", "-o", "net.onnx"], "would overwrite"),
        (["compile", "-o", "missing/net.so"], "cannot write"),
        (["compile", "-o", "net.so", "--host", "android"], "takes no host"),
    ],
)
def test_bad_options_get_one_line(cli, words, cause):
    status, out, err = cli(*words)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


@pytest.mark.parametrize(
    ("apart", "roundings", "passed"), [(1, 1, True), (2, 1, False), (20, 99, True), (21, 99, False)]
)
def test_steps_are_bounded_by_the_roundings_and_the_tolerance(apart, roundings, passed):
    expected = np.uint8([0, 200])
    assert compare(expected + np.uint8([apart, 0]), expected, 0.1, Steps(1, roundings)).passed == passed
