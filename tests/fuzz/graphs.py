"""An ONNX graph that grows by random steps, and is evaluated as it grows.

Knowing every value lets a step calibrate its scales, and lets the graph take back a step that is invalid, too
large or out of float16's range. A graph with symbolic dimensions is evaluated at each of its sizes.
"""

import functools
import math
import random
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tests.fuzz.reference import EXACT, OPSETS, evaluate

MOST_ELEMENTS = 40_000
LARGEST_VALUE = 200  # so that the product of two fits float16
USUAL_OPSET = 21
NEWER = {"Attention", "RMSNormalization", "RotaryEmbedding"}  # these need a later one
ATTEMPTS = 6
PAST = "past"  # the length of the caches
_INVALID = (ort.Fail, ort.InvalidArgument, ort.InvalidGraph, ort.NotImplemented, ort.RuntimeException)


class Unsuitable(Exception):
    """The step does not fit what it picked."""


def require(condition):
    if not condition:
        raise Unsuitable


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: tuple  # at each of the graph's sizes
    shape: tuple  # an extent that varies is its symbol's name, or else None
    is_exact: bool = True  # nothing was rounded on the way, so a step may jump on it
    integers: "Value | None" = None  # what it was dequantised from, with these parameters
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None

    @property
    def rank(self):
        return len(self.shape)

    @property
    def dtype(self):
        return self.arrays[0].dtype.name

    @property
    def fixed_axes(self):
        return [axis for axis, extent in enumerate(self.shape) if isinstance(extent, int)]

    def fixed(self, axis):
        require(isinstance(self.shape[axis], int))
        return self.shape[axis]


