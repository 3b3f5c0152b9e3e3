"""Takes a batch to its end: starts each job when there is room, and retries what may pass."""

import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from ggufsmith.errors import Error
from ggufsmith.inputs import protect, tracking_inputs
from ggufsmith.jobs.budget import Budget
from ggufsmith.jobs.hub_repo import forget_account
from ggufsmith.jobs.publish import PAGES
from ggufsmith.jobs.spec import BatchSpec, Job
from ggufsmith.jobs.survey import Survey, survey
from ggufsmith.jobs.time_left import TimeLeft
from ggufsmith.jobs.work import Outcome, failure, read_progress
from ggufsmith.outputs import refuse_to_overwrite

RETRY_SECONDS = (2.0, 15.0)  # before each further try
_SECONDS_BETWEEN_LOOKS = 0.25


@dataclass
class JobRun:
    job: Job
    status: Literal["waiting", "done", "up to date", "failed"] = "waiting"
    outcome: Outcome = field(default_factory=Outcome)
    survey: Survey | None = None
    tries: int = 0
    seconds: float = 0
    not_before: float = 0  # on the monotonic clock


class Executor(Protocol):
    """What runs the work: a local pool, or a Ray cluster."""

    def has_room(self, survey: Survey) -> bool:
        """Whether this job should start now, beside those that are running."""

    def start(self, survey: Survey, last_user: bool) -> Future[Outcome]:
        """The future raises if its worker is lost."""

    def close(self) -> None:
        """Stops whatever still runs."""


class Watcher:
    """Is told what happens. This one keeps quiet."""

    def checking(self, job: Job) -> None: ...
    def progressed(self, job: Job, phase: str, done: int, total: int) -> None: ...
    def estimated(self, seconds_left: float) -> None: ...
    def will_retry(self, run: JobRun) -> None: ...
    def ended(self, run: JobRun) -> None: ...


@tracking_inputs()
def survey_all(batch: BatchSpec, watcher: Watcher) -> list[JobRun]:
    """Those that fail here, or have nothing to do, have ended."""
    runs = [JobRun(job) for job in batch.jobs]
    protect(Path(name) for job in batch.jobs for name in job.local_inputs)
    waiting = deque(runs)
    forget_account()  # a token's rights may have changed since an earlier batch
    while waiting:
        run = waiting.popleft()
        _sleep_until(run.not_before)
        watcher.checking(run.job)
        try:
            run.survey = found = survey(run.job)
        except Exception as error:
            run.tries += 1
            if _settle(run, failure(run.job, error), watcher):
                waiting.append(run)
            continue
        run.tries, run.not_before, run.outcome = 0, 0, Outcome()
        if found.finished:
            _settle(run, Outcome([found.state.outputs[x] for x in run.job.labels]), watcher)
    for run in runs:  # only now are the inputs of all the jobs known
        if run.survey and run.status == "waiting":
            try:
                pages = (run.job.folder / name for name in PAGES)
                for path in (*run.survey.planned, *run.survey.droppable, *pages):
                    refuse_to_overwrite(path, force=True)
            except Error as error:
                run.survey = None
                _settle(run, failure(run.job, error), watcher)
    return runs


def run_batch(
    batch: BatchSpec, open_executor: Callable[[], Executor], watcher: Watcher
) -> list[JobRun]:
    with closing(open_executor()) as executor:
        runs = survey_all(batch, watcher)
        _Scheduler(batch, runs, executor, watcher).finish()
    return runs


class _Scheduler:
    def __init__(self, batch: BatchSpec, runs: list[JobRun], executor: Executor, watcher: Watcher):
        self._executor, self._watcher = executor, watcher
        waiting = ((r, r.survey) for r in runs if r.survey and r.status == "waiting")
        # What an earlier run left to upload goes first, which makes room for the rest.
        self._waiting = deque(sorted(waiting, key=lambda each: not each[1].droppable))
        self._awaited = Counter(found.order.download for _, found in self._waiting)
        self._running: dict[Future[Outcome], tuple[JobRun, Survey, float]] = {}
        self._budget = Budget(batch, [found for _, found in self._waiting])
        self._time_left = TimeLeft(time.monotonic())
        for run, found in self._waiting:
            self._time_left.expect(run.job.folder, found.amounts)

    def finish(self) -> None:
        while self._waiting or self._running:
            if not self._running:
                _sleep_until(self._waiting[0][0].not_before)
            while self._waiting and self._may_start(*self._waiting[0]):
                self._start(*self._waiting.popleft())
            done, _ = wait(self._running, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)
            for future in [each for each in self._running if each in done]:  # as they started
                self._collect(future)
            self._report_progress()

    def _report_progress(self) -> None:
        now = time.monotonic()
        jobs = (run.job for run, *_ in self._running.values())
        reports = [(job, progress) for job in jobs if (progress := read_progress(job))]
        for job, progress in reports:
            self._time_left.progressed(job.folder, *progress, now)
        self._report_time_left()
        for job, progress in reports:
            self._watcher.progressed(job, *progress)

    def _report_time_left(self) -> None:
        if (seconds := self._time_left.seconds(time.monotonic())) is not None:
            self._watcher.estimated(seconds)

    def _may_start(self, run: JobRun, found: Survey) -> bool:
        if time.monotonic() < run.not_before or not self._executor.has_room(found):
            return False
        return not self._running or self._budget.fits(found)

    def _start(self, run: JobRun, found: Survey) -> None:
        download = found.order.download
        self._awaited[download] -= 1
        last_user = not download or not self._awaited[download]
        run.tries += 1
        self._time_left.started(run.job.folder, time.monotonic())
        try:
            self._budget.refuse_if_too_large(found)
            future = self._executor.start(found, last_user)
        except Error as error:
            self._budget.retire(found)
            self._time_left.ended(run.job.folder, False, time.monotonic())
            _settle(run, failure(run.job, error), self._watcher)
            return
        self._budget.take(found)
        self._running[future] = run, found, time.monotonic()

    def _collect(self, future: Future[Outcome]) -> None:
        run, found, started = self._running.pop(future)
        run.seconds += time.monotonic() - started
        if error := future.exception():
            cause = f"its worker was lost ({type(error).__name__}), perhaps for want of memory"
            way_out = "set a smaller `memory` or fewer `workers`, and run this again"
            reason = Error(cause, way_out, file=run.job.source)
            outcome = Outcome(error=str(reason), may_pass=True)
        else:
            outcome = future.result()
        self._budget.give_back(found, wrote=not outcome.error)
        self._time_left.ended(run.job.folder, not outcome.error, time.monotonic())
        self._report_time_left()
        if _settle(run, outcome, self._watcher):
            self._time_left.expect(run.job.folder, found.amounts)
            # One that is to drop its outputs may hold them now, so no other gets ahead of it.
            self._waiting.insert(0 if run.job.drop_outputs else len(self._waiting), (run, found))
            self._awaited[found.order.download] += 1
        else:
            self._budget.retire(found)


def _settle(run: JobRun, outcome: Outcome, watcher: Watcher) -> bool:
    """Whether the job gets another try."""
    run.outcome = outcome
    if outcome.may_pass and run.tries <= len(RETRY_SECONDS):
        run.not_before = time.monotonic() + RETRY_SECONDS[run.tries - 1]
        watcher.will_retry(run)
        return True
    run.status = "failed" if outcome.error else "done" if outcome.changed else "up to date"
    watcher.ended(run)
    return False


def _sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:
        time.sleep(left)
