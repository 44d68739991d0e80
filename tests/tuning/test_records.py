"""The records file: what reads the same, what is refused, and what a record steers."""

import json
import multiprocessing
import random
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tvm import relax
from tvm_ffi import structural_equal

import snaplight as sl
from benchmarks.hexagon.problems import Matmul
from benchmarks.workloads import Workload
from snaplight.graph.options import Options
from snaplight.graph.pipeline import to_kernels
from snaplight.records import Records, read_records
from snaplight.tuning.log import Log
from tests.graph.test_winograd import force
from tests.support import assert_close, conv2d, relax_module, run, scheduled
from tests.tuning.fakes import W, X, convs, kernels, last_words

# Users have files like this one. Never change it: make each release apply it as it is.
VERSION_1 = Path(__file__).with_name("version-1.jsonl")
TEXT, RECORDS = VERSION_1.read_text(), read_records(VERSION_1)
DEFAULT, WINNER = RECORDS[:2]  # of `convs()`


def tuned(model, *arguments, **options):
    compiled = sl.compile(model, *arguments, records=VERSION_1, **options)
    return compiled, [(one.rule, one.plan, one.local_size) for one in compiled.kernels if one.tuned]


def test_version_1_applies_to_a_conv_however_low_its_plan_ranks():
    assert WINNER.plan not in kernels(convs())[0].space
    model, plans = tuned(convs())
    assert plans == [("conv", "2x2x2 tile, split 2", (128, 2, 1))]
    assert_close(run(model, X)[0], np.maximum(conv2d(X, W), 0))


def test_version_1_applies_to_a_reduction():
    model, plans = tuned(relax_module(lambda x: relax.op.nn.max_pool2d(x, 5, 5), x=X.shape))
    assert plans == [("reduction", "split 2 ways", (128, 2, 1))]
    assert_close(run(model, X)[0], X.reshape(1, 8, 2, 5, 2, 5).max((3, 5)))


def test_version_1_applies_to_winograd_transforms(monkeypatch):
    force(monkeypatch, 2)
    model, plans = tuned((workload := Workload.named("8,8,10,3,1")).model)
    assert workload.error(run(model, workload.input)) < 1e-4
    assert [(rule, group) for rule, _, group in plans] == [("transform", (128, 1, 1))] * 2


def test_version_1_applies_on_hexagon():
    model, _ = Matmul(12, 32, 64).build()
    assert [rule for rule, *_ in tuned(model, "hexagon-v68")[1]] == ["vrmpy"]
    assert not tuned(model, "hexagon-v69")[1]


def test_plain_dlight_and_the_relax_pipeline_apply_records():
    functions = to_kernels(convs(), sl.target(), Options()).functions_items()
    func = next(func for name, func in functions if "conv" in name.name_hint)
    assert not structural_equal(scheduled(func, sl.adreno_rules(records=VERSION_1)), scheduled(func))
    modules = [sl.relax_pipeline("adreno-740", records=one)(convs()) for one in (None, VERSION_1)]
    assert modules[0].script() != modules[1].script()


@pytest.mark.parametrize(
    ("change", "target", "reason"),
    [
        ({"chip": None, "device": "intel:Xeon"}, {}, "its records are from intel:Xeon, not adreno-740"),
        ({}, {"model": "750"}, "not adreno-750"),
        ({"chip": "adreno-610", "target": "adreno-630"}, {}, "not adreno-740"),
        ({"dtype": "float16"}, {}, "it has no record"),
        ({}, {"max_num_threads": 64}, "no longer fits"),
        ({}, {"max_shared_memory_per_block": 1024}, "no longer fits"),
        ({"plan": {**WINNER.plan, "rows": 0}}, {}, "no longer fits"),
        ({"plan": {**WINNER.plan, "split": "2"}}, {}, "no longer fits"),
        ({"plan": {"tile": 3}}, {}, "no longer fits"),
        ({"relative": 1.5}, {}, "none that was tried"),
    ],
)
def test_a_record_that_does_not_apply_leaves_the_default_and_says_why(change, target, reason):
    target = sl.target(**target)
    model = sl.compile(convs(), target, records=Records([replace(WINNER, **change)]))
    assert model.plan.kernels == sl.compile(convs(), target).plan.kernels
    assert not model.kernels[-1].tuned and reason in model.report(reasons=True)


