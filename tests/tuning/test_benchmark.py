"""The tuning benchmark's arithmetic, table and plot."""

from xml.etree import ElementTree

from benchmarks import tuning, tuning_chart


def test_the_cost_model_can_be_the_measurer():
    curve = tuning.adreno_curve("8,8,6,1,1", 740, None, trials=1)
    assert (curve.plans, curve.failures) == (2, [])
    assert curve.costs[0] >= curve.costs[1] > 0


def test_the_table_and_the_plot_show_the_excess_over_the_best():
    curves = [tuning.Curve("a", [121, 110, 100], 3, []), tuning.Curve("b", [50], 1, [])]
    section = tuning.Section("Chip", "us", curves)
    assert section.table().splitlines()[-1].split()[2:4] == ["+10.0%", "+0.0%"]
    plot = ElementTree.fromstring(tuning_chart.draw([section]))
    assert sum(shape.get("fill") == "none" for shape in plot) == 3
