"""Steps that work an element at a time. Each is continuous, or else takes only exact values."""

import numpy as np
from onnx import TensorProto

from tests.fuzz.graphs import require

FUNCTIONS = (
    *("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "LeakyRelu", "Elu", "Selu"),
    *("Softplus", "Softsign", "Erf", "Gelu", "Mish", "Abs", "Neg", "Exp", "Sin", "Cos"),
)


def activated(g, x):
    return g.choice(
        lambda: g.node(g.choice(*FUNCTIONS), x),
        lambda: g.node(g.choice(*FUNCTIONS), x),
        lambda: g.Relu(x),
        lambda: g.Clip(x, g.choice(0.0, -0.75, None), g.choice(6.0, 0.5, None)),
        lambda: g.Mul(x, g.Sigmoid(x)),
        lambda: g.Gelu(x, approximate="tanh"),
    )()


def positive(g, x):
    return g.Add(g.Abs(x), 0.5)


def activation(g):
    return activated(g, g.pick())


def function(g):
    """Of positive values only, so that a padding lane of zero would give an infinity or a NaN."""
    x = g.pick()
    return g.choice(
        lambda: g.node(g.choice("Log", "Sqrt", "Reciprocal"), positive(g, x)),
        lambda: g.Pow(positive(g, x), g.choice(0.5, -1.0, 1.5)),
        lambda: g.Pow(x, g.choice(2.0, 3.0)),
        lambda: g.PRelu(x, g.floats(*(x.fixed(1), *[1] * (x.rank - 2)) if x.rank > 1 else ())),
    )()


def binary(g):
    x = g.pick()
    a, b = g.random.sample([x, x if g.chance(0.1) else g.partner(x)], 2)
    operator = g.choice("Add", "Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Div")
    y = g.node(operator, a, positive(g, b) if operator == "Div" else b)
    return activated(g, y) if g.chance(0.2) else y


def variadic(g):
    x = g.pick()
    return g.node(g.choice("Sum", "Mean", "Max"), x, *(g.partner(x) for _ in range(g.between(2, 5))))


def where(g):
    x = g.pick()
    other = g.partner(x)
    if g.chance():
        return g.Where(g.node(g.choice("Greater", "Less", "LessOrEqual"), x, other), x, other)
    return g.Where(
        g.input([extent if extent and g.chance(0.7) else 1 for extent in x.shape], "bool"), x, other
    )


def rounding(g):
    x = g.pick(exact=True)
    return g.choice(
        lambda: g.node(g.choice("Floor", "Ceil", "Round", "Sign"), x),
        lambda: g.Cast(x, to=g.choice(TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)),
        lambda: g.Greater(x, 0.25),
    )()


def integers(g):
    """Arithmetic that cannot overflow, on integers of any width."""
    known = [one for one in g.results if one.dtype != "float32" and one.is_exact]
    if known:
        g.read.append(x := g.choice(*known))
    else:
        x = g.input(g.new_shape(g.between(1, 5)), g.choice("int8", "uint8", "int16", "int32", "int64"))
    if x.dtype not in ("int32", "int64"):
        x = g.Cast(x, to=g.choice(TensorProto.INT32, TensorProto.INT32, TensorProto.INT64))
    require(all(np.abs(one).max() < 2**15 for one in x.arrays))
    other, divisor = g.partner(x), np.array(g.choice(2, 3, 7, 16, -5), x.dtype)
    require(other.is_exact and all(np.abs(one).max() < 2**15 for one in other.arrays))
    y = g.choice(
        lambda: g.node(g.choice("Add", "Sub", "Mul", "Max", "Min", "Equal", "Less"), x, other),
        lambda: g.node(g.choice("Add", "Sub", "Mul", "BitwiseAnd", "BitwiseXor"), x, other),
        lambda: g.node(g.choice("Div", "Mod"), x, divisor),
        lambda: g.node(g.choice("Abs", "Neg", "Sign"), x),
        lambda: g.node(g.choice("ReduceSum", "ReduceMax", "ReduceMin"), x, [g.between(0, x.rank - 1)]),
        lambda: g.Cast(g.Clip(x, np.array(0, x.dtype), np.array(127, x.dtype)), to=g.choice(2, 3, 5)),
    )()
    if g.chance(0.3):
        require(all(np.abs(one * 1.0).max() <= 2048 for one in y.arrays))  # which float16 holds exactly
        return g.Mul(g.Cast(y, to=TensorProto.FLOAT), 2.0**-6)
    return y
