"""How `--check` compares an output with its reference."""

import numpy as np
import pytest

from snaplight.cli.comparison import compare

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("actual", "expected", "passed", "error"),
    [
        ([0.0, 1000.0], [0.05, 1000.0], True, 5e-5),
        ([2e-9], [1e-9], False, 1.0),
        ([0.0], [0.0], True, 0.0),
        ([0.5], [0.0], False, 0.5),
        ([NAN, INF, 1.0], [NAN, INF, 1.0], True, 0.0),
        ([INF, 2.0], [INF, 1.0], False, 1.0),
        ([NAN], [NAN], True, 0.0),
        ([NAN], [1.0], False, None),
        ([1.0], [NAN], False, None),
        ([-INF], [INF], False, None),
        ([1e308], [-1e308], False, None),
        ([2**60 + 1], [2**60], False, None),
        ([True], [True], True, 0.0),
        ([], [], True, 0.0),
        ([[1.0]], [1.0], False, None),
        ([1], [1.0], False, None),
    ],
)
def test_comparison(actual, expected, passed, error):
    comparison = compare(np.array(actual), np.array(expected), 1e-4)
    assert (comparison.passed, comparison.error) == (passed, pytest.approx(error))
