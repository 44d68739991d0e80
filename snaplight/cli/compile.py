"""`snaplight compile`."""

from __future__ import annotations

from argparse import Namespace

from tvm.target import Target

from snaplight.cli.job import Job
from snaplight.cli.outputs import check_destination
from snaplight.cli.printing import printable, show, show_json
from snaplight.cli.progress import progress
from snaplight.cli.summary import heading, model_record
from snaplight.graph.exporting import check_exportable
from snaplight.graph.hosts import export_target, is_android
from snaplight.runtime.plan_file import SUFFIX
from snaplight.targets import is_hexagon


def main(args: Namespace) -> int:
    job = Job(args)
    target = export_target(job.target, args.host, args.output)
    if not args.output.endswith(SUFFIX):
        check_exportable(target)
    check_destination(args.output, (), job.files())
    with progress() as report:
        model = job.compile(report)
        model.export(args.output, args.host)
    if args.json:
        show_json(model_record(args, model) | {"output_file": args.output})
    else:
        show(
            heading(args, model),
            f"Wrote {printable(args.output)}, for {_reader(args.output, target)}. It was not run.",
        )
    return 0


def _reader(path: str, target: Target) -> str:
    if path.endswith(SUFFIX):
        return "`snaplight run`"
    if is_hexagon(target):
        return "TVM's Hexagon runtime"
    return f"TVM's runtime on {'Android' if is_android(target) else 'this machine (see --host)'}"