def test_an_adreno_without_a_target_steers_the_one_that_it_was_tuned_with():
    records = Records([replace(WINNER, chip="adreno-735")])
    assert sl.compile(convs(), records=records).kernels[-1].tuned


SAVED = {
    "with a BOM and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "with blank lines": "\n \n" + TEXT.replace("\n", " \n\n"),
    "without a last newline": TEXT.rstrip(),
    "joined": TEXT.replace("\n", "\ufeff", 1),
    "indented and sorted": "\n".join(
        json.dumps(json.loads(line), indent=2, sort_keys=True) for line in TEXT.splitlines()
    ),
    "with a later release's field": TEXT.replace('"unit"', '"note": "é", "unit"'),
    "with whole numbers as floats": TEXT.replace(": 1,", ": 1.0,"),
    "cut short": TEXT + TEXT[:100],
    "cut very short": TEXT + TEXT[:3],
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_and_can_be_added_to(path, form):
    path.write_bytes(SAVED[form].encode())
    assert read_records(path) == RECORDS
    Log(path).add(WINNER)
    assert read_records(path) == [*RECORDS, WINNER]


def test_utf_16_is_read_but_not_added_to(path):
    path.write_text(TEXT, "utf-16")
    assert read_records(path) == RECORDS
    with pytest.raises(sl.InputError, match="save it as UTF-8"):
        Log(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DEFAULT.line() + WINNER.line().replace(": 1,", ": 2,", 1), "line 2: .* version 2, .* upgrade"),
        (DEFAULT.line()[:50] + "\n" + TEXT, "line 1: it is not a tuning record"),
        (TEXT.replace('"relative": 1.0', '"relative": NaN'), "line 1: the record's 'relative'"),
        (TEXT.replace('"plan"', '"plot"'), "line 1: the record's 'plan'"),
        ("my notes", "line 1: it is not a tuning record"),
        ("[" * 100_000, "line 1: it is not a tuning record"),
        ("\x08\x07onnx\udcff", "not UTF-8 text"),
    ],
    ids=range(7),
)
def test_a_damaged_or_newer_file_gets_one_line_and_is_left_alone(path, data, message):
    path.write_bytes(data := data.encode(errors="surrogateescape"))
    for opening in (Log, lambda path: sl.adreno_rules(records=path)):
        with pytest.raises(sl.InputError, match=message) as refusal:
            opening(path)
        assert "\n" not in str(refusal.value) and path.read_bytes() == data


def test_a_missing_file_is_refused(path):
    with pytest.raises(sl.InputError, match="cannot read"):
        sl.compile(convs(), records=path)


def add_for_ever(path, name, pipe):
    log = Log(path)
    for number in range(1, 10_000):
        log.add(replace(WINNER, device=name, cost=number))
        pipe.send(number)


def test_writers_that_are_killed_at_random_lose_nothing(path):
    fork, moments = multiprocessing.get_context("fork"), random.Random(1)
    for turn in range(10):
        writers = {}
        for name in (f"a{turn}", f"b{turn}"):
            ours, theirs = fork.Pipe()
            writers[name] = fork.Process(target=add_for_ever, args=(path, name, theirs)), ours
            writers[name][0].start()
            theirs.close()
        for name, (writer, pipe) in writers.items():
            added = pipe.recv()
            time.sleep(moments.uniform(0, 0.01))
            added = last_words(writer, pipe, added)
            costs = [record.cost for record in read_records(path) if record.device == name]
            assert costs[:added] == list(range(1, added + 1))


def test_a_trial_has_one_claimant_at_a_time(path):
    with Log(path).claim("a") as first, Log(path).claim("a") as second, Log(path).claim("b") as other:
        assert (first, second, other) == (True, False, True)
    with Log(path).claim("a") as later:
        assert later


@pytest.mark.parametrize("opening", [read_records, Log])
@pytest.mark.parametrize(("given", "cause"), [(3, "not int"), ("a\0b", "NUL")])
def test_what_is_no_path_is_refused(opening, given, cause):
    with pytest.raises(sl.InputError, match=cause):
        opening(given)
