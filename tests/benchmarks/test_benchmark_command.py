import json
from pathlib import Path

import pytest

from benchmarks import run, suites
from benchmarks.cli import main
from benchmarks.results import OURS


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def saved_rows() -> list[dict]:
    results = json.loads(Path("build/benchmarks.json").read_text())
    return [row for section in results["sections"] for row in section["rows"]]


def test_a_suite_is_printed_and_saved(capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["layers", "--modelled", "--sums", "--peers", "mnn"]) == 0
    assert "never checked against a phone" in capsys.readouterr().out
    assert [row["name"] for row in saved_rows()] == [*suites.DENSE_LAYERS, *suites.DEPTHWISE_LAYERS]
    assert "MNN" in Path("build/benchmarks.svg").read_text()


def test_a_layer_is_compiled_checked_and_timed_without_its_conversions() -> None:
    assert main(["8,12,9x14,3,1", "--modelled", "--peers"]) == 0
    timings = saved_rows()[0]["timings"]
    assert list(timings) == list(OURS)
    for timing in timings.values():
        assert timing["error"] < 1e-2
        assert timing["conversion_launches"] == 2


def test_an_operator_stands_beside_its_floor(capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["matmul:33x64x48", "--modelled", "--sums", "float16", "--peers"]) == 0
    (row,) = saved_rows()
    assert row["timings"][OURS[0]]["microseconds"] > row["floor"]["microseconds"] > 5
    assert "time over floor" in capsys.readouterr().out


def test_a_failing_engine_is_named_and_the_others_still_run(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    monkeypatch.setitem(run.ENGINES, "tvm", lambda workload, clock: 1 / 0)
    assert main(["96,24,56,1,1", "--modelled", "--sums", "--peers", "tvm", "mnn"]) == 1
    assert "tvm on 96,24,56,1,1: ZeroDivisionError" in capsys.readouterr().err
    assert list(saved_rows()[0]["timings"]) == ["mnn"]


@pytest.mark.parametrize("selection", ["resnet19", "8,8,8", "matmul:8x8", "gelu:8x8", "softmax:0x8"])
def test_an_unknown_selection_is_named(selection: str, capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit, match="2"):
        main([selection])
    assert selection in capsys.readouterr().err


def test_an_unknown_device_is_named(capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["--device", "abacus"]) == 2
    assert "abacus" in capsys.readouterr().err
