import json

import pytest

import snaplight as sl
from benchmarks.cli import main
from benchmarks.hexagon import suite
from benchmarks.hexagon.problems import Add, Conv, Matmul
from benchmarks.layers import Layer


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(problems, *options):
        monkeypatch.setattr(suite, "SECTIONS", {"Small": problems})
        status = main(["hexagon", "--json", str(tmp_path / "out.json"), *options])
        return status, json.loads((tmp_path / "out-hexagon.json").read_text())["sections"]["Small"]

    return run


def test_the_issue_limit_is_256_products_or_one_load_a_packet():
    assert Matmul(128, 256, 256).limit == 32_768
    assert Conv(Layer.parse("64,64,28,3,1")).limit == 112_896
    assert Add(65536).limit == 1024


def test_layers_are_counted_and_checked_beside_stock_tvm(run, capsys):
    problems = [
        Matmul(9, 30, 35, zero_points=True),
        Conv(Layer.parse("8,8,6,3,2,g8")),
        Add(1024, rescaled=True),
    ]
    status, rows = run(problems)
    assert status == 0
    assert "not cycles" in capsys.readouterr().out
    for row in rows:
        assert row["steps"] <= 1
        assert min(row["packets"], row["unscheduled"]) > row["limit"]
    assert rows[0]["intrinsic"] < rows[0]["unscheduled"]


def test_a_wrong_result_gets_no_figure(run, monkeypatch, capsys):
    correct = sl.Model.run
    monkeypatch.setattr(sl.Model, "run", lambda *arguments: [correct(*arguments)[0] ^ 2])
    assert run([Add(1024)], "--peers")[0] == 1
    printed = capsys.readouterr()
    assert "failed" in printed.out
    assert "snaplight on add 1 KiB: ValueError: y differs from onnxruntime by 2 steps" in printed.err
