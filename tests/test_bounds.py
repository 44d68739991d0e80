"""One compile for every size up to a bound."""

import json

import numpy as np
import onnx
import pytest
from tvm import relax, te, tirx, topi
from tvm.relax import op

import snaplight as sl
from snaplight.cli import main
from snaplight.records import read_records
from snaplight.runtime.opencl import OpenCLRunner
from snaplight.tuning.measurers import Identity
from tests.graph.nets import reference
from tests.graph.onnx_texts import parse, random_feeds, weight
from tests.graph.test_onnx_symbolic import DECODER
from tests.support import assert_close, conv2d, prim_func, random, relax_module, run

N, M = (tirx.Var(name, "int64") for name in "nm")
W = random((8, 6))


def joined():
    def build(x, y):
        return op.reshape(op.nn.softmax(op.matmul(op.concat([x, y]), relax.const(W))), ((N + M) * 2, 3))

    return relax_module(build, x=(N, 8), y=(M, 8))


def joined_reference(x, y):
    scores = np.exp(np.concatenate([x, y]) @ W)
    return (scores / scores.sum(1, keepdims=True)).reshape(-1, 3)


@pytest.fixture(scope="module")
def model():
    return sl.compile(joined(), bounds={"n": 200, "m": 9})


@pytest.mark.parametrize("device", ["intel", "oclgrind"])
def test_one_plan_serves_every_size(model, device):
    plan = model.plan
    for n, m in [(3, 2), (200, 9), (1, 1), (130, 1), (130, 2)]:
        x, y = random((n, 8)), random((m, 8), seed=1)
        assert_close(model.run({"x": x, "y": y}, device)[0], joined_reference(x, y))
        assert_close(run(model, x, y, device=device)[0], joined_reference(x, y))
    assert model.plan is plan
    assert plan.outputs[0].shape == (418, 3)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ((201, 8), r"input 'x' has shape \[201, 8\], but the bound of 'n' is 200"),
        ((0, 8), "input 'x' .* at least 1"),
        ((4, 7), r"input 'x' .* takes \[n, 8\]"),
        ((4,), r"input 'x' .* takes \[n, 8\]"),
    ],
)
def test_an_input_that_does_not_suit_is_refused_by_name(model, x, cause):
    with pytest.raises(sl.InputError, match=cause):
        model.run({"x": random(x), "y": random((2, 8))})


def test_a_past_that_is_no_cache_may_be_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network := parse(DECODER, 18, table=weight(12, 4), zeros=[0]), "net.onnx")
    model = sl.compile(network, bounds={"new": 3, "old": 9})
    model.export("net.plan")
    for old in (0, 2, 0):
        feeds = random_feeds(network, {"new": 2, "old": old})
        for outputs in (run(model, *feeds.values(), device="oclgrind"), sl.load("net.plan").run(feeds)):
            for ours, theirs in zip(outputs, reference(network, feeds), strict=True):
                assert_close(ours, theirs)
    with pytest.raises(sl.InputError, match="'new' must be a whole number of at least 1"):
        model.run(random_feeds(network, {"new": 0, "old": 2}))
    assert main(["run", "net.onnx", "--bound=new=3", "--bound=old=9", "--shape=keys=1,0,4", "--check"]) == 0


def test_a_missing_input_is_named_before_its_shape_is_needed():
    with pytest.raises(sl.InputError, match="missing input 'y'"):
        sl.compile(joined()).run({"x": random((2, 8))})


def test_a_device_is_named_by_text(model):
    for call in (
        lambda: sl.compile(joined(), device=0),
        lambda: model.run({}, 1),
        lambda: model.profile({}, 1, 1),
    ):
        with pytest.raises(sl.InputError, match="device must be text"):
            call()


def test_inputs_must_agree():
    model = sl.compile(
        relax_module(lambda x, y, z: op.concat([x + y, z]), x=(N,), y=(N,), z=(N * 2,)), bounds={"n": 5}
    )
    x, z = random((3,)), random((6,))
    assert_close(model.run({"x": x, "y": x, "z": z})[0], np.concatenate([2 * x, z]))
    with pytest.raises(sl.InputError, match=r"input 'y' has shape \[4\], but 'n' is 3 in input 'x'"):
        model.run({"x": x, "y": random((4,)), "z": z})
    with pytest.raises(sl.InputError, match=r"input 'z' has shape \[5\].* \[n \* 2\], which is \[6\]"):
        model.run({"x": x, "y": x, "z": z[:5]})


