"""Compiles and runs the graph of one recipe, and judges the result."""

import contextlib
import math
import random
import re
import traceback
from unittest import mock

import numpy as np
from tvm import relax
from tvm.error import InternalError
from tvm.ir.transform import Sequential

import snaplight as sl
from snaplight.graph import pipeline, winograd
from snaplight.runtime.devices import find_device
from snaplight.runtime.opencl import OpenCLRunner
from snaplight.runtime.plan import Image
from snaplight.schedule_rules.base import Choice, Rule
from snaplight.targets import Limits, is_hexagon
from tests.fuzz.graphs import PAST, retyped
from tests.fuzz.outcomes import Outcome
from tests.fuzz.reference import FLOAT16_NOISE, FLOAT32_NOISE, Estimate, Noise, estimates

COARSE_PRODUCTS = 4  # how much more a product rounds with sums in float16, or by Winograd's method


class Wrong(Exception):
    """A result or a plan is not what it must be."""


def trial(recipe, devices=(None,)):
    """A device that lacks one of the model's types is left out."""
    graph, outputs = recipe.graph()
    hit = {f"step {name}" for name, _ in recipe.steps}
    try:
        with random_plans(recipe.plans), forced_winograd(recipe.winograd), fusion(recipe.stock_fusion):
            model = compiled(recipe, graph, outputs)
        hit |= {f"rule {one.rule}" for one in model.kernels} | {
            f"scope {one.storage}" for one in model.kernels
        }
        hit |= {"shapes cached" if graph.caches else "shapes bounded" if recipe.bounds else "shapes fixed"}
        if is_hexagon(model.target):
            runs = {"qemu": model.run}
        else:
            _check_plan(model.plan, Limits.of(model.target), recipe.precision[0])
            runs = _runs(model.plan, devices, "float16" in recipe.precision)
        hit |= {f"device {name}" for name in runs}
        is_vague = False
        for number in range(len(graph.sizes)):
            for device, run in runs.items():
                is_vague |= _check_run(recipe, graph, outputs, number, run, device)
    except Wrong as fault:
        return Outcome("wrong", str(fault), sorted(hit))
    except Exception as error:
        if isinstance(error, sl.ModelError) and "TVM could not compile" not in str(error):
            return Outcome("refused", str(error))
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return Outcome("crashed", cause, sorted(hit), traceback.format_exc())
    return Outcome("vague" if is_vague else "passed", "", sorted(hit))


def compiled(recipe, graph, outputs):
    own, dtype, accumulate = recipe.precision
    # The last run fills the caches, or leaves a little room.
    bounds = recipe.bounds | {PAST: sum(sizes.get("n", 0) for sizes in graph.sizes) + recipe.seed % 3}
    bounds = {name: bound for name, bound in bounds.items() if any(name in one.shape for one in graph.inputs)}
    caches = {past.name: present.name for past, present in graph.caches}
    target = sl.target(recipe.chip, **recipe.limits)
    return sl.compile(graph.model(outputs, own), target, dtype, accumulate, bounds=bounds, caches=caches)


def random_plans(seed):
    """Within it, every rule takes any plan of its list. Half of them are among the tuner's first."""
    rng = random.Random(seed)

    def choose(rule, func, matched, target):
        plans = rule.plan(matched, target)
        return Choice(rng.choice(plans[: rng.choice([16, len(plans)])]))

    return mock.patch.object(Rule, "choose", choose) if seed else contextlib.nullcontext()


def forced_winograd(side):
    """The planner would choose it only for convs that are too large to try."""
    if not side:
        return contextlib.nullcontext()
    return mock.patch.multiple(
        winograd, LEAST_SAVING_MICROSECONDS=-1e12, POINTS={side: winograd.POINTS[side]}
    )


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


def _runs(plan, devices, needs_float16):
    def run_on(device):
        runner = OpenCLRunner(plan, device.id, poison=True)
        return lambda feeds: runner.run(list(feeds.values()))

    return {one.id: run_on(one) for one in map(find_device, devices) if one.fp16 or not needs_float16}


def _check_run(recipe, graph, outputs, number, run, device):
    """Whether the tolerances were too wide to tell much."""
    actual = dict(zip((one.name for one in outputs), run(feeds_of(recipe, graph, number)), strict=True))
    wanted = expected(recipe, graph, number, actual)
    for name, array in actual.items():
        dtype = retyped(wanted[name].value, recipe.precision[0]).dtype
        if fault := wanted[name].fault(array) if array.dtype == dtype else f"is {array.dtype}, not {dtype}":
            raise Wrong(
                f"{name} on {device}{f' with {graph.sizes[number]}' if recipe.bounds else ''} {fault}"
            )
    return all(wanted[name].is_vague for name in actual)


def _check_plan(plan, limits, dtype):
    images = [one for one in plan.memories if isinstance(one, Image)]
    used = {
        "image_side": [max(one.width, one.height) for one in images],
        "image_depth": [one.depth for one in images if one.is_array],
        "threads": [math.prod(one.local_size) for one in plan.launches],
        "local_bytes": [one.local_bytes for one in plan.kernels],
        "arguments": [len(one.arguments) for one in plan.launches],
    }
    for name, amounts in used.items():
        if np.max(amounts, initial=0) > getattr(limits, name):
            raise Wrong(f"the plan needs {max(amounts)} {name}, over the limit of {getattr(limits, name)}")
    for kernel in plan.kernels if dtype != "float64" else ():
        if found := re.search(r"cl_khr_fp64|\bdouble\d*\b", kernel.source):
            raise Wrong(f"kernel {kernel.name} needs fp64: it has {found[0]}")
