"""Tuning through the real adb, with this machine as the phone."""

import snaplight as sl
from snaplight.records import read_records
from tests.runtime.test_adb import home  # noqa: F401
from tests.tuning.fakes import convs


def test_a_worker_reaches_the_phone(tmp_path):
    sl.tune(convs(), records=(path := tmp_path / "records.jsonl"), trials=1, device="adb")
    assert [(one.failure, one.cost > 0) for one in read_records(path)] == [(None, True)] * 2