def test_sizes_too_small_for_the_model_are_refused():
    weights = random((4, 3, 3, 3))
    mod = relax_module(lambda x: op.nn.conv2d(x, relax.const(weights)), x=(1, 3, N, M))
    model = sl.compile(mod, bounds={"n": 9, "m": 8})
    assert_close(model.run({"x": random((1, 3, 9, 3))})[0], conv2d(random((1, 3, 9, 3)), weights))
    with pytest.raises(sl.InputError, match="n = 1, m = 1"):
        model.run({"x": random((1, 3, 1, 1))})


def test_a_cast_is_checked_on_each_run():
    def build(x, y):
        cast = relax.BlockBuilder.current().match_cast(y, relax.TensorType((N,), "float32"))
        return op.concat([x, cast])

    model, x = sl.compile(relax_module(build, x=(N,), y=(M,)), bounds={"n": 4, "m": 4}), random((3,))
    assert_close(model.run({"x": x, "y": x})[0], np.tile(x, 2))
    with pytest.raises(sl.InputError, match="needs m == n, but n = 3, m = 2"):
        model.run({"x": x, "y": x[:2]})


def test_launches_that_the_host_repeats_or_skips():
    model = sl.compile(relax_module(op.sort, x=(N,)), bounds={"n": 1500})
    for size in (1, 700, 1500, 5):
        assert_close(model.run({"x": random((size,))})[0], np.sort(random((size,))))


def test_a_prim_func():
    x = te.placeholder((N, 3, 4), name="x")
    model = sl.compile(prim_func(x, topi.concatenate([x, -x])), bounds={"n": 6})
    for array in (random((1, 3, 4)), random((6, 3, 4))):
        assert_close(run(model, array)[0], np.concatenate([array, -array]))


def test_a_modules_own_bounds_count_and_other_dimensions_compile_for_each_run():
    mod = joined()
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"n": 7})
    model, plans = sl.compile(mod), []
    for n, m in [(3, 2), (7, 2), (3, 1)]:
        x, y = random((n, 8)), random((m, 8))
        assert_close(model.run({"x": x, "y": y})[0], joined_reference(x, y))
        plans.append(model.plan)
    assert plans[0] is plans[1] is not plans[2]
    with pytest.raises(sl.InputError, match="bound of 'n' is 7"):
        model.run({"x": random((8, 8)), "y": y})
    assert not sl.compile(mod, shapes={"x": (9, 8), "y": (1, 8)}).plan.sizing.bounds


def test_shapes_may_name_a_bounded_size():
    model = sl.compile(joined(), shapes={"x": ("rows", 8), "y": (2, 8)}, bounds={"rows": 4})
    x, y = random((3, 8)), random((2, 8))
    assert_close(run(model, x, y)[0], joined_reference(x, y))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bounds": {"k": 4}}, "no input has a symbolic dimension 'k'; they have 'n', 'm'"),
        ({"bounds": {"n": 0}}, "bound of 'n' must be a whole number"),
        ({"bounds": {"n": 2.5}}, "bound of 'n' must be a whole number"),
        ({"bounds": [4]}, "mapping"),
        (
            {"bounds": {"n": 4}, "shapes": {"x": (3, 8), "y": (1, 8)}},
            "'n' has a bound, but its shape makes it 3",
        ),
        ({"bounds": {"n": 4}, "shapes": {"x": ("n", 8)}}, "input 'y' has the symbolic shape"),
        ({"shapes": {"x": ("n", 8), "y": (1, 8)}}, "'n' has no bound"),
        ({"bounds": {"n": 2**30, "m": 1}}, "too large for 32-bit indices"),
    ],
    ids=str,
)
def test_bad_bounds(options, cause):
    with pytest.raises((sl.InputError, sl.LoweringError), match=cause):
        sl.compile(joined(), **options)


