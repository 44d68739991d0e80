"""How a recipe's graph or function is compiled, and what it must give."""

import contextlib
from unittest import mock

import numpy as np
from tvm import relax
from tvm.error import InternalError
from tvm.ir.transform import Sequential

import snaplight as sl
from snaplight.graph import pipeline
from tests.fuzz.functions import Function
from tests.fuzz.graphs import PAST, retyped
from tests.fuzz.reference import FLOAT16_NOISE, FLOAT32_NOISE, Estimate, Noise, estimates
from tests.support import scheduled

COARSE_PRODUCTS = 4  # how much more a product rounds with sums in float16, or by Winograd's method
# A function's tolerance as a fraction of its largest result, and the inner values up to which that holds.
FUNCTION_ERRORS = {"float32": (1e-4, 1e5), "float16": (2e-2, 2000), "int32": (0, 2**31)}


class Wrong(Exception):
    """A result or a plan is not what it must be."""


class GraphSubject:
    def __init__(self, recipe):
        self.recipe, (self.graph, self.outputs) = recipe, recipe.graph()

    def compiled(self, target):
        recipe, graph, (own, dtype, accumulate) = self.recipe, self.graph, self.recipe.precision
        # The last run fills the caches, or leaves a little room.
        bounds = recipe.bounds | {PAST: sum(sizes.get("n", 0) for sizes in graph.sizes) + recipe.seed % 3}
        bounds = {
            name: most for name, most in bounds.items() if any(name in one.shape for one in graph.inputs)
        }
        caches = {past.name: present.name for past, present in graph.caches}
        with fusion(recipe.stock_fusion):
            model = graph.model(self.outputs, own)
            return sl.compile(model, target, dtype, accumulate, bounds=bounds, caches=caches)

    def check(self, number, run, where):
        """Whether the tolerances were too wide to tell much."""
        names = [one.name for one in self.outputs]
        actual = dict(zip(names, run(feeds_of(self.recipe, self.graph, number)), strict=True))
        wanted = expected(self.recipe, self.graph, number, actual)
        for name, array in actual.items():
            dtype = retyped(wanted[name].value, self.recipe.precision[0]).dtype
            fault = wanted[name].fault(array) if array.dtype == dtype else f"is {array.dtype}, not {dtype}"
            if fault:
                raise Wrong(f"{name} {where} {fault}")
        return all(wanted[name].is_vague for name in actual)

    def source(self):
        return f"{self.graph}\nreturn {[one.name for one in self.outputs]}\n"


class FunctionSubject:
    def __init__(self, recipe):
        self.recipe, self.dtype = recipe, recipe.precision[0]
        self.versions = [
            Function(recipe.seed, self.dtype, recipe.largest, one.get("n")) for one in recipe.sizes
        ]

    def compiled(self, target):
        first = self.versions[0]
        is_symbolic = any(axis.size is not None for one in first.inputs for axis in one.axes)
        func = scheduled(first.func, target=target) if self.recipe.stock_fusion else first.func
        return sl.compile(func, target, bounds={"n": self.recipe.bounds["n"]} if is_symbolic else None)

    def check(self, number, run, where):
        function, (share, most) = self.versions[number], FUNCTION_ERRORS[self.dtype]
        actual = run({one.te.name: one.array.astype(str(one.te.dtype)) for one in function.inputs})
        if max(np.abs(one.array).max() for one in function.tensors) > most:
            return True
        for array, wanted in zip(actual, function.outputs, strict=True):
            error = np.abs(array - wanted.array).max() if array.shape == wanted.array.shape else np.inf
            if not error <= share * max(np.abs(wanted.array).max(), 0.01):
                raise Wrong(f"{wanted.te.name} {where} is off by {error}")
        return False

    def source(self):
        return f"{self.versions[0].func.script()}\n"


def fusion(is_stock):
    def fuse(mod, *_):
        steps = "AnnotateTIROpPattern", "FoldConstant", "FuseOps", "FuseTIR"
        try:
            return Sequential([getattr(relax.transform, step)() for step in steps])(mod)
        except InternalError as error:
            raise sl.ModelError("TVM's own fusion failed, so the rules were not reached") from error

    return mock.patch.object(pipeline, "form_kernels", fuse) if is_stock else contextlib.nullcontext()


def noise_of(recipe):
    noise = FLOAT16_NOISE if "float16" in recipe.precision else FLOAT32_NOISE
    is_coarse = recipe.precision[2] == "float16" or recipe.winograd
    return Noise(noise, noise * (COARSE_PRODUCTS if is_coarse else 1))


def expected(recipe, graph, number, observed):
    given = {one.name: Estimate(one.arrays[number]) for one in graph.inputs + graph.constants}
    if number and graph.caches:
        earlier = expected(recipe, graph, number - 1, {})
        given |= {past.name: earlier[present.name] for past, present in graph.caches}
    return estimates(graph.nodes, given, noise_of(recipe), observed)


def feeds_of(recipe, graph, number):
    return {
        one.name: retyped(one.arrays[number], recipe.precision[0])
        for one in graph.inputs
        if PAST not in one.shape
    }
