"""`snaplight tune`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict

import snaplight as sl
from snaplight.cli.job import Job
from snaplight.cli.printing import printable, show, show_json
from snaplight.cli.progress import progress


def main(args: Namespace) -> int:
    job = Job(args)
    with progress() as report:
        tuning = sl.tune(
            job.proto,
            job.target,
            args.dtype,
            args.accumulate,
            records=args.records,
            trials=args.trials,
            seconds=args.seconds,
            timeout=args.timeout,
            shapes=job.shapes,
            bounds=job.bounds,
            device=args.device,
            progress=report,
        )
    if args.json:
        show_json({"model": args.model, "dtype": args.dtype, "accumulate": args.accumulate} | asdict(tuning))
    else:
        show("\n".join(map(printable, tuning.report().split("\n"))))
    return 0
