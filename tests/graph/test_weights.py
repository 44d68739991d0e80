"""Matmuls whose weights are quantised, merged, or larger than an image."""

import numpy as np
import pytest
from tvm import relax, te
from tvm.relax import op

import snaplight as sl
from snaplight.runtime.plan import Image
from tests.graph.nets import Net, rules
from tests.schedule_rules.language import q4f16_matmul, q4f16_operands, softmax
from tests.support import assert_close, random, relax_module, run


def grouped(outputs, inputs, codes, group, seed=0):
    """Weights of shape (outputs, inputs) as a Relax value, and as an array."""
    rng, groups = np.random.default_rng(seed), -(-inputs // group)
    q = rng.integers(*codes, (outputs, inputs)).astype("int8" if codes[0] < 0 else "uint8")
    zeros, scales = (
        rng.integers(*codes, (outputs, groups)).astype(q.dtype),
        random((outputs, groups), seed=seed),
    )

    def decode(q, zeros, scales):
        def weight(n, k):
            return (q[n, k].astype("float32") - zeros[n, k // group].astype("float32")) * scales[
                n, k // group
            ]

        return te.compute(q.shape, weight)

    value = relax.BlockBuilder.current().emit_te(decode, *map(relax.const, (q, zeros, scales)))
    return value, (q - zeros.astype("float64").repeat(group, 1)[:, :inputs]) * scales.repeat(group, 1)[
        :, :inputs
    ]


def constant_bytes(model):
    return sum(array.nbytes for array in model.plan.constants.values())


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "codes", "dtype"),
    [
        (1, 256, 24, (0, 16), "float16"),
        (9, 256, 24, (-8, 8), "float16"),
        (3, 135, 23, (0, 16), "float32"),
        (5, 130, 22, (-128, 128), "float32"),
    ],
    ids=str,
)
def test_codes_stay_packed(tokens, inputs, outputs, codes, dtype):
    made = []

    def build(x):
        made.extend(grouped(outputs, inputs, codes, 45 if inputs == 135 else 32))
        return op.matmul(x, op.permute_dims(made[0]))

    model, x = sl.compile(relax_module(build, x=(tokens, inputs)), dtype=dtype), random((tokens, inputs))
    assert_close(run(model, x)[0], x @ made[1].T, 4e-3 if dtype == "float16" else None)
    assert constant_bytes(model) < inputs * outputs * (0.75 if codes[1] <= 16 else 1.4)


def test_an_embedding_and_the_head_that_is_tied_to_it_share_their_codes():
    made = []

    def build(tokens):
        made.extend(grouped(50, 128, (0, 16), 64))
        return op.matmul(op.take(made[0], tokens, 0), op.permute_dims(made[0]))

    model, tokens = (
        sl.compile(relax_module(build, tokens=relax.TensorType((3,), "int64"))),
        np.array([49, 0, 7]),
    )
    assert_close(run(model, tokens)[0], made[1][tokens] @ made[1].T)
    assert constant_bytes(model) < 50 * 128 * 0.8


def test_quantised_projections_merge():
    arrays = []

    def build(x):
        heads = []
        for seed, outputs in enumerate((32, 16, 16)):
            value, array = grouped(outputs, 64, (0, 16), 32, seed)
            heads.append(op.reshape(op.matmul(x, op.permute_dims(value)), (3, outputs // 8, 8)))
            arrays.append(array)
        return relax.Tuple(heads)

    model, x = sl.compile(relax_module(build, x=(3, 64))), random((3, 64))
    for output, array in zip(run(model, x), arrays, strict=True):
        assert_close(output, (x @ array.T).reshape(3, -1, 8))
    assert rules(model).count("conv") == 1


def test_packed_weights_that_are_inputs_are_not_expanded():
    *packed, weights = q4f16_operands(128, 22)
    arrays = [*packed, x := random((1, 3, 128), "float16")]

    def build(*inputs):
        callee = relax.BlockBuilder.current().add_func(
            q4f16_matmul(3, 128, 22).without_attr("global_symbol"), "fused"
        )
        return relax.call_tir(callee, inputs, relax.TensorType((1, 3, 22), "float16"))

    types = {
        name: relax.TensorType(one.shape, one.dtype.name) for name, one in zip("wsx", arrays, strict=True)
    }
    model = sl.compile(relax_module(build, **types))
    assert_close(run(model, *arrays)[0], x @ weights)
    assert max(memory.nbytes for memory in model.plan.memories) < weights.size


def test_a_vocabulary_of_150000_is_folded_into_one_image():
    net = Net()
    model = net.check(net.MatMul(net.input(1, 8), net.random(8, 150_001)))
    (weights,) = (model.plan.memories[number] for number in model.plan.constants)
    assert isinstance(weights, Image)


def test_a_table_taller_than_an_image():
    net = Net()
    rows = net.Gather(net.random(20_000, 8), net.given(np.array([[19_999, -20_000, 5]])))
    net.check(net.LayerNormalization(rows, net.random(8)), dtype="float16")


def test_quantised_weights_after_a_softmax_and_times_themselves():
    made = []

    def build(x):
        made.extend(grouped(40, 40, (0, 16), 8))
        return relax.Tuple([op.matmul(op.nn.softmax(op.matmul(x, x)), made[0]), op.matmul(made[0], made[0])])

    model, x = sl.compile(relax_module(build, x=(40, 40))), random((40, 40))
    for output, expected in zip(run(model, x), (softmax(x @ x) @ made[1], made[1] @ made[1]), strict=True):
        assert_close(output, expected)
