"""`batch`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ggufsmith.cli.options import Json
from ggufsmith.cli.output import print_json, print_table
from ggufsmith.inputs import tracking_inputs
from ggufsmith.quantities import human_bytes

if TYPE_CHECKING:
    from ggufsmith.jobs.runner import JobRun


@tracking_inputs()
def batch(
    jobs: Annotated[Path, Argument(metavar="JOBS.toml", help="The models and their settings.")],
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List every output and the peak disk use; write nothing.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Overwrite files in the output that no batch wrote.")
    ] = False,
    json: Json = False,
) -> None:
    """Make many types of many models. Run again, it does only what is missing or stale."""
    from ggufsmith.cli.batch_progress import watching
    from ggufsmith.jobs.api import run_all
    from ggufsmith.jobs.report import check_report_place, forecast, report, write_report
    from ggufsmith.jobs.runner import survey_all
    from ggufsmith.jobs.spec import read_batch

    batch = read_batch(jobs, force)
    check_report_place(batch)
    # Ray prints its own notices, which must not end up in the report.
    with watching(len(batch.jobs), quiet=dry_run) as watcher, redirect_stdout(sys.stderr):
        runs = survey_all(batch, watcher) if dry_run else run_all(batch, ray, watcher)
    if dry_run:
        summary = forecast(batch, runs)
        print_json(summary) if json else _print_forecast(summary)
    else:
        summary = report(runs)
        try:
            print_json(summary) if json else _print_runs(runs)
        finally:
            write_report(batch, summary)
    if summary["errors" if dry_run else "failed"]:
        raise Exit(1)


def _print_runs(runs: list["JobRun"]) -> None:
    rows: list[tuple[object, ...]] = [("Model", "Status", "Outputs", "Written", "Size", "Seconds")]
    for run in runs:
        outputs, written = run.outcome.outputs, run.outcome.written
        size = human_bytes(sum(made.size for made in outputs))
        counts = len(outputs), len(written)
        rows.append((run.job.name, run.status, *counts, size, f"{run.seconds:.1f}"))
    print_table(rows)
    for run in runs:
        if run.outcome.error:
            print(f"{run.job.name} failed: {run.outcome.error}")
        elif run.job.upload:
            count = len(run.outcome.uploaded)
            print(f"{run.job.upload}: {count or 'no'} file{'s' * (count != 1)} uploaded")


def _print_forecast(forecast: dict[str, Any]) -> None:
    print_table(
        [
            (o["path"], f"{o['size']:,} bytes", "up to date" if o["up_to_date"] else "to write")
            for o in forecast["outputs"]
        ]
    )
    peak, download = forecast["peak_disk_bytes"], human_bytes(forecast["download_bytes"])
    fetched = f"{download} to download"
    if streamed := forecast["streamed_bytes"]:
        fetched += f" and {human_bytes(streamed)} to stream"
    print(f"Peak disk use: {human_bytes(peak)} more than now, with {fetched}")
    for upload in forecast["uploads"]:
        private = ", private" * upload["private"]
        print(f"{upload['repo']}{private}: {human_bytes(upload['size'])} to upload")
    for name, error in forecast["errors"].items():
        print(f"{name} would fail: {error}")
