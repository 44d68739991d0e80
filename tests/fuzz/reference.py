"""What a graph should give, and by how much each element may differ.

onnxruntime computes the graph a node at a time in float32. Beside each exact value go a few samples that get
somewhat more noise at every step than rounding would give them. Their spread is an element's tolerance, so it
is wide only where the graph is ill-conditioned, and zero where values are only moved or selected.
"""

import functools
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper

OPSETS = {"": 23, "com.microsoft": 1}
SAMPLES = 8
SPREADS = 3  # a tolerance, in units of the samples' largest deviation
FLOAT32_NOISE = 2.0**-18  # OpenCL lets `pow` and `erf` be 16 ulps off
FLOAT16_NOISE = 2.0**-9
ABSOLUTE_NOISE = 1e-6  # functions such as tanh cancel near zero, and float16 has subnormals
TIE = 0.15  # in steps: fixed-point arithmetic may round either way this near a tie

PRODUCTS = {
    "Attention",
    "Conv",
    "ConvTranspose",
    "Einsum",
    "Gemm",
    "MatMul",
    "MatMulNBits",
    "MultiHeadAttention",
}
EXACT = {
    *("Abs", "ArgMax", "ArgMin", "Cast", "Ceil", "Clip", "Concat", "DepthToSpace", "Equal", "Expand"),
    *("Flatten", "Floor", "Gather", "GatherElements", "GlobalMaxPool", "Greater", "Less", "LessOrEqual"),
    *("Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Round", "Shape"),
    *("Sign", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu"),
    *("Unsqueeze", "Where"),
}
PARAMETRISED = {"DequantizeLinear", "Pow", "Resize"}  # their operands after the first are no data


@dataclass(frozen=True)
class Noise:
    """The largest relative error of one step."""

    ordinary: float = FLOAT32_NOISE
    products: float = FLOAT32_NOISE


@dataclass(frozen=True)
class Estimate:
    value: np.ndarray
    samples: tuple = ()  # none if the value is exact
    steps: np.ndarray | None = None  # how far a quantised value may be off

    def sample(self, number):
        return self.samples[number] if self.samples else self.value

    @property
    def tolerance(self):
        if self.steps is not None:
            return self.steps
        if not self.samples:
            return np.zeros(self.value.shape)
        spread = np.abs(np.array(self.samples, "float64") - self.value).max(axis=0)
        # At a kink, such as a ReLU's, all of an element's samples may fall on the flat side.
        sloping = spread[(spread > 0) & (self.value != 0)]
        usual = np.median(sloping if sloping.size else spread)
        return SPREADS * spread + usual

    @property
    def is_vague(self):
        """Whether most elements could be swapped for a typical one unnoticed."""
        return self.value.size > 0 and np.median(self.tolerance) > 0.5 * np.abs(self.value * 1.0).mean()

    def fault(self, actual):
        """What is wrong with `actual`, if anything."""
        if actual.shape != self.value.shape:
            return f"has the shape {actual.shape}, not {self.value.shape}"
        tolerance = self.tolerance
        wrong = ~(np.abs(actual.astype("float64") - self.value) <= tolerance)
        if not wrong.any():
            return None
        at = tuple(map(int, np.argwhere(wrong)[0]))
        return (
            f"has {wrong.sum()} of {wrong.size} elements wrong: {list(at)} of {list(actual.shape)} is "
            f"{actual[at]:.7g}, not {self.value[at]:.7g} within {tolerance[at]:.2g}"
        )


def evaluate(node, operands):
    """The outputs of one node. An operand that is left out is None."""
    if node.op_type in ("ConvInteger", "MatMulInteger"):  # without VNNI, its signed products saturate
        operands = [one.view("uint8") ^ np.uint8(128) if one.dtype == np.int8 else one for one in operands]
    feeds = {name: np.asarray(one) for name, one in zip(node.input, operands, strict=True) if name}
    types = tuple((name, one.dtype) for name, one in feeds.items())
    return _session(node.SerializeToString(), types).run(None, feeds)


def estimates(nodes, given, noise, observed):
    """Every value by name, from the estimates `given` of the inputs and constants.

    An integer array in `observed` that is within its tolerance is carried on from, so that a quantised layer
    is held to one step wherever its input is an output too.
    """
    rng, known, found = np.random.default_rng(0), dict(given), dict(given)
    for node in nodes:
        results = _estimate(node, [known.get(name) for name in node.input], noise, rng)
        for name, result in zip(node.output, results, strict=True):
            found[name] = known[name] = result
            if name in observed and result.steps is not None and not result.fault(observed[name]):
                known[name] = Estimate(observed[name])
    return found


def _estimate(node, operands, noise, rng):
    values = evaluate(node, [one and one.value for one in operands])
    if node.op_type == "QuantizeLinear":
        return [_quantized(values[0], *operands, rng)]
    rounds = node.op_type not in EXACT and values[0].dtype.kind == "f"
    if not rounds and not any(one and one.samples for one in operands):
        return [Estimate(value) for value in values]
    size = noise.products if node.op_type in PRODUCTS else noise.ordinary
    absolute = ABSOLUTE_NOISE
    if node.op_type == "Resize" and helper.get_node_attr_value(node, "mode") == b"linear":
        # Its positions are float32, so their error grows along an axis.
        absolute += 2.0**-23 * max(operands[0].value.shape[2:]) * np.abs(operands[0].value).max()

    def uniform(array, size):
        return (rng.random(array.shape, "float32") * 2 - 1) * np.float32(size)

    def shaken(array):
        return array * (1 + uniform(array, size)) if array is not None and array.dtype.kind == "f" else array

    def sample(number):
        arrays = [one and one.sample(number) for one in operands]
        if not rounds:
            return evaluate(node, arrays)
        data = 1 if node.op_type in PARAMETRISED else len(arrays)
        results = evaluate(node, [*map(shaken, arrays[:data]), *arrays[data:]])
        return [shaken(one) + uniform(one, absolute) for one in results]

    samples = zip(*map(sample, range(SAMPLES)), strict=True)
    return [Estimate(*pair) for pair in zip(values, samples, strict=True)]


def _quantized(value, x, scale, zero, rng):
    """Samples would seldom cross a tie by themselves, so they are pushed wherever one is in reach."""
    limits = np.iinfo(value.dtype)
    exact, margin = x.value.astype("float64") / scale.value + zero.value, TIE + x.tolerance / scale.value
    ends = [np.clip(np.rint(exact + side * margin), limits.min, limits.max) for side in (-1, 1)]
    steps = np.maximum(value - ends[0], ends[1] - value)

    def sample(number):
        push = rng.choice([-2, -1, 1, 2], value.shape) if number > 1 else 2 * number - 1
        moved = value + (steps > 0) * (np.rint((x.sample(number) - x.value) / scale.value) + push)
        return np.asarray(np.clip(moved, limits.min, limits.max), value.dtype)

    return Estimate(value, tuple(map(sample, range(SAMPLES))), steps)


@functools.lru_cache(maxsize=256)
def _session(node_bytes, types):
    node = onnx.NodeProto.FromString(node_bytes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in types
    ]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=one) for one in node.output])
    opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
