"""`snaplight.compile` and its model, on Relax modules and PrimFuncs."""

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax, te, tirx, topi
from tvm.relax import op
from tvm.script import tirx as T

import snaplight as sl
from snaplight.graph import sources
from snaplight.hexagon.pointers import word_at
from tests.graph.onnx_texts import parse
from tests.support import assert_close, conv2d, prim_func, random, relax_module

WEIGHTS = random((4, 3, 3, 3))


def symbolic_conv():
    n, h, w = (tirx.Var(name, "int64") for name in "nhw")
    return relax_module(lambda x: op.nn.conv2d(x, relax.const(WEIGHTS)), x=(n, 3, h, w))


def doubling(shape=(2, 3, 4)):
    x = te.placeholder(shape, name="x")
    return prim_func(x, x + x)


def test_each_runs_shapes_are_compiled_once():
    steps = []
    model = sl.compile(symbolic_conv(), progress=lambda *step: steps.append(step))
    with pytest.raises(sl.InputError, match=r"symbolic shape \[n, 3, h, w\]"):
        model.report()
    counts = []
    for shape in [(1, 3, 5, 6), (2, 3, 4, 9), (1, 3, 5, 6)]:
        assert_close(model.run({"x": random(shape)})[0], conv2d(random(shape), WEIGHTS))
        assert model.plan.inputs[0].shape == shape
        counts.append(len(steps))
    assert 0 < counts[0] < counts[1] == counts[2]


def test_given_shapes_stay_fixed():
    model = sl.compile(symbolic_conv(), shapes={"x": (2, 3, 5, 6)})
    assert "conv" in model.report(reasons=True)
    assert len(model.profile({"x": random((2, 3, 5, 6))}, repeat=1)) == len(model.kernels)
    with pytest.raises(sl.InputError, match="has shape"):
        model.run({"x": random((1, 3, 5, 6))})


def test_a_failed_run_leaves_the_last_plan():
    model = sl.compile(symbolic_conv())
    model.run({"x": random((1, 3, 5, 6))})
    with pytest.raises(sl.SnaplightError):
        model.run({"x": random((1, 3, 1, 1))})  # smaller than the filter
    assert model.plan.inputs[0].shape == (1, 3, 5, 6)


def test_a_symbolic_prim_func():
    n = te.var("n", "int64")
    x = te.placeholder((n, 3, 4), name="x")
    model = sl.compile(prim_func(x, topi.concatenate([x, -x])))
    for size in (1, 5):
        array = random((size, 3, 4))
        assert_close(model.run({"x": array})[0], np.concatenate([array, -array]))
        assert model.kernels[0].storage == "global.texture"


@pytest.mark.parametrize("kind", ["relax", "prim func"])
def test_an_extent_that_is_an_expression(kind):
    n = tirx.Var("n", "int64")
    if kind == "relax":
        model = sl.compile(relax_module(lambda x, y: op.concat([x, y]), x=(n,), y=(n * 2,)))
    else:
        x, y = te.placeholder((n,), name="x"), te.placeholder((n * 2,), name="y")
        model = sl.compile(prim_func(x, y, topi.concatenate([x, y])))
    inputs = {"x": random((3,)), "y": random((6,))}
    assert_close(model.run(inputs)[0], np.concatenate(list(inputs.values())))
    with pytest.raises(sl.InputError, match="'y'"):
        model.run({**inputs, "y": random((5,))})


def test_outputs_that_are_inputs_constants_or_repeated():
    def outputs(x, unused):
        y = relax.BlockBuilder.current().emit(op.negative(x))
        return relax.Tuple([x, relax.Tuple([y, y]), relax.const(WEIGHTS)])

    x = random((2, 3, 4))
    results = sl.compile(relax_module(outputs, x=x.shape, unused=(2,))).run({"x": x, "unused": random((2,))})
    for actual, expected in zip(results, [x, -x, -x, WEIGHTS], strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "wrap",
    [lambda func: func, lambda func: tvm.IRModule({"other": func.with_attr("global_symbol", "other")})],
    ids=["function", "module"],
)
@pytest.mark.parametrize("kind", ["relax", "prim func"])
def test_the_one_function_need_not_be_main(kind, wrap):
    func = relax_module(lambda x: x + x, x=(2, 3, 4))["main"] if kind == "relax" else doubling()
    model = sl.compile(wrap(func))
    assert_close(model.run({"x": random((2, 3, 4))})[0], 2 * random((2, 3, 4)))
    assert len(model.plan.launches) <= 2


