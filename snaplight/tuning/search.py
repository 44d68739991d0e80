"""Spends a budget of trials on a model's kernels, with a thread and a worker for each device."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from snaplight.errors import DeviceError
from snaplight.records import Data, Record, canonical
from snaplight.tuning.history import History, blank_record
from snaplight.tuning.kernels import Kernel
from snaplight.tuning.log import Log
from snaplight.tuning.measurers import Identity, Measurer
from snaplight.tuning.trials import Trials
from snaplight.tuning.worker import START_SECONDS, DeviceFailed, Failed, Worker

Busy = dict[str, set[str]]  # by kernel, the plans that are being measured
PATIENCE = 4  # timeouts, for a plan that is known to be good: its server may be waiting out a hang


@dataclass
class Search:
    kernels: Sequence[Kernel]
    log: Log
    trials: int  # for each kind of device, counting those on file
    deadline: float
    timeout: float
    progress: Callable[[str, int, int], None] | None
    blanks: dict[Identity, list[Record]] = field(default_factory=dict)
    added: list[Record] = field(default_factory=list)
    _busy: dict[Identity, Busy] = field(default_factory=lambda: defaultdict(lambda: defaultdict(set)))
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def run(self, measurers: Sequence[Measurer]) -> list[str]:
        """Returns why devices dropped out. Only the loss of all of them is an error."""
        workers = [Worker(Trials(measurer)) for measurer in measurers]
        losses = []
        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                for done in as_completed([threads.submit(self._work, worker) for worker in workers]):
                    try:
                        done.result()
                    except DeviceError as error:
                        losses.append(error)
            finally:
                for worker in workers:
                    worker.close()
        if len(losses) == len(workers):
            raise losses[0]
        return list(map(str, losses))

    def histories(self, identity: Identity) -> list[History]:
        records = self.log.read()
        return [History.of(*pair, records) for pair in zip(self.kernels, self.blanks[identity], strict=True)]

    def _work(self, worker: Worker) -> None:
        try:
            identity = worker.call("identify", timeout=START_SECONDS)
        except Failed as error:
            raise DeviceError(f"the device could not be opened: {error}") from error
        with self._lock:
            self.blanks[identity] = [blank_record(kernel, identity) for kernel in self.kernels]
            self._retire_stale(identity)
        while time.monotonic() < self.deadline:
            with self._next(identity) as chosen:
                if chosen is None:
                    break
                self._try(worker, *chosen)
        worker.close()  # another device's worker may be waiting for its server

    def _retire_stale(self, identity: Identity) -> None:
        """A winner that the rule no longer allows would keep every later one from being applied."""
        while stale := [
            one.best for one in self.histories(identity) if one.kernel.plan(one.best.plan) is None
        ]:
            for record in stale:
                self.log.add(
                    replace(record, cost=None, relative=None, failure="it is no longer a valid plan")
                )

    @contextmanager
    def _next(self, identity: Identity) -> Iterator[tuple[History, Data] | None]:
        """A trial that no other thread or tuner is at."""
        busy, theirs = self._busy[identity], set[tuple[str, str]]()
        with ExitStack() as held:
            with self._lock:
                while chosen := self._choose(identity, theirs):
                    history, settings = chosen
                    trial = history.kernel.key, canonical(settings)
                    with ExitStack() as claim:
                        if not claim.enter_context(self.log.claim(canonical(identity.device, *trial))):
                            theirs.add(trial)
                        # Another tuner may have finished it between the reading and the claim.
                        elif not self._is_recorded(history, trial[1]):
                            held.enter_context(claim.pop_all())
                            busy[trial[0]].add(trial[1])
                            held.callback(self._release, busy[trial[0]], trial[1])
                            break
            yield chosen

    def _is_recorded(self, history: History, plan_key: str) -> bool:
        now = History.of(history.kernel, history.blank, self.log.read())
        return any(record.plan_key == plan_key for record in now.records[len(history.records) :])

    def _release(self, busy: set[str], plan_key: str) -> None:
        with self._lock:
            busy.remove(plan_key)

    def _choose(self, identity: Identity, theirs: set[tuple[str, str]]) -> tuple[History, Data] | None:
        """Each default plan first. Then kernels get trials in proportion to their share of the cost."""
        histories = self.histories(identity)
        busy = {
            kernel.key: self._busy[identity][kernel.key] | {plan for key, plan in theirs if key == kernel.key}
            for kernel in self.kernels
        }
        for done, history in enumerate(histories):
            is_known = any(record.plan_key == history.blank.plan_key for record in history.records)
            if not is_known and history.blank.plan_key not in busy[history.kernel.key]:
                self._report("Measuring default plans", done, len(histories))
                return history, history.blank.plan
        spent = {one.kernel.key: len(one.tried(busy[one.kernel.key])) for one in histories}
        self._report("Tuning", min(self.trials, sum(len(one.tried()) for one in histories)), self.trials)
        if sum(spent.values()) < self.trials:
            for history in sorted(
                histories, key=lambda h: -h.kernel.calls * h.cost / (spent[h.kernel.key] + 1)
            ):
                for settings in history.untried(busy[history.kernel.key]):
                    return history, settings
        return None

    def _try(self, worker: Worker, history: History, settings: Data, may_retry: bool = True) -> None:
        kernel, best, blank = history.kernel, history.best, history.blank
        try:
            if settings == best.plan:
                cost, ratio = self._measure_default(worker, kernel)
            else:
                cost, ratio = worker.call("measure", kernel, settings, best.plan, timeout=self.timeout)
            record = replace(
                blank, plan=settings, cost=_round(cost), relative=_round(ratio * (best.relative or 1))
            )
        except Failed as error:
            culprit, failure = self._blame(worker, history) or (settings, error)
            if may_retry and failure is error and isinstance(error, DeviceFailed):
                self._try(worker, history, settings, may_retry=False)  # a failure on file is for good
                return
            record = replace(blank, plan=culprit, relative=None, failure=str(failure))
        with self._lock:
            self.log.add(record)
            self.added.append(record)

    def _blame(self, worker: Worker, history: History) -> tuple[Data, Failed] | None:
        """Before a plan is blamed: whether the fault is the device's, which raises, or the best plan's."""
        worker.restart()  # its driver may be in any state
        self._measure_default(worker, history.kernel)
        if (best := history.best.plan) != history.blank.plan:
            try:
                worker.call("measure", history.kernel, best, None, timeout=PATIENCE * self.timeout)
            except Failed as error:
                worker.restart()
                return best, error
        return None

    def _measure_default(self, worker: Worker, kernel: Kernel) -> tuple[float, float]:
        try:
            return worker.call("measure", kernel, kernel.space[0], None, timeout=PATIENCE * self.timeout)
        except Failed as error:
            worker.close()
            raise DeviceError(
                f"the default plan of {kernel.call.name} failed ({error}); "
                f"the finished trials are in {self.log.path}, and the same command resumes"
            ) from error

    def _report(self, step: str, done: int, total: int) -> None:
        if self.progress:
            self.progress(step, done, total)


def _round(value: float) -> float:
    return float(f"{value:.9g}")
