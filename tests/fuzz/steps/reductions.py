"""Steps that fold or scan axes."""

from tests.fuzz.graphs import require

OPERATORS = ("ReduceSum", "ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare")


def reduce(g):
    x = g.pick()
    axes = g.random.sample(range(x.rank), g.between(1, x.rank) if g.chance(0.4) else min(x.rank, 1))
    y = g.node(g.choice(*OPERATORS), x, axes or None, keepdims=g.choice(0, 1, 1))
    return g.node(g.choice("Sub", "Mul"), x, y) if y.rank == x.rank and g.chance(0.3) else y


def softmax(g):
    x = g.pick()
    axis = g.choice(-1, -1, g.between(0, x.rank - 1))
    if g.chance(0.8):
        return g.node(g.choice("Softmax", "Softmax", "Softmax", "LogSoftmax"), x, axis=axis)
    powers = g.Exp(g.Sub(x, g.ReduceMax(x, [axis])))
    return g.Div(powers, g.ReduceSum(powers, [axis]))


def search(g):
    """These are no plain maps or reductions, so they cut a graph into regions."""
    x = g.pick(exact=True)
    require(x.rank > 0)
    return g.node(g.choice("ArgMax", "ArgMin"), x, axis=g.between(0, x.rank - 1), keepdims=g.choice(0, 1))
