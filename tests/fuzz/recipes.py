"""A recipe is the few choices from which a graph and the way to compile it follow. Hypothesis draws them."""

import random
from dataclasses import dataclass, field, replace

import hypothesis
from hypothesis import strategies as st

from tests.fuzz.graphs import Graph
from tests.fuzz.steps import KINDS, STEPS

_KINDS = {
    "adreno": [
        *["vision", "mixed"] * 3,
        *["transformer"] * 5,
        "decoder",
        "plain",
        "plain",
        "quantized",
        "integer",
        *["function"] * 2,
    ],
    "hexagon": [
        *["quantized"] * 7,
        "integer",
        "integer",
        "vision",
        "vision",
        "transformer",
        "mixed",
        "plain",
        *["function"] * 2,
    ],
}
_CHIPS = {"adreno": ["740", "740", "630", "650", "830"], "hexagon": ["v68", "v68", "v66", "v73"]}
_LIMITS = {
    "adreno": {
        "texture_spatial_limit": [256, 64, 32, 16, 8, 0],
        "texture_depth_limit": [16, 4, 2, 1],
        "max_num_threads": [128, 64, 48, 16, 1],
        "max_shared_memory_per_block": [4096, 1024, 128, 0],
        "max_function_args": [16, 10, 8, 7],  # a quantised matmul with two sizes needs 7
    },
    "hexagon": {"num_cores": [1, 2, 3], "vtcm_capacity": [65536, 8192, 0]},
}
# The model's floats, those on the device, and those of sums.
_PRECISIONS = [
    *[("float32", None, "float32")] * 6,
    *[("float32", "float16", "float32")] * 3,
    *[("float16", None, "float32")] * 2,
    *[("float32", "float16", "float16")] * 2,
    ("float64", None, "float32"),
]
_LARGEST = [5, 9, 20, 20, 40, 40, 70, 140, 300]
_FUNCTION_DTYPES = {
    "adreno": [*["float32"] * 5, "float16", "float16", "int32"],
    "hexagon": [*["int32"] * 4, "float16", "float16", "float32"],
}
TARGETS = tuple(_KINDS)


@dataclass(frozen=True)
class Recipe:
    seed: int
    chip: str
    kind: str
    steps: list  # of names and variants
    largest: int = 9  # extent
    precision: tuple = _PRECISIONS[0]
    limits: dict = field(default_factory=dict)
    bounds: dict = field(default_factory=dict)
    plans: int = 0  # the seed of the choice of plans, or 0 for the default ones
    winograd: int = 0  # the side of the tiles of every conv that can have them
    stock_fusion: bool = False  # the rules get TVM's own fused functions, as under plain dlight
    shown: float = 0  # the share of inner results that are outputs too

    @property
    def sizes(self):
        """The symbolic dimensions in each run: the bounds, then 1, then something between."""
        if not self.bounds:
            return [{}]
        rng = random.Random(self.seed)
        between = [{name: rng.randint(2, bound - 1) for name, bound in self.bounds.items()} for _ in range(2)]
        return [self.bounds, between[0] | {"n": 1}, between[1]]

    def simpler(self):
        """Recipes with one thing less. Hypothesis's own shrinking would take hundreds of compiles."""
        for n in reversed(range(len(self.steps))):
            yield replace(self, steps=self.steps[:n] + self.steps[n + 1 :])
        for name in self.limits:
            yield replace(self, limits={key: value for key, value in self.limits.items() if key != name})
        plain = Recipe(self.seed, self.chip, self.kind, self.steps)
        for name in ("bounds", "plans", "precision", "winograd", "stock_fusion", "shown"):
            yield replace(self, **{name: getattr(plain, name)})
        yield from (replace(self, largest=one) for one in _LARGEST if one < self.largest)

    def graph(self):
        """The graph and its outputs. A step has its own seed, so it is much the same without the others."""
        graph = Graph(self.largest, self.sizes, self.kind == "quantized")
        for name, variant in self.steps:
            graph.reseed(f"{self.seed} {name} {variant}")
            graph.grow(STEPS[name])
        while not graph.results:
            graph.grow(STEPS["activation"])
        return graph, list(dict.fromkeys(graph.outputs(self.shown)))


@st.composite
def recipes(draw, target, seed, kinds=None):
    """Integers stay under 100, since hypothesis takes larger ones from whatever source code is loaded."""

    def pick(options):
        return draw(st.sampled_from(options))

    kind = pick(kinds or _KINDS[target])
    if kind == "function":
        steps, precision = [], (pick(_FUNCTION_DTYPES[target]), None, "float32")
    else:
        step = st.tuples(st.sampled_from(KINDS[kind]), st.integers(0, 99))
        steps = draw(st.lists(step, min_size=1, max_size=5))
        precision = _PRECISIONS[0] if kind in ("quantized", "integer") else pick(_PRECISIONS)
    limits = {name: pick([None] * 2 * len(values) + values) for name, values in _LIMITS[target].items()}
    is_symbolic = target == "adreno" and (kind == "decoder" or pick([False, False, False, True]))
    bounds = {"n": pick([3, 8, 13, 32, 70]), "m": pick([None, None, 5, 40])} if is_symbolic else {}
    stock_fusion = target == "adreno" and kind != "decoder" and pick([False] * 5 + [True])
    if stock_fusion or (target, kind) == ("adreno", "function"):
        limits["max_function_args"] = None  # which neither TVM's fusion nor a user's function heeds
    return Recipe(
        seed,
        f"{target}-{pick(_CHIPS[target])}",
        kind,
        steps,
        largest=pick(_LARGEST),
        precision=precision,
        limits={name: value for name, value in limits.items() if value is not None},
        bounds={name: bound for name, bound in bounds.items() if bound},
        plans=pick([0, 0, 1, 2, 3]),
        winograd=pick([0, 0, 0, 2, 4]) if (target, kind) == ("adreno", "vision") else 0,
        stock_fusion=stock_fusion,
        shown=pick([0, 0, 0.3, 1]),
    )


def recipe_of(target, seed, kinds=None):
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=2, database=None, deadline=None, phases=[hypothesis.Phase.generate])
    @hypothesis.given(recipes(target, seed, kinds))
    def draw(recipe):
        drawn.append(recipe)

    draw()
    return drawn[-1]  # the first is always the simplest of all
