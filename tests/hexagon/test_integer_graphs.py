"""Graphs of integer operators: blocks from layer to layer, packed weights and folded zero points."""

import numpy as np
import pytest
from tvm import relax

from snaplight.graph import quantized
from snaplight.graph.quantized import Quantization, Window
from tests.hexagon import integers as reference
from tests.hexagon.support import integers, run


class Net:
    """Builds a graph, and computes each of its tensors with numpy beside it. A tensor is such a pair."""

    def __init__(self, seed=0):
        self.builder, self.rng = relax.BlockBuilder(), np.random.default_rng(seed)

    def check(self, x, layers):
        given = relax.Var("x", relax.TensorType(x.shape, str(x.dtype)))
        with self.builder.function("main", [given]):
            with self.builder.dataflow():
                results = layers((given, x))
                outputs = [self.builder.emit_output(var) for var, _ in results]
            self.builder.emit_func_output(outputs if len(outputs) > 1 else outputs[0])
        ran = run(self.builder.get(), x)
        for actual, (_, expected) in zip(ran.outputs, results, strict=True):
            np.testing.assert_array_equal(actual, expected)
        return ran

    def emit(self, *args):
        return quantized.emit(
            self.builder, *(relax.const(one) if isinstance(one, np.ndarray) else one for one in args)
        )

    def weights(self, shape, features, dtype):
        """Signed ones are symmetric. Unsigned ones have a zero point for each feature."""
        zeros = self.rng.integers(90, 160, features).astype(dtype) * (dtype == "uint8")
        return integers(shape, dtype, int(self.rng.integers(99))), zeros

    def conv(self, x, features, size, stride=1, groups=1, dtype="int8", raw=False):
        window = Window([size] * 2, [stride] * 2, [size // 2] * 4, [1, 1])
        w, zeros = self.weights((features, x[1].shape[1] // groups, size, size), features, dtype)
        sums = (
            self.emit(quantized.conv, x[0], w, 17, zeros, window, groups),
            reference.conv(x[1], w, 17, zeros, window, groups),
        )
        return sums if raw else self.rescale(sums, str(x[1].dtype), 1)

    def matmul(self, x, features, dtype="int8"):
        w, zeros = self.weights((x[1].shape[-1], features), features, dtype)
        sums = self.emit(quantized.matmul, x[0], w, 17, zeros), reference.matmul(x[1], w, 17, zeros)
        return self.rescale(sums, str(x[1].dtype), -1)

    def rescale(self, sums, dtype, axis):
        count, output = sums[1].shape[axis], Quantization(1, 100 * (dtype == "uint8"), dtype)
        ratios, bias = (
            reference.ratios_for(self.rng, sums[1], count),
            self.rng.integers(-999, 999, count, "int32"),
        )
        var = self.emit(quantized.rescale, sums[0], quantized.fixed_point(ratios), output, bias, axis)
        return var, reference.rescale(sums[1], ratios, output, bias, axis)

    def max_pool(self, x):
        window = Window([3, 3], [2, 2], [1] * 4, [1, 1])
        return self.emit(quantized.max_pool, x[0], window), reference.max_pool(x[1], window)

    def halved_sum(self, a, b):
        unit, double = (Quantization(scale, 0, str(a[1].dtype)) for scale in (1, 2))
        expected = ((a[1].astype("int32") + b[1] + 1) >> 1).astype(a[1].dtype)
        return self.emit(quantized.add, a[0], b[0], unit, unit, double), expected

    def lookup(self, x):
        table = integers((256,), str(x[1].dtype))
        return self.emit(quantized.lookup, x[0], table), table[
            x[1].astype("int32") - np.iinfo(table.dtype).min
        ]


@pytest.mark.parametrize(("dtype", "weights"), [("uint8", "int8"), ("int8", "uint8")])
def test_a_network_is_converted_only_at_its_ends(dtype, weights):
    net = Net()

    def layers(x):
        x = net.max_pool(net.conv(x, 10, 3, 2, dtype=weights))
        y = net.lookup(net.conv(net.conv(x, 10, 3, groups=10, dtype=weights), 10, 1, dtype=weights))
        return [net.halved_sum(x, y)]

    ran = net.check(integers((2, 3, 27, 30), dtype), layers)
    rules = ["elementwise", "vrmpy", "window", "window", "vrmpy", "elementwise", "elementwise"]
    assert [kernel.rule for kernel in ran.kernels] == rules
    assert [n for n, kernel in enumerate(ran.kernels) if kernel.converts] == [0, 6]


@pytest.mark.parametrize("size", [1, 5])
def test_a_conv_of_one_input_channel(size):
    net = Net()
    net.check(integers((1, 1, 9, 8), "uint8"), lambda x: [net.conv(x, 7, size, dtype="uint8")])


def test_the_padding_between_a_batchs_images_is_not_stored():
    """It makes each image as long as two blocks of the output, which then seems to lie as the lanes do."""
    net, window = Net(), Window([7, 1], [1, 1], [5, 0, 1, 0], [1, 1])

    def layers(x):
        w, zeros = net.weights((8, 6, 7, 1), 8, "int8")
        sums = (
            net.emit(quantized.conv, x[0], w, 17, zeros, window),
            reference.conv(x[1], w, 17, zeros, window),
        )
        return [net.rescale(sums, "uint8", 1)]

    net.check(integers((2, 6, 5, 8), "uint8"), layers)


def test_a_blocked_tensor_also_serves_readers_that_want_it_plain():
    net = Net()

    def layers(x):
        x = net.conv(x, 18, 3)
        return [x, net.conv(x, 6, 3, groups=3), net.conv(x, 5, 1, 2, raw=True), net.matmul(x, 7)]

    net.check(integers((1, 5, 6, 9), "uint8"), layers)


@pytest.mark.parametrize("seed", range(4))
def test_matmuls_of_random_shapes(seed):
    net, dtype, weights = Net(seed), ("uint8", "int8")[seed % 2], ("uint8", "int8")[seed // 2]
    m, k, n = net.rng.integers(2, 90, 3).tolist()
    net.check(integers((m if seed else 1, k), dtype), lambda x: [net.matmul(x, n, weights)])


@pytest.mark.parametrize(
    ("channels", "features", "size", "window", "weights", "most"),
    [
        (64, 64, 28, 3, "int8", 1.25),
        (256, 256, 7, 3, "int8", 1.25),
        (256, 128, 28, 1, "int8", 1.25),
        (1024, 256, 14, 1, "int8", 1.25),
        (61, 93, 23, 3, "uint8", 1.5),
        (250, 187, 29, 1, "uint8", 1.5),
    ],
)
def test_convs_stay_near_the_issue_limit(channels, features, size, window, weights, most):
    net = Net()
    ran = net.check(
        integers((1, channels, size, size), "uint8"), lambda x: [net.conv(x, features, window, dtype=weights)]
    )
    assert ran.packets < most * channels * features * (size * window) ** 2 / 256


def test_an_odd_matmul_stays_near_the_issue_limit():
    net = Net()
    ran = net.check(integers((197, 383), "uint8"), lambda x: [net.matmul(x, 251, "uint8")])
    assert ran.packets < 1.25 * 197 * 383 * 251 / 256


def test_depthwise_packets():
    net = Net()
    assert (
        net.check(integers((1, 128, 28, 28), "uint8"), lambda x: [net.conv(x, 128, 3, groups=128)]).packets
        < 35_000
    )
