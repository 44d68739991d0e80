"""What `run`, `explain` and `compile` share: a model with its options, checked before the long compile."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import snaplight as sl
from snaplight.cli.inputs import GivenInputs, given_bounds
from snaplight.cli.progress import Progress
from snaplight.device_target import target_for, target_name
from snaplight.errors import InputError
from snaplight.graph.onnx_import import external_files, onnx_inputs, read_onnx
from snaplight.graph.shapes import at_sizes
from snaplight.runtime.plan_file import is_plan_file
from snaplight.runtime.sizing import Sizing
from snaplight.targets import is_hexagon


class Job:
    def __init__(self, args: Namespace) -> None:
        self._args = args
        if is_plan_file(args.model):
            raise InputError(f"{args.command} needs the ONNX file, and {args.model} is a compiled plan")
        device = getattr(args, "device", None)
        self.target = target_for(args.target, device)
        args.target = args.target or target_name(device)  # as the reports show it
        self.proto = read_onnx(args.model)
        self.on_hexagon = is_hexagon(self.target)
        declared, self.bounds = onnx_inputs(self.proto), given_bounds(args)
        self.given = GivenInputs(args, declared)
        self.shapes = self.given.shapes(declared, self.bounds)
        sizes = self.given.sizes(self.shapes, Sizing.of_any_model(self.bounds))
        if self.on_hexagon:  # which is compiled for one set of sizes
            self.shapes, self.bounds = at_sizes(self.shapes, sizes), {}

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.proto.graph.output]

    def files(self) -> Iterator[str | Path]:
        """Every file that the job reads."""
        yield self._args.model
        yield from self.given.files.values()
        if self._args.records:
            yield self._args.records
        yield from external_files(self._args.model)

    def compile(self, progress: Progress) -> sl.Model:
        return sl.compile(
            self.proto,
            self.target,
            self._args.dtype,
            self._args.accumulate,
            shapes=self.shapes,
            bounds=self.bounds,
            records=self._args.records,
            progress=progress,
        )