def test_a_pointer_table_needs_its_storage(tmp_path):
    table = te.placeholder((2,), "uint32", "table")
    model = sl.compile(prim_func(table, te.compute((2,), lambda i: word_at(table[i], i))), "hexagon-v68")
    model.export(tmp_path / "f.plan")
    for one in (model, sl.load(tmp_path / "f.plan")):
        with pytest.raises(sl.InputError, match=r"'table' is a pointer table.*tables="):
            one.run({"table": np.array([128, 256], "uint32")})


def test_a_graph_past_the_limit_is_refused_at_once(monkeypatch):
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float x) => (float y) {y = Neg(x)}'
    )
    proto.graph.node.extend([proto.graph.node[0]] * sources.MOST_OPERATORS)
    with pytest.raises(sl.ModelError, match="100,001 operators, and the limit is 100,000"):
        sl.compile(proto)
    monkeypatch.setattr(sources, "MOST_OPERATORS", 2)
    with pytest.raises(sl.ModelError, match="the limit is 2"):
        sl.compile(relax_module(lambda x: op.exp(op.exp(op.exp(x))), x=(2,)))


@T.prim_func(s_tir=True)
def scaled(x: T.Buffer((4,), "float32"), scale: T.float32, y: T.Buffer((4,), "float32")):
    for i in range(4):
        y[i] = x[i] * scale


@T.prim_func(s_tir=True)
def strided(x: T.Buffer((4,), "float32", strides=(2,)), y: T.Buffer((4,), "float32")):
    for i in range(4):
        y[i] = x[i]


@T.prim_func(s_tir=True)
def idle(x: T.Buffer((4,), "float32")):
    T.evaluate(0)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (42, "not a int"),
        (tvm.IRModule(), "no function 'main'"),
        (
            tvm.IRModule({name: doubling().without_attr("global_symbol") for name in "ab"}),
            "no function 'main'",
        ),
        (scaled, "'scale' is not a buffer"),
        (strided, "'x' has strides"),
        (idle, "writes none of its parameters"),
        (doubling().with_attr("tirx.is_host_func", True), "host"),
        (relax_module(op.negative, x=relax.TensorType(ndim=2, dtype="float32")), "declared shape"),
        (relax_module(op.unique, x=(4,)), "launch plan"),
        (relax_module(op.shape_of, x=(4,)), "other than tensors|launch plan"),
        (relax_module(op.negative, x=relax.TensorType((4,), "bfloat16")), "bfloat16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_models_that_cannot_be_planned(model, cause):
    with pytest.raises((sl.ModelError, sl.LoweringError), match=cause) as caught:
        sl.compile(model)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"dtype": "float16"}, "does not apply to a PrimFunc"),
        ({"accumulate": "float64"}, "accumulate must be"),
        ({"shapes": {"y": (2, 3, 4)}}, "no input 'y'"),
        ({"shapes": {"x": (2, 4, 4)}}, r"declares \[n, 3, 4\]"),
        ({"shapes": {"x": (0, 3, 4)}}, "positive integers"),
        ({"shapes": {"x": 2}}, "sequence of integers"),
        ({"shapes": [(2, 3, 4)]}, "mapping"),
    ],
    ids=str,
)
def test_bad_options(options, cause):
    with pytest.raises(sl.InputError, match=cause):
        sl.compile(doubling((te.var("n"), 3, 4)), **{"shapes": {"x": (2, 3, 4)}, **options})


@pytest.mark.parametrize(("path", "cause"), [(3, "not int"), (b"net", "not bytes"), ("a\0.plan", "NUL")])
def test_bad_paths(path, cause):
    users = [sl.load, sl.compile(doubling((2, 3, 4))).export, *[sl.compile] * isinstance(path, str)]
    for use in users:
        with pytest.raises(sl.InputError, match=cause):
            use(path)


@pytest.mark.parametrize("target", ["adreno-740", "hexagon-v68"])
def test_a_tensor_that_is_too_large_has_the_models_name_and_shape(target):
    text = "g (float[50000, 4] a, float[4, 50000] b) => (y) { wide = MatMul(a, b) y = ReduceMax(wide) }"
    with pytest.raises(sl.LoweringError, match=r"^tensor 'wide' of shape \[50000, 50000\] is too large"):
        sl.compile(parse(text), target)


@pytest.mark.parametrize("shape", [(2, 3, 4), (te.var("n"), 3, 4)], ids=["static", "symbolic"])
@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([random((2, 3, 4))], "must be a mapping"),
        ({}, "'x'"),
        ({"y": 1}, "'y'"),
        ({"x": random((2, 3))}, "shape"),
        ({"x": [[1], [2, 3]]}, "not an array"),
        ({"x": np.zeros((2, 3, 4), "int32")}, "dtype int32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_inputs(shape, inputs, cause):
    with pytest.raises(sl.InputError, match=cause):
        sl.compile(doubling(shape)).run(inputs)
