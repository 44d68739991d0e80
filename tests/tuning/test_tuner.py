"""The search: its budget, what it survives, and that its winners are right."""

import json
import multiprocessing
import random
import time
from dataclasses import replace

import numpy as np
import onnx
import pytest
from tvm import relax, te, topi

import snaplight as sl
from benchmarks.hexagon.problems import Matmul
from benchmarks.layers import Layer
from snaplight.cli import main
from snaplight.records import read_records
from snaplight.schedule_rules.recorded import steered_target
from snaplight.tuning import measurers
from snaplight.tuning.measurers import DeviceMeasurer, measurers_for
from tests.runtime.test_rpc import at  # noqa: F401
from tests.support import assert_close, conv2d, prim_func, relax_module, run
from tests.tuning.fakes import ADRENO, Fake, W, X, convs, fingerprint, kernels, last_words, plans_in

FORK = multiprocessing.get_context("fork")  # spares each tuner the import of TVM


@pytest.fixture(scope="module")
def kernel():
    (only,) = kernels(convs())
    return only


def marks(kernel, count):
    return [fingerprint(kernel.launches(settings)) for settings in kernel.space[:count]]


def test_equal_kernels_are_tuned_once_and_costly_ones_most(path):
    def build(x):
        for _ in range(4):
            x = relax.op.nn.relu(relax.op.nn.conv2d(x, relax.const(W)))
        return relax.op.nn.conv2d(x, relax.const(W[:4]), strides=5)

    steps = []
    tuning = sl.tune(
        relax_module(build, x=X.shape),
        records=path,
        trials=7,
        measurer=[Fake(), Fake()],
        progress=lambda *step: steps.append(step),
    )
    (device,) = tuning.devices
    repeated, small = device.kernels
    assert (repeated.calls, small.calls) == (4, 1)
    assert repeated.trials + small.trials == 7 and repeated.trials >= 5
    assert len({(one.key, one.plan_key) for one in read_records(path)}) == tuning.added == 9
    assert steps[-1] == ("Tuning", 7, 7)


class Lazy(DeviceMeasurer):
    """A real device that passes for an Adreno, on which one plan launches nothing and so is the fastest."""

    def __init__(self, costs):
        super().__init__()
        self.costs = costs

    def identify(self):
        return ADRENO

    def load(self, plan):
        cost = self.costs[fingerprint(plan)]
        runner = super().load(replace(plan, launches=()) if cost == 1 else plan)
        runner.profile = lambda *_: [cost]
        return runner


def test_a_wrong_plan_does_not_count_and_the_winner_matches_numpy(path, kernel):
    measurer = Lazy(dict(zip(marks(kernel, 3), [10, 5, 1], strict=True)))
    tuning = sl.tune(convs(), records=path, trials=2, measurer=measurer)
    assert "did not count: its output differs" in tuning.report()
    model = sl.compile(convs(), records=path)
    assert (model.kernels[-1].tuned, model.kernels[-1].plan) == (True, str(kernel.plan(kernel.space[1])))
    assert "tuned on qualcomm:Adreno 740: 50.0%" in model.report(reasons=True)
    assert_close(run(model, X)[0], np.maximum(conv2d(X, W), 0))


def test_a_hang_and_a_crash_each_lose_one_trial(path, kernel):
    measurer = Fake(script=dict(zip(marks(kernel, 4), [10, "hang", "crash", 5], strict=True)))
    sl.tune(convs(), records=path, trials=3, timeout=5, measurer=measurer)
    assert [(one.failure, one.relative) for one in read_records(path)] == [
        (None, 1),
        ("it took over 5 s", None),
        ("it crashed: Killed", None),
        (None, 0.5),
    ]


def test_a_lost_device_blames_no_plan(path, kernel):
    sl.tune(convs(), records=path, trials=0, measurer=Fake())
    gone = Fake(script=dict.fromkeys(marks(kernel, 2), "unplugged"))
    with pytest.raises(sl.DeviceError, match=r"the phone is gone.*the same command resumes"):
        sl.tune(convs(), records=path, trials=2, measurer=gone)
    assert plans_in(path) == [kernel.space[0]]


def test_a_passing_device_error_does_not_ban_a_plan(path, kernel, tmp_path):
    mark, flag = marks(kernel, 2)[1], tmp_path / "dropped"

    class Flaky(Fake):
        def load(self, plan):
            if fingerprint(plan) == mark and not flag.exists():
                flag.touch()
                raise sl.DeviceError("the connection dropped")
            return super().load(plan)

    sl.tune(convs(), records=path, trials=1, measurer=Flaky())
    assert flag.exists()
    assert [record.failure for record in read_records(path)] == [None, None]


def test_an_adreno_that_gives_no_number_still_steers_builds(monkeypatch):
    unnumbered = replace(measurers.device_of(None), name="QUALCOMM Adreno(TM)")
    monkeypatch.setattr(measurers, "device_of", lambda _: unnumbered)
    assert steered_target(DeviceMeasurer().identify().chip, "adreno-650") == "adreno-650"


