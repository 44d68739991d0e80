"""Imported operators give onnxruntime's numbers through a plain LLVM build."""

import gc
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnxruntime
import pytest
import tvm
from onnx import helper, numpy_helper
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from snaplight.errors import ModelError
from snaplight.graph.onnx_import import import_onnx

RNG = np.random.default_rng(0)
IMAGE = (1, 4, 7, 10)


def weight(*shape):
    return RNG.standard_normal(shape, np.float32)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


@dataclass
class Case:
    """One node. An operand is an array (a constant), a shape (a graph input) or None (left out)."""

    op: str
    operands: tuple
    opset: int
    outputs: int
    attrs: dict
    feeds: dict = field(init=False)

    def __post_init__(self):
        shapes = {i: shape for i, shape in enumerate(self.operands) if isinstance(shape, tuple)}
        self.feeds = {f"v{i}": np.asarray(3 * weight(*shape)) for i, shape in shapes.items()}

    def model(self):
        names = ["" if operand is None else f"v{i}" for i, operand in enumerate(self.operands)]
        outputs = [f"y{i}" for i in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(self.op, names, outputs, **self.attrs)],
            "case",
            [
                helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, x.shape)
                for n, x in self.feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [
                numpy_helper.from_array(np.asarray(operand), name)
                for name, operand in zip(names, self.operands, strict=True)
                if name and name not in self.feeds
            ],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def case(op, *operands, x=IMAGE, opset=17, outputs=1, **attrs):
    return Case(op, (x, *operands), opset, outputs, attrs)


def resize(scales=None, sizes=None, coordinates="half_pixel", opset=19, **attrs):
    operands = [floats(*scales)] if scales else [None, ints(*sizes)]
    return case("Resize", None, *operands, opset=opset, coordinate_transformation_mode=coordinates, **attrs)


def pool(op, size, stride, **attrs):
    return case(op, kernel_shape=[size, size], strides=[stride, stride], **attrs)


def check(module, case):
    # Optimising takes most of the time, and these kernels run once.
    built = tvm.compile(module, tvm.target.Target({"kind": "llvm", "opt-level": 0}))
    result = relax.VirtualMachine(built, tvm.cpu())["main"](*map(tvm.runtime.tensor, case.feeds.values()))
    session = onnxruntime.InferenceSession(case.model().SerializeToString())
    actual = [result] if case.outputs == 1 else list(result)
    for ours, theirs in zip(actual, session.run(None, case.feeds), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=1e-4, strict=True)


