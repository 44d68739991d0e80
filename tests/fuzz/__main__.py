"""Compares random graphs with onnxruntime, and random functions with numpy. Each seed is one of them."""

import argparse
import json
import random
import sys
from dataclasses import replace
from pathlib import Path

from tests.fuzz.campaigns import Tally, save, shrunk
from tests.fuzz.recipes import TARGETS, Recipe, recipe_of
from tests.fuzz.steps import KINDS
from tests.fuzz.workers import Worker


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: both")
    parser.add_argument("--count", type=int, default=500, help="graphs for each target (default: 500)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first; default: any")
    parser.add_argument("--kind", choices=[*KINDS, "function"], action="append", help="default: all")
    parser.add_argument("--device", action="append", help="an OpenCL device; several must all be right")
    parser.add_argument("--largest", type=int, default=sys.maxsize, help="extent; Oclgrind wants about 20")
    parser.add_argument(
        "--shrinks", type=int, default=30, help="tries at simplifying a failure (default: 30)"
    )
    parser.add_argument("--failures", type=Path, default=Path("build/fuzz"), help="where they are saved")
    parser.add_argument("--replay", type=Path, metavar="RECIPE", help="try only this saved recipe.json")
    options = parser.parse_args(arguments)
    with Worker(options.device or [None]) as worker:
        if options.replay:
            outcome = worker.trial(Recipe(**json.loads(options.replay.read_text())))
            print(outcome.verdict, outcome.cause, outcome.details, sep="\n")
            return int(outcome.is_failure)
        return int(sum(_campaign(worker, target, options) for target in options.target or TARGETS) > 0)


def _campaign(worker, target, options):
    tally, seed = Tally(), options.seed
    try:
        for seed in range(options.seed, options.seed + options.count):
            recipe = recipe_of(target, seed, options.kind)
            recipe = replace(recipe, largest=min(recipe.largest, options.largest))
            tally.add(outcome := worker.trial(recipe))
            if outcome.is_failure:
                recipe, outcome = shrunk(worker.trial, recipe, outcome, options.shrinks)
            if outcome.is_failure or outcome.verdict == "refused":
                save(folder := options.failures / f"{target}-{seed}", recipe, outcome)
                print(f"{folder}: {outcome.verdict}: {outcome.cause}", flush=True)
    finally:
        print(f"{target}, seeds {options.seed} to {seed}: {tally}", flush=True)
    return tally.failures


if __name__ == "__main__":
    sys.exit(main())