def test_tuning_again_retires_a_winner_that_is_no_longer_valid(path, kernel):
    sl.tune(convs(), records=path, trials=0, measurer=Fake(script={marks(kernel, 1)[0]: 10}))
    (default,) = read_records(path)
    path.write_text(default.line() + replace(default, plan={**default.plan, "rows": 99}, relative=0.1).line())
    sl.tune(
        convs(),
        records=path,
        trials=2,
        measurer=Fake(script=dict(zip(marks(kernel, 2), [10, 5], strict=True))),
    )
    assert sl.compile(convs(), records=path).kernels[-1].tuned


def tune_and_tell(path, trials, pipe):
    def tell(step, done, _total):
        if step == "Tuning":
            pipe.send(done)

    sl.tune(convs(), records=path, trials=trials, measurer=Fake(), progress=tell)


def test_a_killed_tuner_loses_no_finished_trial_and_resumes(path, kernel):
    moments, before = random.Random(5), []
    for _ in range(3):
        ours, theirs = FORK.Pipe()
        (tuner := FORK.Process(target=tune_and_tell, args=(path, 100, theirs))).start()
        theirs.close()
        while (finished := ours.recv()) < max(1, len(before)):
            pass
        time.sleep(moments.uniform(0, 0.3))
        finished = last_words(tuner, ours, finished)
        plans = plans_in(path)
        assert len(plans) > finished and plans[: len(before)] == before
        before = plans
    assert before == list(kernel.space[: len(before)])


def test_two_tuners_share_a_file_and_the_work(path):
    both = FORK.Barrier(2)

    def tune():
        started = []

        def in_step(step, *_):
            if step.startswith("Measuring") and not started:
                started.append(both.wait(120))

        sl.tune(convs(), records=path, trials=8, measurer=Fake(), progress=in_step)

    tuners = [FORK.Process(target=tune) for _ in range(2)]
    for tuner in tuners:
        tuner.start()
    for tuner in tuners:
        tuner.join()
    assert [tuner.exitcode for tuner in tuners] == [0, 0]
    keys = [record.plan_key for record in read_records(path)]
    assert len(set(keys)) == len(keys) in (9, 10)


def test_the_command_says_that_a_cpu_steers_no_adreno(path, tmp_path, capsys):
    onnx.save(Layer.parse("4,4,6,1,1").to_onnx(), model := str(tmp_path / "net.onnx"))
    assert main(["tune", model, "--records", str(path), "--trials", "1"]) == 0
    assert "will not steer an Adreno build" in capsys.readouterr().out
    assert [(one.chip, one.failure) for one in read_records(path)] == [(None, None)] * 2
    assert main(["explain", model, "--records", str(path), "--json"]) == 0
    conv = json.loads(capsys.readouterr().out)["kernels"][-1]
    assert not conv["tuned"] and "not adreno-740" in conv["plan_reason"]


def test_tuning_runs_on_the_servers_under_a_tracker_key(path, at):  # noqa: F811
    x = te.placeholder((4, 64), "float32")
    target = sl.target(texture_spatial_limit=0)  # these servers have only buffers
    device = f"{at['tracker']}/phone"
    assert len(measurers_for(target, device, 60)) == 2
    tuning = sl.tune(prim_func(x, topi.sum(x, 1)), target, records=path, trials=3, device=device)
    assert not tuning.lost_devices
    assert [(one.device.split(":")[0], one.failure) for one in read_records(path)] == [("rpc", None)] * 4


def test_hexagon_plans_are_counted_in_packets(path):
    model, feeds = Matmul(12, 32, 64).build()
    tuning = sl.tune(model, "hexagon-v68", records=path, trials=2)
    ((product,),) = (device.kernels for device in tuning.devices)
    assert (product.trials, product.failures, tuning.devices[0].unit) == (2, (), "packets")
    default, *_, last = read_records(path)
    path.write_text(default.line() + replace(last, relative=0.5).line())
    plain, tuned = sl.compile(model, "hexagon-v68"), sl.compile(model, "hexagon-v68", records=path)
    np.testing.assert_array_equal(tuned.run(feeds), plain.run(feeds))
    assert [one.packets for one in tuned.kernels if one.tuned] == [pytest.approx(last.cost, rel=0.05)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": -1}, "trials must be"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"measurer": Fake(), "device": "cpu"}, "not both"),
        ({"records": "/"}, "not a regular file"),
    ],
)
def test_bad_options_are_refused(path, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.tune(convs(), **{"records": path} | options)


def test_a_model_without_choices_says_so(path):
    tuning = sl.tune(relax_module(relax.op.exp, x=(8,)), records=path, measurer=Fake())
    assert tuning.report().startswith("Nothing to tune")
