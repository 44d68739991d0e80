"""The job of `run` and `explain` when the model is a saved plan, and the choice between the two kinds."""

from __future__ import annotations

import functools
from argparse import Namespace
from typing import TYPE_CHECKING

from snaplight.cli.inputs import GivenInputs, given_bounds
from snaplight.cli.progress import Progress
from snaplight.errors import InputError
from snaplight.runtime.plan_file import is_plan_file
from snaplight.saved import SavedModel, load

if TYPE_CHECKING:
    from snaplight.cli.job import Job


def open_job(args: Namespace) -> Job | SavedJob:
    if is_plan_file(args.model):
        return SavedJob(args)
    from snaplight.cli.job import Job  # only now, as it imports TVM

    return Job(args)


class SavedJob:
    proto = None

    def __init__(self, args: Namespace) -> None:
        self._args, self._model = args, load(args.model)
        if getattr(args, "check", False):
            raise InputError(f"--check needs the ONNX file, and {args.model} is a compiled plan")
        model = self._model
        stored = {
            "target": model.target_name,
            "dtype": model.dtype,
            "accumulate": model.accumulate,
            "records": None,
        }
        for option, value in stored.items():
            if getattr(args, option, None) not in (None, value, option == "accumulate" and "float32"):
                raise InputError(f"--{option} cannot change {args.model}, which is already compiled")
            setattr(args, option, value)  # as the reports show it
        if not given_bounds(args).items() <= model.plan.sizing.bounds.items():
            raise InputError(f"--bound cannot change {args.model}, which is already compiled")
        self.given = GivenInputs(args, [port.name for port in model.plan.inputs])
        if any(
            self.given.naming.get(port.name, port.declared) != port.declared for port in model.plan.inputs
        ):
            raise InputError(f"--shape cannot rename a size of {args.model}, which is already compiled")
        self.given.ports(model.plan)  # refuses a wrong shape
        self.on_hexagon = model.hexagon is not None
        self.output_names = [port.name for port in model.plan.outputs]

    def files(self) -> list[str]:
        return [self._args.model, *self.given.files.values()]

    def compile(self, progress: Progress) -> SavedModel:
        self._model.executor.progress = functools.partial(progress, "Building")
        return self._model