def test_a_plan_at_given_sizes_is_a_fixed_one(model):
    fixed, x, y = model.plan.at({"n": 3, "m": 2}), random((3, 8)), random((2, 8))
    assert [port.declared for port in fixed.inputs + fixed.outputs] == [(3, 8), (2, 8), (10, 3)]
    assert_close(OpenCLRunner(fixed, poison=True).run([x, y])[0], joined_reference(x, y))
    with pytest.raises(sl.InputError, match="the bound of 'm' is 9"):
        model.plan.at({"n": 3, "m": 10})


def test_a_saved_plan_keeps_its_bounds(model, tmp_path, capsys):
    model.export(path := tmp_path / "net.plan")
    saved, x, y = sl.load(path), random((150, 8)), random((2, 8))
    assert_close(saved.run({"x": x, "y": y})[0], joined_reference(x, y))
    assert saved.report() == model.report() and "'n' up to 200" in saved.report()
    assert main(["run", str(path), "--shape", "x=5,8", "--repeat", "1", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["bounds"], record["outputs"][0]["shape"]) == ({"n": 200, "m": 9}, [28, 3])
    assert main(["run", str(path), "--shape", "x=201,8"]) == 2
    assert "the bound of 'n' is 200" in capsys.readouterr().err


def test_any_text_names_a_size():
    name = 'rows "/é\n*/'
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[N] x) => (float[M] y) {y = Softmax(x)}'
    )
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    x = random((5,))
    assert_close(sl.compile(proto, bounds={name: 9}).run({"x": x})[0], np.exp(x) / np.exp(x).sum())


def test_tuning_measures_at_the_bounds_and_steers_the_bounded_compile(tmp_path):
    class Measurer:
        """Runs each plan, and calls every one cheaper than the last."""

        loaded = 0

        def identify(self):
            return Identity("fake", "adreno-740", exact=True)

        def load(self, plan):
            assert not plan.sizing.bounds
            self.loaded += 1
            runner = OpenCLRunner(plan)
            runner.profile = lambda *_, cost=1 / self.loaded: [cost]
            return runner

    weights, records = random((16, 16)), tmp_path / "records"
    mod = relax_module(lambda x: op.matmul(x, relax.const(weights)), x=(N, 16))
    sl.tune(mod, records=records, trials=2, bounds={"n": 24}, measurer=Measurer())
    assert [record.failure for record in read_records(records)] == [None] * 3
    model, x = sl.compile(mod, bounds={"n": 24}, records=records), random((5, 16))
    assert any(kernel.tuned for kernel in model.kernels)
    assert_close(run(model, x)[0], x @ weights)


def test_on_hexagon_bounds_check_the_inputs():
    x = te.placeholder((N,), "int32", "x")
    model = sl.compile(prim_func(x, x + x), "hexagon-v68", bounds={"n": 5})
    assert_close(model.run({"x": np.arange(3, dtype="int32")})[0], [0, 2, 4])
    with pytest.raises(sl.InputError, match=r"input 'x' .* the bound of 'n' is 5"):
        model.run({"x": np.arange(6, dtype="int32")})


def test_a_reflecting_pad_may_be_longer_than_its_axis():
    graph = parse('g (float[n, 4] x) => (y) { y = Pad<mode = "reflect">(x, pads) }', pads=[4, 0, 5, 1])
    model = sl.compile(graph, bounds={"n": 9})
    for x in (random((n, 4)) for n in (1, 2, 3, 9)):
        assert_close(run(model, x)[0], np.pad(x, [(4, 5), (0, 1)], "reflect"))


def test_a_sum_whose_indices_divide_by_a_size_twice():
    def build(rows, weights, shifts):
        return op.matmul(rows, weights) + op.reshape(shifts, (N * N, 1, 1))

    model = sl.compile(
        relax_module(build, rows=(N * N, 1, N), weights=(N, N), shifts=(N, N)), bounds={"n": 5}
    )
    rows, weights, shifts = random((9, 1, 3)), random((3, 3)), random((3, 3), seed=1)
    assert_close(run(model, rows, weights, shifts)[0], rows @ weights + shifts.reshape(9, 1, 1))
