"""A running batch on standard error: live bars on a terminal, and plain lines in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.utils import disable_progress_bars
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from ggufsmith.jobs.runner import Result
from ggufsmith.jobs.spec import Job


class Log:
    def __init__(self, count: int, quiet: bool) -> None:
        self._count, self._quiet, self._ended = count, quiet, 0
        self._stages: dict[str, str] = {}

    def progressed(self, job: Job, stage: str, done: int, total: int) -> None:
        if stage not in ("", "Checking", self._stages.get(str(job.folder))):
            self._stages[str(job.folder)] = stage
            self._say(f"{job.name}: {stage.lower()}")

    def will_retry(self, result: Result) -> None:
        self._say(f"{result.job.name}: will try again after: {result.outcome.error}")

    def ended(self, result: Result) -> None:
        self._ended += 1
        for warning in result.outcome.warnings:
            self._say(f"warning: {warning}")
        reason = f": {result.outcome.error}" if result.outcome.error else ""
        self._say(f"[{self._ended}/{self._count}] {result.job.name}: {result.status}{reason}")

    def _say(self, line: str) -> None:
        if not self._quiet:
            print(line, file=sys.stderr, flush=True)


class Bars(Log):
    """Lines that are printed meanwhile appear above the bars."""

    def __init__(self, count: int, quiet: bool, bars: Progress) -> None:
        super().__init__(count, quiet)
        self._bars, self._all = bars, bars.add_task("All models", total=count)
        self._tasks: dict[str, TaskID] = {}

    def progressed(self, job: Job, stage: str, done: int, total: int) -> None:
        key, title = str(job.folder), f"{job.name}: {stage.lower()}"
        if not stage:
            if key in self._tasks:
                self._bars.remove_task(self._tasks.pop(key))
            return
        if key not in self._tasks:
            self._tasks[key] = self._bars.add_task(title)
        self._bars.update(self._tasks[key], description=title, completed=done, total=total)

    def ended(self, result: Result) -> None:
        self.progressed(result.job, "", 0, 0)
        self._bars.advance(self._all)
        super().ended(result)


@contextmanager
def watching(count: int, quiet: bool) -> Iterator[Log]:
    disable_progress_bars()  # the Hub client's would run through ours
    if not sys.stderr.isatty():
        yield Log(count, quiet)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    console = Console(stderr=True, markup=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        yield Bars(count, quiet, bars)
