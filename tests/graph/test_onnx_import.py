"""Reading files, fixing shapes, and the structure of imported graphs."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tvm
from tvm import relax

from snaplight.errors import InputError, ModelError
from snaplight.graph.onnx_import import import_onnx, onnx_inputs, read_onnx
from tests.graph.onnx_texts import parse


def check(model, shapes=None, tolerance=1e-5):
    """Compares with onnxruntime, and returns the operators of the imported module."""
    module = import_onnx(model, shapes or {})
    rng = np.random.default_rng(0)
    feeds = {
        name: rng.standard_normal(tuple(map(int, param.ty.shape))).astype(dtype)
        for (name, (_, dtype)), param in zip(onnx_inputs(model).items(), module["main"].params, strict=True)
    }
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    result = machine["main"](*map(tvm.runtime.tensor, feeds.values()))
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for ours, theirs in zip([result] if len(expected) == 1 else result, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=tolerance, atol=tolerance, strict=True)
    values = [binding.value for block in module["main"].body.blocks for binding in block.bindings]
    return [value.op.name for value in values if isinstance(value, relax.Call)]


@pytest.fixture
def dense():
    weights = np.random.default_rng(0).standard_normal((32, 16), np.float32)
    return parse("g (float[32, 16] w, float[2, 32] x) => (float[2, 16] y) { y = MatMul(x, w) }", w=weights)


PAIR = parse("g (float[N, 3, ?] a, float[N, 1, 1] b) => (float[N, 3, ?] y) { y = Add(a, b) }")


def test_inputs_show_symbolic_dimensions_and_omit_weights(dense):
    assert onnx_inputs(PAIR) == {"a": (("N", 3, "?"), "float32"), "b": (("N", 1, 1), "float32")}
    assert onnx_inputs(dense) == {"x": ((2, 32), "float32")}


def test_a_named_dimension_is_fixed_for_every_input():
    check(PAIR, {"a": (2, 3, 5)})


def test_an_input_without_a_declared_shape_takes_any():
    model = parse("g (float[] x) => (float[] y) { y = Relu(x) }")
    check(model, {"x": (2, 3)})
    with pytest.raises(InputError, match="symbolic shape"):
        import_onnx(model, {})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, r"input 'a' has the symbolic shape \[N, 3, \?\]"),
        ({"b": (2, 1, 1)}, "input 'a' has the symbolic shape"),
        ({"c": (1,)}, "no input 'c'; its inputs are 'a', 'b'"),
        ({"a": (2, 4, 5)}, r"the model declares \[N, 3, \?\]"),
        ({"a": (2, 3)}, "the model declares"),
        ({"a": (2, 3, 0)}, "positive integers"),
        ({"a": (2, 3, 1.5)}, "positive integers"),
        ({"a": (2, 3, 5), "b": (4, 1, 1)}, "dimension 'N' is already 2"),
    ],
)
def test_bad_shapes_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        import_onnx(PAIR, shapes)


@pytest.mark.parametrize("opset", [11, 13, 18, 21])
def test_shape_arithmetic_folds_away(opset):
    text = """g (float[N, C, 6] x) => (float[?, ?, ?] y) {
        index = Constant<value = int64[1] {1}>()
        two = Constant<value = int64[1] {2}>()
        minus_three = Constant<value = int64[1] {-3}>()
        shape = Shape(x)
        channels = Gather(shape, index)
        half = Div(channels, two)
        rest = Div(minus_three, two)
        target = Concat<axis = 0>(rest, two, half)
        folded = Reshape(x, target)
        ones = ConstantOfShape<value = float[1] {1}>(half)
        y = Add(folded, ones)
    }"""
    assert check(parse(text, opset), {"x": (3, 4, 6)}) == ["relax.reshape", "relax.add"]


def test_a_branch_on_a_shape_is_resolved_and_one_on_data_computes_both():
    text = """g (float[N] x) => (float[N] y) {
        measure = %s
        condition = Cast<to = 9>(measure)
        [choice] y = If(condition) <
            then_branch = a () => (float[N] t) { t = Relu(x) },
            else_branch = b () => (float[N] e) { e = Neg(x) }>
    }"""
    assert check(parse(text % "Size(x)"), {"x": (4,)}) == ["relax.nn.relu"]
    assert {"relax.nn.relu", "relax.negative"} < set(check(parse(text % "ReduceSum(x)"), {"x": (4,)}))
    with pytest.raises(ModelError, match=r"If \(node 'choice'\): .* depends on the data"):
        import_onnx(parse(text.replace("Neg(x)", "ReduceSum(x)") % "ReduceSum(x)"), {"x": (4,)})


def test_outputs_keep_their_order_whatever_they_are():
    text = """g (float[4] b, float[4] unused, float[4] a)
                => (float[4] late, float[4] early, float[4] a, int64[1] shape, float[4] again) {
        early = Sub(a, b)
        late = Relu(early)
        shape = Shape(a)
        again = Identity(late)
    }"""
    check(parse(text))


def test_any_tensor_names_work():
    model = parse("g (float[4] a, float[4] b, float[4] c) => (float[4] y) { t = Sub(a, b) y = Div(t, c) }")
    names = {"a": "0", "b": "input:0/x y", "c": "größe", "t": "a.b", "y": "a_b"}
    for value in [*model.graph.input, *model.graph.output]:
        value.name = names[value.name]
    for node in model.graph.node:
        node.input[:], node.output[:] = [names[n] for n in node.input], [names[n] for n in node.output]
    check(model)


def test_half_precision_weights():
    weights = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float16)
    cast = "g (float[2, 4] x) => (float[2, 3] y) { wide = Cast<to = 1>(w) y = MatMul(x, wide) }"
    assert check(parse(cast, w=weights)) == ["relax.matmul"]
    check(parse("g (float16[2, 4] x) => (float16[2, 3] y) { y = MatMul(x, w) }", w=weights), tolerance=1e-2)


def test_gather_by_computed_indices():
    text = """g (float[4, 5] x) => (float[4, 3] y) {
        best = ArgMax<axis = 1, keepdims = 0>(x)
        from_the_end = Neg(best)
        y = Gather(table, from_the_end)
    }"""
    check(parse(text, table=np.arange(15, dtype=np.float32).reshape(5, 3)))


def test_batch_norm_is_one_call():
    text = "g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) { y = BatchNormalization(x, p, p, p, p) }"
    assert check(parse(text, p=np.float32([1, 2]))) == ["relax.nn.batch_norm"]


def test_local_functions():
    text = """g (float[4] x) => (float[4] y) { y = local.Swish(x) }
        <domain: "local", opset_import: ["": 17]> Swish (a) => (b) { s = Sigmoid(a) b = Mul(a, s) }"""
    check(parse(text))


def test_a_function_keeps_its_defaults_and_its_opset():
    text = """g (float[9] x) => (a, b, c) { a = local.Leak(x) b = local.Pass(x) c = local.Pass<k = 3.0>(x) }
        <domain: "local", opset_import: ["": 16]>
        Leak <slope: float = 0.5> (x, low) => (y) { t = LeakyRelu<alpha: float = @slope>(x) y = Clip(t, low) }
        <domain: "local", opset_import: ["local": 1]>
        Pass <k> (y) => (x) { x = local.Leak<slope: float = @k>(y) }"""
    check(parse(text))


def test_a_function_that_calls_itself_is_refused():
    text = """g (float[4] x) => (y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local": 1]> Again (a) => (b) { b = local.Again(a) }"""
    with pytest.raises(ModelError, match=r"local\.Again .*recursion"):
        import_onnx(parse(text), {})


def test_an_inner_name_hides_a_constant_of_a_narrow_type():
    text = """g (float[2] x) => (y) {
        y = Loop<body = step (int64 i, bool go, float[2] w) => (bool go, float[2] z) { z = Cast<to = 1>(w) }>
            (two, "", x)
    }"""
    model = parse(text, two=2)
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.BFLOAT16, [2], [1, 2]))
    check(model)


