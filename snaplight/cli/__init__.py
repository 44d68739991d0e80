"""The `snaplight` command: starts a subcommand, and turns its failures into a line and a status."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

from snaplight.cli.arguments import parser
from snaplight.cli.interrupts import interruptible
from snaplight.cli.printing import complain
from snaplight.errors import SnaplightError

REFUSED = 2  # a failed --check is 1
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with interruptible():
            status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes again as it exits, and would report that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except MemoryError as error:
        complain(f"out of memory: {error}".removesuffix(": "))
    except (SnaplightError, OSError) as error:
        complain(str(error))
    return REFUSED


def _dispatch(argv: Sequence[str] | None) -> int:
    try:
        args = parser().parse_args(argv)
    except SystemExit:  # after --help or --version
        return 0
    # Loaded only now, so that a command pays for no other's imports.
    return importlib.import_module(f"snaplight.cli.{args.command}").main(args)
