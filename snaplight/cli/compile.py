"""`snaplight compile`."""

from __future__ import annotations

from argparse import Namespace

from snaplight.cli.job import Job
from snaplight.cli.outputs import check_destination
from snaplight.cli.printing import printable, show, show_json
from snaplight.cli.progress import progress
from snaplight.cli.summary import heading, model_record
from snaplight.graph.exporting import check_exportable


def main(args: Namespace) -> int:
    job = Job(args)
    check_exportable(job.target)
    check_destination(args.output, (), job.files())
    with progress() as report:
        model = job.compile(report)
        model.export(args.output)
    if args.json:
        show_json(model_record(args, model) | {"output_file": args.output})
    else:
        show(
            heading(args, model),
            f"Wrote {printable(args.output)}, for TVM's Hexagon runtime. It was not run.",
        )
    return 0
