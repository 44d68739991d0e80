"""Runs trials in a process of their own, so that a crash or a hang is only another outcome."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from tests.fuzz.outcomes import Outcome
from tests.fuzz.recipes import Recipe

PATIENCE = 600  # seconds for one graph
GRACE = 10  # seconds for a process to end
LIFETIME = 200  # graphs, since drivers keep what they built


class Worker:
    def __init__(self, devices=(None,)):
        self._devices, self._process = list(devices), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def trial(self, recipe):
        """Whatever is printed makes it a failure, since that is how Oclgrind reports races."""
        if not self._process:
            self._start()
        start = self._log.seek(0, os.SEEK_END)
        print(json.dumps(asdict(recipe)), file=self._process.stdin, flush=True)
        is_ready = select.select([self._process.stdout], [], [], PATIENCE)[0]
        answer = self._process.stdout.readline() if is_ready else ""
        self._log.seek(start)
        printed, self._left = self._log.read().decode(errors="replace").strip(), self._left - 1
        status = self._stop() if not answer or not self._left else None
        if not answer:
            return Outcome(
                "crashed", f"the process ended with {status}" if is_ready else "it hung", [], printed
            )
        outcome = Outcome(**json.loads(answer))
        if printed and not outcome.is_failure:
            return Outcome("wrong", f"it printed: {printed.splitlines()[0]}", outcome.hit, printed[:4000])
        return outcome

    def _start(self):
        self._log, self._left = tempfile.TemporaryFile("a+b"), LIFETIME  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-m", __spec__.name, json.dumps(self._devices)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OCLGRIND_DATA_RACES": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def _stop(self):
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=GRACE)  # it ends when its input does
            process.kill()
            process.wait()
            self._log.close()
            return process.returncode


def serve(devices):
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from tests.fuzz.trials import trial  # only this process loads the compiler

    for line in sys.stdin:
        print(json.dumps(asdict(trial(Recipe(**json.loads(line)), devices))), file=answers, flush=True)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
