"""`snaplight explain`."""

from __future__ import annotations

from argparse import Namespace

from snaplight.cli.printing import show, show_json
from snaplight.cli.progress import progress
from snaplight.cli.saved_job import open_job
from snaplight.cli.summary import estimate_note, heading, model_record, port_line
from snaplight.graph.reports import kernel_reasons


def main(args: Namespace) -> int:
    job = open_job(args)
    with progress() as report:
        model = job.compile(report)
    if args.json:
        show_json(model_record(args, model))
        return 0
    ports = [
        *(port_line("input", port) for port in model.plan.inputs),
        *(port_line("output", port) for port in model.plan.outputs),
    ]
    show(
        heading(args, model),
        model.report(),
        estimate_note(args, model),
        "\n".join(ports),
        kernel_reasons(model.kernels + model.step_kernels),
    )
    return 0
