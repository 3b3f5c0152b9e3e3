"""`batch`, for Python and for the command."""

from collections.abc import Mapping
from typing import Any

from ggufsmith.errors import warn
from ggufsmith.files import StrPath
from ggufsmith.inputs import tracking_inputs
from ggufsmith.jobs.cluster import RayCluster
from ggufsmith.jobs.local import LocalPool
from ggufsmith.jobs.report import check_report_place, forecast, report, write_report
from ggufsmith.jobs.runner import Executor, JobRun, Watcher, run_batch, survey_all
from ggufsmith.jobs.spec import BatchSpec, Job, read_batch
from ggufsmith.progress import Progress, unwatched


@tracking_inputs()
def batch(
    jobs: StrPath | Mapping[str, Any],
    *,
    dry_run: bool = False,
    force: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Run a job file, or a dict with its keys, and return what `ggufsmith batch --json` prints.

    A fault in the job raises `Error`. A model that fails stops no other, and has its reason in the
    report. `progress` is called with "NAME: phase", how much of that is done, and its total.
    """
    spec, watcher = read_batch(jobs, force), _Callback(progress or unwatched)
    check_report_place(spec)
    if dry_run:
        return forecast(spec, survey_all(spec, watcher))
    summary = report(run_all(spec, ray, watcher))
    write_report(spec, summary)
    return summary


def run_all(spec: BatchSpec, ray: str | None, watcher: Watcher) -> list[JobRun]:
    def executor() -> Executor:
        return LocalPool(spec.workers) if ray is None else RayCluster(ray, spec.jobs, spec.workers)

    return run_batch(spec, executor, watcher)


class _Callback(Watcher):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def checking(self, job: Job) -> None:
        self.progressed(job, "Checking", 0, 1)

    def progressed(self, job: Job, phase: str, done: int, total: int) -> None:
        self._progress(f"{job.name}: {phase}", done, total)

    def ended(self, run: JobRun) -> None:
        for warning in run.outcome.warnings:
            warn(warning)
