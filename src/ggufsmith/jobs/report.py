"""What a run did, for OUTPUT/report.json, and what one would do."""

from contextlib import suppress
from typing import Any

from ggufsmith.errors import Error
from ggufsmith.files import json_text, read_json
from ggufsmith.inputs import untracked
from ggufsmith.jobs.budget import rehearse
from ggufsmith.jobs.local import default_workers
from ggufsmith.jobs.names import REPORT
from ggufsmith.jobs.runner import JobRun
from ggufsmith.jobs.spec import BatchSpec
from ggufsmith.outputs import atomic_write, refuse_to_overwrite

FORMAT, VERSION = "ggufsmith batch report", 1


def report(runs: list[JobRun]) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "failed": sum(run.status == "failed" for run in runs),
        "models": [
            {
                "name": run.job.name,
                "source": run.job.source,
                "folder": str(run.job.folder),
                "status": run.status,
                "error": run.outcome.error,
                "warnings": run.outcome.warnings,
                "tries": run.tries,
                "seconds": round(run.seconds, 2),
                "written": run.outcome.written,
                "repo": run.job.upload or None,
                "uploaded": run.outcome.uploaded,
                "files": [
                    file.model_dump(exclude={"stamp"})
                    for made in run.outcome.outputs
                    for file in made.files
                ],
            }
            for run in runs
        ],
    }


def forecast(batch: BatchSpec, runs: list[JobRun]) -> dict[str, Any]:
    """The report of a dry run, in which each job has only been surveyed."""
    surveys = [run.survey for run in runs if run.survey]
    outputs = []
    for found in surveys:
        job = found.order.job
        kept = [found.state.outputs[label] for label in job.labels if label not in found.stale]
        sizes = {job.folder / file.name: file.size for made in kept for file in made.files}
        outputs += [
            {"path": str(path), "size": size, "up_to_date": path not in found.planned}
            for path, size in (sizes | found.planned).items()
        ]
    peak, errors = rehearse(batch, surveys, batch.workers or default_workers())
    return {
        "outputs": outputs,
        "download_bytes": sum({s.order.download: s.download_bytes for s in surveys}.values()),
        "streamed_bytes": sum(found.streamed_bytes for found in surveys),
        "uploads": [
            {"repo": job.upload, "private": job.private, "size": s.amounts["Uploading"]}
            for s in surveys
            if (job := s.order.job).upload
        ],
        "peak_disk_bytes": peak,
        "errors": {r.job.name: r.outcome.error for r in runs if r.outcome.error} | errors,
    }


def check_report_place(batch: BatchSpec) -> None:
    refuse_to_overwrite(batch.output / REPORT, _may_replace(batch))


def write_report(batch: BatchSpec, content: dict[str, Any]) -> None:
    with atomic_write(batch.output / REPORT, _may_replace(batch)) as file:
        file.write(json_text(content).encode() + b"\n")


def _may_replace(batch: BatchSpec) -> bool:
    """Only an earlier report may be replaced unasked."""
    with suppress(Error), untracked():
        return batch.force or read_json(batch.output / REPORT).get("format") == FORMAT
    return False