def test_an_empty_list_is_a_constant():
    check(parse("g (float[1] x) => (y) { none = Constant<value_ints: ints = []>() y = Reshape(x, none) }"))


@pytest.mark.parametrize("lengths", ["", "four", "each"])
def test_sequences_of_known_length(lengths):
    text = f"""g (float[6, 2] x) => (first, last, joined) {{
        parts = SplitToSequence(x, "{lengths}")
        first = SequenceAt(parts, zero)
        last = SequenceAt(parts, back)
        more = SequenceInsert(parts, x, back)
        fewer = SequenceErase(more, zero)
        joined = ConcatFromSequence<axis = -2>(fewer)
    }}"""
    check(parse(text, zero=0, back=-1, four=4, each=[1, 0, 5]))


def test_an_output_that_a_converter_leaves_out_matters_only_if_it_is_read():
    text = "g (int8[1, 1, 4] x) => (%s) { y, places = MaxPool<kernel_shape = [2]>(x) }"
    import_onnx(parse(text % "y"), {})
    with pytest.raises(ModelError, match="its output 'places' is not supported"):
        import_onnx(parse(text % "places"), {})


def test_an_unsupported_operator_matters_only_if_an_output_needs_it():
    text = "g (float[4] x) => (float[4] %s) { y = Relu(x) [odd] z = local.Relu(x) }"
    import_onnx(parse(text % "y"), {})
    with pytest.raises(ModelError, match=r"local\.Relu \(node 'odd'\): the operator is not supported"):
        import_onnx(parse(text % "z"), {})


def test_a_dangling_name_is_reported():
    with pytest.raises(ModelError, match="nothing computes 'ghost'"):
        import_onnx(parse("g (float[4] x) => (float[4] y) { y = Add(x, ghost) }"), {})


def test_the_proto_is_neither_changed_nor_copied(dense):
    before = dense.SerializeToString()
    assert read_onnx(dense) is dense
    import_onnx(dense, {})
    assert dense.SerializeToString() == before


def test_external_data(dense, tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "weights.bin"
    expected = dense.graph.initializer[0].raw_data
    onnx.save(dense, path, save_as_external_data=True, location=data.name)
    assert read_onnx(path).graph.initializer[0].raw_data == expected
    check(read_onnx(str(path)))
    with pytest.raises(ModelError, match="external data of 'w' is not loaded"):
        read_onnx(onnx.load(path, load_external_data=False))
    for damage in (lambda: data.write_bytes(expected[:100]), data.unlink):
        damage()
        with pytest.raises(ModelError, match=r"^cannot read the external data of .*model\.onnx: .*$"):
            read_onnx(path)


def test_a_cut_or_foreign_file_is_refused(dense, tmp_path):
    path, whole = tmp_path / "model.json", dense.SerializeToString()
    for content in [whole[:length] for length in (0, 2, 50, len(whole) - 1)] + [b"PK\x03\x04", b'{"a": 1}']:
        path.write_bytes(content)
        with pytest.raises(ModelError, match=r"^.*model\.json is not a complete ONNX model$"):
            read_onnx(path)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(ModelError, match=r"^cannot read .*$"):
            read_onnx(path)
