import pytest

from benchmarks.clock import Clock


@pytest.fixture(scope="session")
def clock() -> Clock:
    return Clock.choose(modelled=True)
