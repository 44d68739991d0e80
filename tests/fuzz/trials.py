"""Compiles and runs the graph or function of one recipe, and judges the result."""

import contextlib
import math
import random
import re
import traceback
from unittest import mock

import numpy as np

import snaplight as sl
from snaplight.graph import winograd
from snaplight.runtime.devices import find_device
from snaplight.runtime.opencl import OpenCLRunner
from snaplight.runtime.plan import Image
from snaplight.schedule_rules.base import Choice, Rule
from snaplight.targets import Limits, is_hexagon
from tests.fuzz.outcomes import Outcome
from tests.fuzz.subjects import FunctionSubject, GraphSubject, Wrong


def trial(recipe, devices=(None,)):
    """A device that lacks one of the model's types is left out."""
    subject = FunctionSubject(recipe) if recipe.kind == "function" else GraphSubject(recipe)
    hit = {f"kind {recipe.kind}", *(f"step {name}" for name, _ in recipe.steps)}
    try:
        with random_plans(recipe.plans), forced_winograd(recipe.winograd):
            model = subject.compiled(sl.target(recipe.chip, **recipe.limits))
        hit |= {text for one in model.kernels for text in (f"rule {one.rule}", f"scope {one.storage}")}
        hit |= {f"shapes {'cached' if model.plan.caches else 'bounded' if recipe.bounds else 'fixed'}"}
        if is_hexagon(model.target):
            runs = {"qemu": model.run}
        else:
            _check_plan(model.plan, Limits.of(model.target), recipe.precision[0])
            runs = _runs(model.plan, devices, "float16" in recipe.precision)
        hit |= {f"device {name}" for name in runs}
        is_vague = False
        for number, sizes in enumerate(recipe.sizes):
            for device, run in runs.items():
                is_vague |= subject.check(number, run, f"on {device}{f' with {sizes}' if sizes else ''}")
    except Wrong as fault:
        return Outcome("wrong", str(fault), sorted(hit), subject.source())
    except Exception as error:
        if isinstance(error, sl.ModelError) and "TVM could not compile" not in str(error):
            return Outcome("refused", str(error), details=subject.source())
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return Outcome("crashed", cause, sorted(hit), subject.source() + traceback.format_exc())
    return Outcome("vague" if is_vague else "passed", "", sorted(hit))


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


def _runs(plan, devices, needs_float16):
    def run_on(device):
        runner = OpenCLRunner(plan, device.id, poison=True)
        return lambda feeds: runner.run(list(feeds.values()))

    return {one.id: run_on(one) for one in map(find_device, devices) if one.fp16 or not needs_float16}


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
