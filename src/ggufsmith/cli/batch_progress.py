"""A running batch on standard error: live bars on a terminal, and plain lines in a log."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from ggufsmith.cli.output import print_notice
from ggufsmith.jobs.runner import JobRun, Watcher
from ggufsmith.jobs.spec import Job

_MOST_SILENT_SECONDS = 300  # in a log


class Log(Watcher):
    def __init__(self, count: int, quiet: bool) -> None:
        self._count, self._quiet, self._ended = count, quiet, 0
        self._phases: dict[Path, str] = {}
        self._left, self._last_line = "", time.monotonic()

    def estimated(self, seconds_left: float) -> None:
        self._left = f"about {_duration(seconds_left)} left"

    def progressed(self, job: Job, phase: str, done: int, total: int) -> None:
        is_due = time.monotonic() > self._last_line + _MOST_SILENT_SECONDS
        if is_due or phase != self._phases.get(job.folder):
            self._phases[job.folder] = phase
            self._say(_title(job, phase) + self._time_left())

    def will_retry(self, run: JobRun) -> None:
        self._say(f"{run.job.name}: will try again after: {run.outcome.error}")

    def ended(self, run: JobRun) -> None:
        self._ended += 1
        for warning in run.outcome.warnings:
            self._say(f"warning: {warning}")
        reason = f": {run.outcome.error}" if run.outcome.error else self._time_left()
        self._say(f"[{self._ended}/{self._count}] {run.job.name}: {run.status}{reason}")

    def _time_left(self) -> str:
        return f" ({self._left} in all)" if self._left and self._ended < self._count else ""

    def _say(self, line: str) -> None:
        self._last_line = time.monotonic()
        if not self._quiet:
            print_notice(line)


class Bars(Log):
    """Lines that are printed meanwhile appear above the bars."""

    def __init__(self, count: int, quiet: bool, bars: Progress) -> None:
        super().__init__(count, quiet)
        self._bars, self._all = bars, bars.add_task("All models", total=count)
        self._tasks: dict[Path, TaskID] = {}

    def checking(self, job: Job) -> None:
        self._bars.update(self._all, description=_title(job, "Checking"))

    def progressed(self, job: Job, phase: str, done: int, total: int) -> None:
        if job.folder not in self._tasks:
            self._tasks[job.folder] = self._bars.add_task("")
        self._bars.update(self._all, description="All models" + (self._left and f": {self._left}"))
        title = _title(job, phase)
        self._bars.update(self._tasks[job.folder], description=title, completed=done, total=total)

    def ended(self, run: JobRun) -> None:
        if run.job.folder in self._tasks:
            self._bars.remove_task(self._tasks.pop(run.job.folder))
        self._bars.advance(self._all)
        super().ended(run)


@contextmanager
def watching(count: int, quiet: bool) -> Iterator[Log]:
    # The Hub client's bars would run through ours. It has yet to be imported.
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if not sys.stderr.isatty():
        yield Log(count, quiet)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    console = Console(stderr=True, markup=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        yield Bars(count, quiet, bars)


def _duration(seconds: float) -> str:
    if seconds < 55:
        return f"{max(5, 5 * round(seconds / 5))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _title(job: Job, phase: str) -> str:
    return f"{job.name}: {phase[:1].lower()}{phase[1:]}"
