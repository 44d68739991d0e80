"""`snaplight run`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from snaplight.cli.comparison import Comparison, compare
from snaplight.cli.devices import device_record
from snaplight.cli.outputs import check_destination, save_arrays
from snaplight.cli.printing import complain, counted, printable, show, show_json
from snaplight.cli.progress import progress
from snaplight.cli.reference import load_onnxruntime, reference_outputs, tolerance
from snaplight.cli.saved_job import open_job
from snaplight.cli.steps import output_steps
from snaplight.cli.summary import estimate_note, heading, model_record, port_line, route_record
from snaplight.errors import InputError
from snaplight.graph.reports import KernelReport, kernel_table
from snaplight.runtime.checks import check_plan
from snaplight.runtime.devices import Device
from snaplight.runtime.hexagon import emulator
from snaplight.runtime.plan import LaunchPlan
from snaplight.runtime.runners import device_of

if TYPE_CHECKING:  # a saved plan runs without TVM
    from snaplight.cli.summary import Model


@dataclass(frozen=True)
class Outcome:
    model: Model
    plan: LaunchPlan  # fixed at the sizes of this run
    kernels: Sequence[KernelReport]  # of its launches
    device: Device | None  # None is the Hexagon emulator
    input_files: dict[str, str]  # the other inputs were random
    microseconds: list[float] | None  # of each launch, with --repeat
    comparisons: dict[str, Comparison]  # by output, with --check
    tolerance: float

    @property
    def mismatches(self) -> list[str]:
        return [name for name, comparison in self.comparisons.items() if not comparison.passed]


def main(args: Namespace) -> int:
    outcome = _execute(args)
    if args.json:
        show_json(_record(args, outcome))
    else:
        show(*_paragraphs(args, outcome))
    if outcome.mismatches:
        complain(f"the check against onnxruntime failed for {', '.join(map(repr, outcome.mismatches))}")
    return 1 if outcome.mismatches else 0


def _execute(args: Namespace) -> Outcome:
    job = open_job(args)
    device = _device(args, job.on_hexagon)
    if args.output is not None:
        check_destination(args.output, job.output_names, job.files())
    if args.check:
        load_onnxruntime()  # its absence should not cost a compile
    with progress() as report:
        model = job.compile(report)
        if device:
            check_plan(model.plan, device)  # before random inputs fill the host's memory
        inputs = job.given.arrays(model.plan)
        outputs = model.run(inputs, args.device)
        microseconds = model.profile(inputs, args.repeat, args.device) if args.repeat else None
    if args.output is not None:
        save_arrays(args.output, dict(zip(job.output_names, outputs, strict=True)))
    allowed, comparisons = 0.0, {}
    if args.check and job.proto:
        allowed = tolerance(job.proto, args.dtype, args.accumulate)
        triples = zip(job.output_names, outputs, reference_outputs(args.model, inputs), strict=True)
        steps = output_steps(job.proto)
        comparisons = {
            name: compare(actual, expected, allowed, steps.get(name)) for name, actual, expected in triples
        }
    sizes = model.plan.sizes_of([array.shape for array in inputs.values()])
    kernels = model.kernels if model.plan.route(sizes) is model.plan else model.step_kernels
    return Outcome(
        model, model.plan.at(sizes), kernels, device, job.given.files, microseconds, comparisons, allowed
    )


def _device(args: Namespace, on_hexagon: bool) -> Device | None:
    if not on_hexagon:
        return device_of(args.device)
    if args.repeat:
        raise InputError("--repeat times kernels, and the Hexagon emulator has no clock")
    emulator.check_device(args.device)
    return None


def _paragraphs(args: Namespace, outcome: Outcome) -> list[str]:
    model, device, times = outcome.model, outcome.device, outcome.microseconds
    lines = [f"Ran on {device.id} ({device.name})." if device else f"Ran in {emulator.DEVICE}."]
    for port in outcome.plan.inputs:
        file = outcome.input_files.get(port.name)
        lines.append(f"{port_line('input', port)}, {f'from {printable(file)}' if file else 'seeded random'}")
    for port in outcome.plan.outputs:
        lines.append(port_line("output", port))
        if comparison := outcome.comparisons.get(port.name):
            lines[-1] += f", {comparison.detail}: {'ok' if comparison.passed else 'FAILED'}"
    if args.output is not None:
        lines.append(f"Saved to {printable(args.output)}.")
    if args.check:
        verdict = "Does not match" if outcome.mismatches else "Matches"
        lines.append(f"{verdict} onnxruntime within {outcome.tolerance:.0e}.")
    if device and times is not None:
        table, note = kernel_table(outcome.kernels, times), _timing_note(device, times, args.repeat)
    else:
        table, note = model.report(), estimate_note(args, model)
    return [heading(args, model), table, note, "\n".join(lines)]


def _timing_note(device: Device, microseconds: list[float], repeat: int) -> str:
    runs = counted(repeat, "run")
    note = f"device us is the median of {runs} on {device.id}: {sum(microseconds):.0f} us in all."
    if "adreno" in device.name.lower():
        return note
    return f"{note}\nThat device is not an Adreno, and its times say nothing about one."


def _record(args: Namespace, outcome: Outcome) -> dict[str, Any]:
    record = model_record(args, outcome.model) | route_record(outcome.plan, outcome.kernels)
    for port in record["inputs"]:
        port["file"] = outcome.input_files.get(port["name"])
        port["random"] = port["file"] is None
    device = device_record(outcome.device) if outcome.device else {"id": emulator.DEVICE, "kind": "emulator"}
    record |= {"device": device, "output_file": args.output}
    if outcome.microseconds is not None:
        for kernel, time in zip(record["kernels"], outcome.microseconds, strict=True):
            kernel["device_microseconds"] = time
        record["timing"] = {"repeat": args.repeat, "device_microseconds": sum(outcome.microseconds)}
    if args.check:
        record["check"] = {
            "passed": not outcome.mismatches,
            "tolerance": outcome.tolerance,
            "outputs": [{"name": name, **asdict(one)} for name, one in outcome.comparisons.items()],
        }
    return record
