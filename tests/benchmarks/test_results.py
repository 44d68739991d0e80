import json
import math
from xml.etree import ElementTree

import pytest

from benchmarks import chart, tables
from benchmarks.results import BEST_PEER, OURS_FP16, Results, Row, Section, Timing


def row(name: str, ours: float, error: float = 1e-3, **peers: float) -> Row:
    timings = {peer: Timing(time, 1, 1e-3) for peer, time in peers.items()}
    return Row(name, {OURS_FP16: Timing(ours, 1, error), **timings})


def results_of(*rows: Row) -> Results:
    return Results("modelled", True, "a device", {}, [Section("Layers", list(rows))])


def test_conversions_are_counted_apart() -> None:
    timing = Timing.of_launches([1, 10, 20, 2], [True, False, False, True], 0)
    assert timing == Timing(30, 2, 0, 3, 2)
    assert "30.0 / 33.0 (4)" in tables.section_tables(Section("", [Row("net", {OURS_FP16: timing})], True))


def test_the_mean_is_geometric_and_over_the_best_peer_of_each_row() -> None:
    section = Section("", [row("a", 10, mnn=20, yardstick=90), row("b", 10, mnn=500, yardstick=80)])
    assert section.mean_speedup(OURS_FP16, BEST_PEER) == pytest.approx(4)


@pytest.mark.parametrize("error", [0.5, math.nan, math.inf])
def test_a_wrong_result_earns_no_ratio_and_no_bar(error: float) -> None:
    results = results_of(row("a", 10, mnn=20), row("b", 777, error, mnn=900))
    (section,) = results.sections
    assert section.mean_speedup(OURS_FP16, BEST_PEER) is None
    assert list(section.rows[1].problems) == [OURS_FP16]
    assert "777 WRONG" in tables.section_tables(section)
    assert ">777<" not in chart.draw(results)
    json.loads(results.to_json(), parse_constant=pytest.fail)


def test_no_ratio_is_taken_over_stock_tvm() -> None:
    section = Section("", [row("a", 10, tvm=1000)])
    assert section.mean_speedups()[OURS_FP16] == {}
    assert "speed-up" not in tables.section_tables(section)


def test_the_chart_is_valid_and_says_where_its_times_come_from() -> None:
    text = " ".join(ElementTree.fromstring(chart.draw(results_of(row("a<b", 10, mnn=20)))).itertext())
    assert all(words in text for words in ("modelled", "a<b", "MNN (recorded)"))