CASES = {
    "conv uneven pads": case(
        "Conv", weight(6, 2, 3, 2), weight(6), group=2, pads=[0, 1, 2, 3], dilations=[2, 1]
    ),
    "conv same upper": case("Conv", weight(3, 4, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
    "conv same lower": case("Conv", weight(3, 4, 2, 4), auto_pad="SAME_LOWER", strides=[3, 1], opset=11),
    "conv valid": case("Conv", weight(3, 4, 3, 3), auto_pad="VALID"),
    "conv 1d": case("Conv", weight(3, 4, 3), weight(3), x=(2, 4, 9), pads=[2, 0]),
    "transposed": case(
        "ConvTranspose",
        weight(4, 3, 3, 3),
        weight(6),
        group=2,
        strides=[2, 3],
        pads=[1, 0, 0, 2],
        output_padding=[1, 2],
    ),
    "transposed dilated": case("ConvTranspose", weight(4, 3, 3, 2), strides=[2, 1], dilations=[2, 3]),
    "transposed same": case("ConvTranspose", weight(4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    "transposed wide pads": case("ConvTranspose", weight(4, 3, 2, 2), strides=[2, 2], pads=[2, 3, 2, 2]),
    "transposed output_shape": case(
        "ConvTranspose", weight(4, 3, 3, 3), strides=[2, 2], output_shape=[14, 22]
    ),
    "transposed 1d": case("ConvTranspose", weight(4, 3, 3), x=(1, 4, 5), strides=[2], pads=[1, 0]),
    "transposed 1d dilated": case("ConvTranspose", weight(4, 3, 3), x=(1, 4, 5), dilations=[2]),
    "max pool ceil": pool("MaxPool", 3, 2, ceil_mode=1),
    "max pool ceil into padding": pool("MaxPool", 2, 2, ceil_mode=1, pads=[1, 1, 1, 1]),
    "max pool dilated": pool("MaxPool", 2, 1, dilations=[2, 3], pads=[1, 0, 0, 1]),
    "max pool same lower": pool("MaxPool", 3, 2, auto_pad="SAME_LOWER"),
    "max pool valid": pool("MaxPool", 3, 2, auto_pad="VALID"),
    "average pool": pool("AveragePool", 3, 2, pads=[1, 0, 2, 1]),
    "average pool same": pool("AveragePool", 3, 2, auto_pad="SAME_UPPER"),
    "average pool counting pads": pool("AveragePool", 3, 2, pads=[1, 1, 1, 1], count_include_pad=1),
    "average pool ceil": pool("AveragePool", 3, 2, pads=[1, 1, 1, 1], ceil_mode=1),
    "average pool ceil counting pads": pool(
        "AveragePool", 3, 2, pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1, opset=19
    ),
    "average pool dilated": pool("AveragePool", 2, 2, pads=[1, 1, 1, 1], dilations=[2, 3], opset=19),
    "global average": case("GlobalAveragePool"),
    "global max": case("GlobalMaxPool"),
    "nearest": resize([1, 1, 2, 3], coordinates="asymmetric", nearest_mode="floor"),
    "nearest default": resize(sizes=[1, 4, 9, 5]),
    "nearest ceil": resize([1, 1, 2, 2], coordinates="asymmetric", nearest_mode="ceil"),
    "nearest prefer ceil": resize([1, 1, 2, 4], coordinates="asymmetric", nearest_mode="round_prefer_ceil"),
    "nearest corners": resize([1, 1, 2, 2], coordinates="align_corners"),
    "nearest fractional": resize([1, 1, 1.5, 0.75], coordinates="asymmetric", nearest_mode="floor"),
    "nearest empty scales": case("Resize", floats(), floats(), ints(1, 4, 14, 20), opset=11),
    "linear": resize([1, 1, 2, 0.5], mode="linear"),
    "linear corners": resize([1, 1, 1.5, 2], coordinates="align_corners", mode="linear"),
    "linear corners to one": resize(sizes=[1, 4, 1, 5], coordinates="align_corners", mode="linear"),
    "linear corners of one row": resize([1, 1, 1, 2], None, "align_corners", x=(1, 4, 1, 5), mode="linear"),
    "nearest shifted on one axis": case(
        "Resize",
        floats(),
        floats(1, 1, 1, 2),
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        nearest_mode="ceil",
    ),
    "resize to nothing": resize([1, 1, 0.1, 2], mode="linear"),
    "linear pytorch to one": resize(sizes=[1, 4, 1, 13], coordinates="pytorch_half_pixel", mode="linear"),
    "linear fractional": resize([1, 1, 1.5, 0.75], mode="linear"),
    "linear symmetric": resize([1, 1, 1.5, 2], coordinates="half_pixel_symmetric", mode="linear"),
    "linear nhwc": resize([1, 2, 2, 1], mode="linear"),
    "linear 1d": resize([1, 1, 2], x=(1, 3, 5), mode="linear"),
    "linear axes": resize(sizes=[5, 9], axes=[3, 2], mode="linear"),
    "linear aspect": resize(
        sizes=[20, 20], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"
    ),
    "linear aspect rounding up": resize(
        sizes=[4, 4], axes=[2, 3], mode="linear", antialias=1, keep_aspect_ratio_policy="not_smaller"
    ),
    "linear antialias": resize(sizes=[1, 4, 3, 4], mode="linear", antialias=1),
    "upsample": case("Upsample", floats(1, 1, 2, 2), mode="linear", opset=9),
    "cubic": resize([1, 1, 2, 2], mode="cubic"),
    "cubic excluding": resize([1, 1, 2, 2], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    "pad value": case("Pad", ints(0, 1, 2, 0, 0, 0, 1, 3), np.float32(1.5), opset=11),
    "pad reflect": case("Pad", ints(0, 0, 2, 1, 0, 0, 1, 3), mode="reflect"),
    "pad edge cropping": case("Pad", ints(0, 0, -2, 1, 0, 0, 1, -3), mode="edge"),
    "pad wrap axes": case("Pad", ints(2, 1, 0, 3), None, ints(-1, 2), mode="wrap", opset=19),
    "slice": case("Slice", ints(1, -5), ints(2**63 - 1, -1), ints(1, -1), ints(2, 3), opset=11),
    "slice backwards": case("Slice", ints(-1, 100), ints(-(2**63) + 1, 2), ints(2, 3), ints(-1, -3)),
    "split attribute": case("Split", axis=-1, split=[3, 7], outputs=2, opset=11),
    "split input": case("Split", ints(1, 2, 4), axis=2, outputs=3),
    "split uneven": case("Split", axis=3, num_outputs=3, outputs=3, opset=18),
    "split into one": case("Split", ints(4), axis=1),
    "gather scalar": case("Gather", np.int64(-2), axis=-1),
    "gather": case("Gather", ints(3, -1, 0, 1).reshape(2, 2), axis=1),
    "prelu channels": case("PRelu", weight(4, 1, 1)),
    "prelu shared": case("PRelu", weight(1)),
    "prelu map": case("PRelu", weight(7, 10)),
    "hard swish": case("HardSwish"),
    "hard sigmoid": case("HardSigmoid", alpha=0.3),
    "clip": case("Clip", np.float32(0), np.float32(6), opset=11),
    "clip above": case("Clip", None, np.float32(1)),
    "clip by inputs": case("Clip", (), ()),
    "clip attributes": case("Clip", min=-1.0, max=2.0, opset=9),
    "gelu": case("Gelu", opset=20),
    "gelu tanh": case("Gelu", approximate="tanh", opset=20),
    "leaky relu": case("LeakyRelu"),
    "elu": case("Elu", alpha=0.5),
    "celu": case("Celu", alpha=0.5),
    "selu": case("Selu"),
    "mish": case("Mish", opset=18),
    "softplus": case("Softplus"),
    "square": case("Pow", np.float32(2)),
    "integer power": case("Pow", np.int64(3)),
    "sum": case("Sum", (10,), weight(4, 1, 1)),
    "mean": case("Mean", (10,), (7, 1)),
    "max": case("Max", floats(0)),
    "min": case("Min", IMAGE),
    "dropout": case("Dropout", np.float32(0.5)),
    "gemm": case(
        "Gemm", weight(5, 4), weight(5), x=(4, 3), transA=1, transB=1, alpha=0.5, beta=2.0, opset=11
    ),
    "softmax flattening": case("Softmax", axis=2, opset=11),
    "softmax": case("Softmax", axis=1, opset=13),
    "log softmax flattening": case("LogSoftmax", opset=12),
    "reduce sum attribute": case("ReduceSum", axes=[0, -1], keepdims=0, opset=11),
    "reduce sum input": case("ReduceSum", ints(1), opset=13),
    "reduce mean all": case("ReduceMean", opset=18),
    "reduce max": case("ReduceMax", ints(2, 3), opset=20),
    "reduce min": case("ReduceMin", axes=[1], opset=12),
    "reduce prod": case("ReduceProd", axes=[1]),
    "reduce l1": case("ReduceL1", axes=[1]),
    "reduce l2": case("ReduceL2", ints(1), keepdims=0, opset=18),
    "reduce log sum exp": case("ReduceLogSumExp", axes=[1], keepdims=0),
    "arg max": case("ArgMax", axis=1, keepdims=0),
    "batch norm": case("BatchNormalization", weight(4), weight(4), weight(4), weight(4) ** 2, opset=11),
    "instance norm": case("InstanceNormalization", weight(4), weight(4), epsilon=0.1),
    "layer norm": case("LayerNormalization", weight(7, 10), weight(7, 10), axis=-2),
    "layer norm broadcasting": case("LayerNormalization", weight(10), axis=2),
    "layer norm statistics": case("LayerNormalization", weight(10), weight(10), outputs=3),
    "group norm": case("GroupNormalization", weight(4), weight(4), num_groups=2, opset=21),
    "lp norm": case("LpNormalization", axis=1),
    "lrn": case("LRN", size=3, alpha=0.1),
    "depth to space": case("DepthToSpace", x=(1, 8, 2, 3), blocksize=2),
    "pixel shuffle": case("DepthToSpace", x=(1, 8, 2, 3), blocksize=2, mode="CRD"),
    "space to depth": case("SpaceToDepth", x=(1, 2, 4, 6), blocksize=2),
    "reshape copying": case("Reshape", ints(0, 0, -1)),
    "flatten": case("Flatten", axis=-2),
    "squeeze attribute": case("Squeeze", axes=[0], opset=11),
    "unsqueeze attribute": case("Unsqueeze", axes=[-1, 1], opset=11),
    "unsqueeze input": case("Unsqueeze", ints(5, 1)),
    "expand": case("Expand", ints(2, 1, 1, 1)),
    "tile": case("Tile", ints(1, 2, 1, 3)),
    "slice to nothing": case("Slice", ints(3), ints(1), ints(2)),
    "slice huge step": case("Slice", ints(0), ints(2**63 - 1), ints(2), ints(2**63 - 1)),
    "top none": case("TopK", ints(0), outputs=2),
    "top unsorted": case("TopK", ints(1), sorted=0, outputs=2),
    "hardmax flattening": case("Hardmax", axis=2, opset=11),
    "lp pool ceil": case("LpPool", kernel_shape=[2, 3], strides=[2, 3], ceil_mode=1, opset=18),
    "regions scaled": case("RoiAlign", floats(1, 2, 9, 8).reshape(1, 4), ints(0), spatial_scale=0.5),
    "regions rounded": case("MaxRoiPool", floats(0, -0.5, -1.5, 4, 4).reshape(1, 5), pooled_shape=[3, 3]),
    "grid on one row": case(
        "GridSample", (1, 3, 3, 2), x=(1, 2, 1, 4), padding_mode="reflection", align_corners=1
    ),
    "shrink overlapping": case("Shrink", lambd=-1.0, bias=0.5),
    "first resize": case("Resize", floats(1, 1, 0.6, 1.5), opset=10),
}


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_onnxruntime(name):
    check(import_onnx(CASES[name].model(), {}), CASES[name])


FOLDED = {
    **{
        name: CASES[name]
        for name in ("softmax flattening", "hardmax flattening", "transposed", "first resize")
    },
    "unsqueeze": case("Unsqueeze", axes=[2, 0], opset=11),
    "squeeze": case("Squeeze", x=(1, 3, 1), axes=[2, 0], opset=11),
    "max pool": case("MaxPool", kernel_shape=[3, 3], pads=[1, 0, 2, 1]),
    "batch norm": case("BatchNormalization", *[weight(4) ** 2] * 4, momentum=0.5, opset=11),
    "recurrent": case("RNN", weight(1, 3, 2), weight(1, 3, 3), x=(2, 1, 2), hidden_size=3, clip=0.5),
    "saturation": case("QuantizeLinear", np.float32(1e-12), np.int8(-3)),
    "slice backwards from before": case("Slice", ints(-99), ints(-99), ints(3), ints(-1)),
    "mean of nothing": case("ReduceMean", x=(0, 3), axes=[0]),
}


@pytest.mark.parametrize("name", FOLDED)
def test_constants_give_what_data_gives_where_onnxs_reference_errs(name):
    given = FOLDED[name]
    folded = replace(given, operands=(given.feeds["v0"], *given.operands[1:]))
    check(import_onnx(folded.model(), {}), folded)


@pytest.mark.parametrize("name", ["clip", "pad value", "conv same upper", "linear 1d"])
@pytest.mark.filterwarnings("ignore:Field 'type'")
def test_operator_stays_visible_where_tvm_emits_tir(name):
    assert len(import_onnx(CASES[name].model(), {}).functions) == 1
    assert len(from_onnx(CASES[name].model()).functions) > 1, "TVM no longer needs the work-around"


@pytest.mark.parametrize(
    ("name", "stock", "ours"),
    [("sum", "R.stack", "R.add"), ("dropout", "R.nn.dropout", "= v0"), ("gather", "R.where", "R.take")],
)
@pytest.mark.filterwarnings("ignore:Field 'type'")
def test_operator_is_simpler_than_tvms(name, stock, ours):
    script = import_onnx(CASES[name].model(), {}).script()
    assert ours in script and stock not in script
    assert stock in from_onnx(CASES[name].model()).script(), "TVM no longer needs the work-around"


@pytest.mark.parametrize(
    "name",
    [
        "transposed output_shape",
        "max pool same lower",
        "nearest fractional",
        "nearest empty scales",
        "linear corners to one",
        "linear fractional",
        "linear symmetric",
        "linear nhwc",
        "linear axes",
        "linear aspect",
        "linear antialias",
        "integer power",
        "layer norm broadcasting",
        "layer norm statistics",
        "lp norm",
        "celu",
        "top none",
        "lp pool ceil",
        "regions scaled",
        "regions rounded",
        "grid on one row",
        "shrink overlapping",
    ],
)
@pytest.mark.filterwarnings("ignore:Field 'type'")
def test_tvm_still_needs_the_work_around(name):
    with pytest.raises((AssertionError, ValueError, TypeError, RuntimeError)):
        check(from_onnx(CASES[name].model()), CASES[name])


@pytest.mark.parametrize(
    "wrong",
    [
        case("BatchNormalization", *[weight(4) ** 2] * 4, training_mode=1, outputs=3),
        case("RoiAlign", floats(1, 1, 6, 5).reshape(1, 4), ints(0), mode="max", sampling_ratio=1),
    ],
    ids=lambda wrong: wrong.op,
)
@pytest.mark.filterwarnings("ignore:Field 'type'")
def test_what_tvm_gets_wrong_is_refused(wrong):
    with pytest.raises(ModelError, match=f"cannot import {wrong.op}"):
        import_onnx(wrong.model(), {})
    with pytest.raises(AssertionError, match="Not equal"):
        check(from_onnx(wrong.model()), wrong)


@pytest.mark.parametrize(
    ("refused", "reason"),
    [
        (case("Det", x=(3, 3)), "the operator is not supported"),
        (case("NonZero"), "the shape of its output depends on the data"),
        (case("NonMaxSuppression", (1, 1, 3), ints(3), x=(1, 3, 4)), "depends on the data"),
        (case("Add", (3,)), "relax.add"),
        (case("Conv"), "its input 'W' is missing"),
        (case("Gather", ints(4), axis=1), "outside an axis of extent 4"),
        (case("Resize", None, (4,)), "input 2 must be a constant"),
        (case("Dropout", np.float32(0.5), np.bool_(True)), "training mode"),
        (case("BatchNormalization", *[weight(4)] * 4, opset=9, outputs=5), "training mode"),
        (case("LRN", x=(1, 1, 2, 2), size=2), "even 'size'"),
        (case("TopK", ints(11), outputs=2), "extent 10 has no 11 elements"),
        (resize([1, 1, 2, 2], coordinates="tf_crop_and_resize"), "tf_crop_and_resize"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_refusal_names_the_operator_and_prints_nothing(refused, reason, capfd):
    model = refused.model()
    model.graph.node[0].name = "layer/7"
    gc.collect()  # Builders that TVM's importer abandoned in other tests would print below.
    capfd.readouterr()
    with pytest.raises(ModelError, match=rf"^cannot import {refused.op} \(node 'layer/7'\): .*{reason}.*$"):
        import_onnx(model, {})
    gc.collect()
    assert capfd.readouterr() == ("", "")
