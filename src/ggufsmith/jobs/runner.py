"""Takes a batch to its end: starts each job when there is room, and retries what may pass."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal, Protocol

from ggufsmith.errors import Error
from ggufsmith.jobs.budget import Budget
from ggufsmith.jobs.engine import Engine
from ggufsmith.jobs.spec import Batch, Job
from ggufsmith.jobs.survey import Survey, survey
from ggufsmith.jobs.work import Outcome, failure, read_progress

RETRY_SECONDS = (2.0, 15.0)  # before each further try
_SECONDS_BETWEEN_LOOKS = 0.25


@dataclass
class Result:
    job: Job
    status: Literal["waiting", "done", "up to date", "failed"] = "waiting"
    outcome: Outcome = field(default_factory=Outcome)
    survey: Survey | None = None
    tries: int = 0
    seconds: float = 0
    not_before: float = 0  # on the monotonic clock


class Watcher(Protocol):
    def checking(self, job: Job) -> None: ...
    def progressed(self, job: Job, stage: str, done: int, total: int) -> None: ...
    def will_retry(self, result: Result) -> None: ...
    def ended(self, result: Result) -> None: ...


def survey_all(batch: Batch, watcher: Watcher) -> list[Result]:
    """Those that fail here, or have nothing to do, have ended."""
    results = [Result(job) for job in batch.jobs]
    waiting = deque(results)
    while waiting:
        result = waiting.popleft()
        _sleep_until(result.not_before)
        watcher.checking(result.job)
        try:
            result.survey = found = survey(result.job)
        except Exception as error:
            result.tries += 1
            if _settle(result, failure(result.job, error), watcher):
                waiting.append(result)
            continue
        result.tries, result.not_before, result.outcome = 0, 0, Outcome()
        if found.finished:
            _settle(result, Outcome([found.state.outputs[x] for x in result.job.labels]), watcher)
    return results


def run_batch(batch: Batch, open_engine: Callable[[], Engine], watcher: Watcher) -> list[Result]:
    with closing(open_engine()) as engine:
        results = survey_all(batch, watcher)
        _Run(batch, results, engine, watcher).finish()
    return results


class _Run:
    def __init__(self, batch: Batch, results: list[Result], engine: Engine, watcher: Watcher):
        self._engine, self._watcher = engine, watcher
        self._waiting = deque((r, r.survey) for r in results if r.survey and r.status == "waiting")
        self._running: dict[Future[Outcome], tuple[Result, Survey, float]] = {}
        self._budget = Budget(batch, [found for _, found in self._waiting])

    def finish(self) -> None:
        while self._waiting or self._running:
            if not self._running:
                _sleep_until(self._waiting[0][0].not_before)
            while self._waiting and self._may_start(*self._waiting[0]):
                self._start(*self._waiting.popleft())
            for future in wait(self._running, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done:
                self._collect(future)
            for result, *_ in self._running.values():
                if progress := read_progress(result.job):
                    self._watcher.progressed(result.job, *progress)

    def _may_start(self, result: Result, found: Survey) -> bool:
        if time.monotonic() < result.not_before or not self._engine.has_room(found):
            return False
        return not self._running or self._budget.fits(found)

    def _start(self, result: Result, found: Survey) -> None:
        download = found.task.download
        last_user = not download or all(s.task.download != download for _, s in self._waiting)
        result.tries += 1
        try:
            self._budget.refuse_if_too_large(found)
            future = self._engine.start(found, last_user)
        except Error as error:
            self._budget.retire(found)
            _settle(result, failure(result.job, error), self._watcher)
            return
        self._budget.take(found)
        self._running[future] = result, found, time.monotonic()

    def _collect(self, future: Future[Outcome]) -> None:
        result, found, started = self._running.pop(future)
        result.seconds += time.monotonic() - started
        if error := future.exception():
            reason = Error(
                f"its worker was lost ({type(error).__name__}), perhaps for want of memory",
                "set a smaller `memory` or fewer `workers`, and run this again",
                file=result.job.source,
            )
            outcome = Outcome(error=str(reason), may_pass=True)
        else:
            outcome = future.result()
        self._budget.give_back(found, wrote=not outcome.error)
        if _settle(result, outcome, self._watcher):
            self._waiting.append((result, found))
        else:
            self._budget.retire(found)


def _settle(result: Result, outcome: Outcome, watcher: Watcher) -> bool:
    """Whether the job gets another try."""
    result.outcome = outcome
    if outcome.may_pass and result.tries <= len(RETRY_SECONDS):
        result.not_before = time.monotonic() + RETRY_SECONDS[result.tries - 1]
        watcher.will_retry(result)
        return True
    result.status = "failed" if outcome.error else "done" if outcome.changed else "up to date"
    watcher.ended(result)
    return False


def _sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:
        time.sleep(left)