class Graph:
    """`g.Relu(x)` adds a node. An operand is a value, an array, a float, or a list of integers.

    Floats are float32 here, and hold only what float16 can, so that the model can be written in any type.
    """

    def __init__(self, largest, sizes=({},), is_quantized=False):
        self.largest, self.sizes, self.is_quantized = largest, sizes, is_quantized
        self.nodes, self.inputs, self.constants, self.results, self.read = [], [], [], [], []
        self.caches = []  # pairs of an input and the output that it is in the next run
        self.verbatim = []  # the constants that are float32 in a model of any type
        self._count, self._values = 0, {}
        self.reseed(0)

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.node, operator)

    def __str__(self):
        def text(name):
            value = self._values[name]
            if value in self.constants and value.arrays[0].size <= 10:
                return str(value.arrays[0].tolist())
            return f"{'constant' if value in self.constants else name}:{value.dtype}{list(value.shape)}"

        def line(node):
            attributes = (f"{one.name}={helper.get_attribute_value(one)}" for one in node.attribute)
            operands = ", ".join([*(name and text(name) for name in node.input), *attributes])
            return f"{', '.join(map(text, node.output))} = {node.op_type}({operands})"

        return "\n".join(map(line, self.nodes))

    def reseed(self, seed):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(self.random.getrandbits(64))

    def grow(self, step):
        """Whether the step, which returns one result or a list of them, could be added."""
        lists = self.nodes, self.inputs, self.constants, self.results, self.read, self.caches
        lengths = [len(one) for one in lists]
        for _ in range(ATTEMPTS):
            try:
                made = step(self)
                for value in made if isinstance(made, list) else [made]:
                    self._publish(value)
                return True
            except Unsuitable:
                for one, length in zip(lists, lengths, strict=True):
                    del one[length:]
        return False

    def choice(self, *options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        require(low <= high)
        return self.random.randint(low, high)

    def extent(self):
        """Mostly odd ones, but also those that fill texels and vectors."""
        unit = self.choice(1, 1, 1, 1, 4, 4, 8, 32)
        most = self.choice(self.largest, self.largest, min(self.largest, 8))
        return unit * self.between(1, most // unit) if unit <= most else self.between(1, most)

    def new_shape(self, rank):
        """With the graph's symbols where a batch or a sequence usually is, or else anywhere."""
        shape = [self.extent() for _ in range(rank)]
        if rank > 2 and self.chance(0.8):
            shape[0] = self.choice(1, 1, 2, 3)
        symbols = [name for name in self.sizes[0] if self.chance(0.8) or not self.inputs][:rank]
        places = [0, max(rank - 2, 0)] * 3 + list(range(rank))
        named = {self.choice(*places): name for name in symbols}
        while math.prod(self.sizes[0].get(named.get(n), one) for n, one in enumerate(shape)) > self.budget:
            axis = self.random.choices(range(rank), [one**0.5 for one in shape])[0]
            shape[axis] = -(-shape[axis] // 2)
            require(max(shape) > 1)
        return [named.get(axis, extent) for axis, extent in enumerate(shape)]

    @property
    def budget(self):
        return min(MOST_ELEMENTS // 4, 200 * self.largest)

    def pick(self, *ranks, floats=True, exact=False):
        """An earlier result, mostly the latest, with one of these ranks. It is reshaped or new if need be."""
        known = [
            one
            for one in self.results
            if (one.dtype == "float32" or not floats) and (one.is_exact or not exact)
        ]
        if not known:
            self._publish(self.input(self.new_shape(self.choice(*ranks or (1, 2, 3, 3, 4, 4, 4, 5)))))
            known = self.results[-1:]
        x = known[-1] if self.chance(0.75) else self.choice(*known)
        self.read.append(x)
        return x if not ranks or x.rank in ranks else self.regrouped(x, self.choice(*ranks))

    def partner(self, x):
        """Something that broadcasts with `x`: an earlier result, a new input or a constant."""
        others = [one for one in self.results if one is not x and _broadcast(one, x)]
        if others and self.chance(0.7):
            self.read.append(self.choice(*others))
            return self.read[-1]
        kept = self.choice(1, 1, 0.5, 0.5, 0)
        shape = [extent if extent and self.chance(kept) else 1 for extent in x.shape]
        shape = shape[self.between(0, x.rank) :] if self.chance(0.3) else shape
        if self.chance():
            return self.input(shape, x.dtype)
        shape = [extent if isinstance(extent, int) else 1 for extent in shape]
        if self.is_quantized:
            return self.weights(shape)
        return self.constant(self._random(shape, x.dtype))

    def regrouped(self, x, rank):
        """`x` with neighbouring axes joined or split until it has this rank."""
        shape = list(x.shape)
        while len(shape) > rank:
            axis = self.between(0, len(shape) - 2)
            pair = shape[axis : axis + 2]
            shape[axis : axis + 2] = [math.prod(pair) if all(isinstance(n, int) for n in pair) else None]
        while len(shape) < rank:
            axis = self.between(0, len(shape))
            if axis < len(shape) and isinstance(shape[axis], int):
                part = self.divisor(shape[axis])
                shape[axis : axis + 1] = [part, shape[axis] // part]
            else:
                shape.insert(axis, 1)
        return self.reshaped(x, shape)

    def reshaped(self, x, shape):
        """A symbol's size is read from `x` as exporters do it. None is what is left."""
        if not any(isinstance(extent, str) for extent in shape):
            return self.Reshape(x, [extent or -1 for extent in shape])
        parts = (self.size_of(x, one) if isinstance(one, str) else [one or -1] for one in shape)
        return self.Reshape(x, self.Concat(*parts, axis=0))

    def size_of(self, x, extent):
        """One of the extents of `x`, as a vector of one element."""
        return self.Gather(self.Shape(x), [x.shape.index(extent)])

    def divisor(self, number):
        return self.choice(*(n for n in range(1, number + 1) if number % n == 0))

    def input(self, shape, dtype="float32", below=None):
        """`below` makes it indices. In a quantised graph, floats come through integers."""
        require(None not in shape)
        through_bytes = self.is_quantized and dtype == "float32" and self.chance(0.7)
        stored = self.choice("uint8", "int8") if through_bytes else dtype
        shapes = [[sizes.get(extent, extent) for extent in shape] for sizes in self.sizes]
        value = self._value([self._random(one, stored, below) for one in shapes])
        self.inputs.append(value)
        if through_bytes:
            return self._dequantized(value, np.float32(self.random.uniform(0.01, 0.03)), self._zero(stored))
        return self.quantized(value) if self.is_quantized and dtype == "float32" else value

    def past(self, new):
        """An input that holds all that `new` was in the earlier runs, along its third axis."""
        empty = new.arrays[0][:, :, :0]
        arrays = [np.concatenate([empty, *new.arrays[:run]], axis=2) for run in range(len(self.sizes))]
        name = self._name()
        self._values[name] = Value(name, tuple(arrays), (*new.shape[:2], PAST, new.shape[3]), is_exact=False)
        self.inputs.append(self._values[name])
        return self.inputs[-1]

    def constant(self, array, verbatim=False):
        array = np.asarray(array)
        if array.dtype.kind == "f":
            array = (array if verbatim else array.astype("float16")).astype("float32")
        self.constants.append(self._value([array] * len(self.sizes)))
        self.verbatim += self.constants[-1:] * verbatim
        return self.constants[-1]

    def floats(self, *shape, scale=1.0, mean=0.0):
        require(math.prod(shape) <= MOST_ELEMENTS)
        return self.constant(mean + scale * self.rng.standard_normal(shape))

    def weights(self, shape, terms=1, axis=None):
        """For sums of so many terms. If they are quantised, scales may run along `axis`."""
        if not self.is_quantized:
            return self.floats(*shape, scale=terms**-0.5)
        dtype, along = self.choice("int8", "int8", "uint8"), () if axis is None or self.chance() else [axis]
        count = [shape[one] for one in along]
        scale = self.rng.uniform(0.5, 1.5, count).astype("float32") / np.float32(74 * terms**0.5)
        zero = np.full(count, self._zero(dtype)) if self.chance(0.8) else self._zero(dtype, count)
        integers = self.constant(self._random(shape, dtype))
        return self._dequantized(integers, scale, zero, **({"axis": axis} if along else {}))

    def bias(self, count, x, weights):
        if x.scale is None or weights.scale is None:
            return self.floats(count)
        scale = x.scale * weights.scale
        integers = np.rint(self.rng.standard_normal(count) / scale).clip(-(2**24), 2**24).astype("int32")
        return self.DequantizeLinear(integers, self.constant(scale, verbatim=True), axis=0)

    def quantized(self, x, like=None):
        """With the parameters of `like`, or with ones that roughly span the values."""
        if like:
            scale, zero = like.scale, like.zero
        else:
            dtype, values = self.choice("uint8", "int8"), x.arrays[0]
            low, high = min(values.min(), 0), max(values.max(), 1e-2)
            scale = np.float32((high - low) / 255 * self.choice(1, 1, 1, 0.5, 0.8, 1.3))
            scale = np.float32(2 ** np.round(np.log2(scale))) if self.chance(0.15) else scale
            zero = np.array(min(round(-low / scale), 255) + np.iinfo(dtype).min, dtype)
        integers = self.QuantizeLinear(x, self.constant(scale, verbatim=True), zero)
        return self._dequantized(integers, scale, zero)

    def node(self, operator, *operands, outputs=1, **attributes):
        operands = [self._operand(one) for one in operands]
        while operands and operands[-1] is None:
            operands.pop()
        names = [self._name() for _ in range(outputs)]
        node = helper.make_node(operator, [one.name if one else "" for one in operands], names, **attributes)
        try:
            runs = [
                evaluate(node, [one and one.arrays[n] for one in operands]) for n in range(len(self.sizes))
            ]
        except _INVALID as error:
            raise Unsuitable from error
        self.nodes.append(node)
        is_exact = all(one.is_exact for one in operands if one) and (
            operator in EXACT or (runs[0][0].dtype.kind != "f" and operator != "QuantizeLinear")
        )
        values = [self._value(*pair, is_exact) for pair in zip(zip(*runs, strict=True), names, strict=True)]
        return values if outputs > 1 else values[0]

    def outputs(self, share):
        """The results that nothing reads, and this share of the others."""
        chosen = [one for one in self.results if one not in self.read or self.chance(share)]
        return [one.integers if one.integers and self.chance(0.8) else one for one in chosen]

    def model(self, outputs, dtype="float32"):
        """With `dtype` for its floats."""
        nodes, element = [], helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

        def described(value, shape):
            own = (
                element
                if value.dtype == "float32"
                else helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
            )
            return helper.make_tensor_value_info(value.name, own, shape)

        for node in self.nodes:
            is_cast = node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT
            nodes.append(helper.make_node("Cast", node.input, node.output, to=element) if is_cast else node)
        constants = [
            numpy_helper.from_array(
                one.arrays[0] if one in self.verbatim else retyped(one.arrays[0], dtype), one.name
            )
            for one in self.constants
        ]
        outputs = [*outputs, *(present for _, present in self.caches)]
        ports = [[described(one, one.shape) for one in side] for side in (self.inputs, outputs)]
        opsets = OPSETS | ({} if any(node.op_type in NEWER for node in nodes) else {"": USUAL_OPSET})
        return helper.make_model(
            helper.make_graph(nodes, "fuzz", *ports, constants),
            opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
            ir_version=10,
        )

    def _publish(self, value):
        require(
            all(np.all(np.abs(one * 1.0) <= LARGEST_VALUE) or one.dtype.kind != "f" for one in value.arrays)
        )
        if self.is_quantized and value.dtype == "float32" and not value.integers:
            value = self.quantized(value)
        self.results.append(value)

    def _dequantized(self, integers, scale, zero, **attributes):
        value = self.DequantizeLinear(integers, self.constant(scale, verbatim=True), zero, **attributes)
        return replace(value, integers=integers, scale=scale, zero=zero)

    def _zero(self, dtype, shape=()):
        offset = self.rng.integers(-20, 21, shape) * self.choice(0, 1)
        return np.asarray(np.iinfo(dtype).min + 128 + offset, dtype)

    def _random(self, shape, dtype, below=None):
        require(math.prod(shape) <= MOST_ELEMENTS)
        if dtype == "float32":
            return np.asarray(self.rng.standard_normal(shape), "float16").astype(dtype)
        if below or dtype == "bool":
            return np.asarray(self.rng.integers(0, below or 2, shape), dtype)
        low, high = max(np.iinfo(dtype).min, -128), min(np.iinfo(dtype).max, 255)
        return np.asarray(self.rng.integers(low, high, shape, endpoint=True), dtype)

    def _operand(self, operand):
        return operand if operand is None or isinstance(operand, Value) else self.constant(operand)

    def _value(self, arrays, name=None, is_exact=True):
        require(all(0 < one.size <= MOST_ELEMENTS for one in arrays))
        symbols = {tuple(sizes[name] for sizes in self.sizes): name for name in self.sizes[0]}
        require(len({one.ndim for one in arrays}) == 1)
        extents = zip(*(one.shape for one in arrays), strict=True)
        shape = tuple(one[0] if len(set(one)) == 1 else symbols.get(one) for one in extents)
        name = name or self._name()
        self._values[name] = Value(name, tuple(arrays), shape, is_exact)
        return self._values[name]

    def _name(self):
        self._count += 1
        return f"v{self._count}"


def retyped(array, dtype):
    return array.astype(dtype) if array.dtype == np.float32 else array


def _broadcast(a, b):
    pairs = zip(a.shape[::-1], b.shape[::-1], strict=False)
    return a.dtype == b.dtype and all(1 in pair or pair[0] == pair[1] for pair in pairs)
