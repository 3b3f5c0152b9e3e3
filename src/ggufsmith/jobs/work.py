"""One model's work, from its source to a folder that is ready to upload, for every executor."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from ggufsmith import arch
from ggufsmith.container import Weights, read_gguf
from ggufsmith.convert.output import Output
from ggufsmith.errors import Error, TransientError, notices, warn
from ggufsmith.evaluate.perplexity import Baseline, score
from ggufsmith.files import refusing_os_errors
from ggufsmith.inputs import allow_replacing, input_at, is_replaceable, tracking_inputs
from ggufsmith.jobs.downloads import borrowed
from ggufsmith.jobs.publish import PAGES, own_names, pages_in_place, publish
from ggufsmith.jobs.source import JobSource
from ggufsmith.jobs.spec import Job
from ggufsmith.jobs.state import (
    HashedFile,
    OutputRecord,
    Quality,
    State,
    file_digest,
    locked,
    read_state,
    side_file,
    write_state,
)
from ggufsmith.jobs.survey import WorkOrder, refreshed
from ggufsmith.jobs.upload import Upload
from ggufsmith.outputs import NameTakenError
from ggufsmith.progress import Progress
from ggufsmith.runtime.backends import Placement
from ggufsmith.runtime.chunks import read_chunks

_SECONDS_BETWEEN_UPDATES = 0.2


@dataclass
class Outcome:
    outputs: list[OutputRecord] = field(default_factory=list)
    written: list[str] = field(default_factory=list)  # the labels that this run made
    changed: bool = False  # anything in the model's folder, or in its repo
    uploaded: list[str] = field(default_factory=list)  # the names of the files that this run sent
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    may_pass: bool = False


def work(order: WorkOrder, threads: int, last_user: bool, device: str = "") -> Outcome:
    """A failure is an outcome too. `last_user`: no job that is still waiting has this download.

    `device` is what the job's device is called in this process, if that differs.
    """
    with notices() as warnings, tracking_inputs():
        try:
            outcome = _work(order, threads, last_user, device)
        except Exception as error:
            outcome = failure(order.job, error)
    outcome.warnings = list(dict.fromkeys(warnings))
    return outcome


def failure(job: Job, error: Exception) -> Outcome:
    if isinstance(error, MemoryError):
        error = Error("out of memory", "set a smaller `memory` or fewer `workers`", file=job.source)
    if not isinstance(error, Error):  # a fault of ours must not stop the other models either
        error = Error(
            f"ggufsmith itself failed ({error!r:.200})", "please report this", file=job.source
        )
    return Outcome(error=str(error), may_pass=isinstance(error, TransientError))


def read_progress(job: Job) -> tuple[str, int, int] | None:
    """Workers report through a file, which serves a pool and a cluster alike."""
    with suppress(OSError, ValueError, TypeError):
        phase, done, total = json.loads(side_file(job, "progress").read_bytes())
        return str(phase), int(done), int(total)
    return None


def _work(order: WorkOrder, threads: int, last_user: bool, device: str) -> Outcome:
    job = order.job
    with locked(job), ExitStack() as stack:
        stack.callback(side_file(job, "progress").unlink, missing_ok=True)
        state = read_state(job) or State()  # afresh: another run may have been here meanwhile
        progress, upload = _reporter(job), Upload(job, state) if job.upload else None
        if upload:
            upload.create_repo()
        with ExitStack() as weights:
            if job.drop_downloads and order.download:
                weights.enter_context(borrowed(order.download, last_user))
            order = refreshed(order)
            if device:
                order = replace(order, job=order.job.model_copy(update={"device": device}))
            outcome = _fill_folder(order, state, upload, threads, progress)
        if upload:
            outcome.uploaded = upload.send(progress)
            outcome.changed |= bool(outcome.uploaded)
            write_state(job, state)
            if job.drop_outputs:
                upload.drop_outputs()
                state.claimed = _present(job, state.claimed)
                write_state(job, state)
    return outcome


def _fill_folder(
    order: WorkOrder, state: State, upload: Upload | None, threads: int, progress: Progress
) -> Outcome:
    job = order.job
    own = _present(job, own_names(job, state))
    state.claimed = [name for name in own if name not in PAGES]
    allow_replacing(job.folder / name for name in own)
    if stale := order.stale(state, upload):
        _convert(order, stale, state, threads, progress)
    if unmeasured := order.unmeasured(state):
        _measure(order, unmeasured, state, threads, progress)
    changed = state.published != order.publication or not pages_in_place(job, state)
    if changed or unmeasured:
        publish(job, state, order.recipe, order.source_file)
    state.published = order.publication
    write_state(job, state)
    return Outcome([state.outputs[label] for label in job.labels], stale, changed)


def _convert(
    order: WorkOrder, labels: list[str], state: State, threads: int, progress: Progress
) -> None:
    job, planned = order.job, dict[str, Output]()
    for label in state.outputs.keys() & labels:
        _set_aside_changed(job, state.outputs[label])
        state.outputs[label].recipe = ""  # until it is whole again
    state.published, claimed = "", _present(job, state.claimed)

    def claim(output: Output) -> None:
        planned[output.mix.name] = output  # a garbled stream is planned again
        if len(planned) == len(labels):  # nothing is written before the last is known
            names = {path.name for each in planned.values() for path in each.paths}
            state.claimed = sorted(names.union(state.claimed))
            write_state(job, state)

    progress("Reading", 0, 1)
    options = job.options(labels)
    options |= {"force": job.force, "threads": threads, "progress": progress, "on_plan": claim}
    try:
        paths = JobSource.of(job).write(options)
    except BaseException as error:  # a name that stayed claimed would give away the next file there
        parts = (error, *error.parts) if isinstance(error, Error) else ()
        was_taken = any(isinstance(part, NameTakenError) for part in parts)
        state.claimed = _present(job, claimed if was_taken else state.claimed)
        with suppress(Error):
            write_state(job, state)
        raise
    progress("Hashing", 0, 1)
    with ThreadPoolExecutor(threads) as pool:
        files = dict(zip(paths, pool.map(HashedFile.of, paths), strict=True))
    for label, output in zip(labels, planned.values(), strict=True):  # types, sizes, then fits
        for file in state.outputs[label].files if label in state.outputs else ():
            path = job.folder / file.name
            if path not in files and is_replaceable(path) and not input_at(path):  # split otherwise
                path.unlink(missing_ok=True)
        own = [files[path] for path in output.paths]
        recipe = order.recipe_of(label)
        state.outputs[label] = OutputRecord(recipe=recipe, type=output.mix.name, files=own)
    state.claimed = _present(job, state.claimed)
    write_state(job, state)


def _present(job: Job, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if os.path.lexists(job.folder / name))


def _set_aside_changed(job: Job, made: OutputRecord) -> None:
    """An edit cannot be told from damage. With no recipe, a stopped run was replacing the files."""
    for file in made.files if made.recipe and not job.force else ():
        path = job.folder / file.name
        if path.is_file() and not input_at(path) and not file.intact(job.folder):
            kept = side_file(job, f"{file_digest(path)[:8]}.{made.type}.gguf")
            with refusing_os_errors(kept, "write"):
                shutil.move(path, kept)
            warn(f"{path}: it was edited or damaged, and is made again; that one is now {kept}")


def _measure(
    order: WorkOrder, labels: list[str], state: State, threads: int, progress: Progress
) -> None:
    job = order.job
    placement = Placement(job.backend or None, threads, job.device or None)
    source = JobSource.of(job)
    is_streamed = source.is_streamed

    def keep(figures: Mapping[str, dict[str, int | float]]) -> None:
        for label, own in figures.items():
            made = state.outputs[label]
            made.quality, made.fault = Quality(recipe=order.evaluation, figures=own), ""
        write_state(job, state)

    def scores(original: Weights) -> dict[str, dict[str, int | float]]:
        chunks = read_chunks(original, job.evaluation_text, most=job.evaluation_chunks)
        base, figures = Baseline.of(original, chunks, placement, progress), {}
        for number, label in enumerate(labels):
            made = state.outputs[label]
            weights = read_gguf(job.folder / made.files[0].name)
            watch = partial(_as_part, progress, f"Scoring: {made.type}", number, len(labels))
            try:
                found = score(weights.source, arch.trace(weights), chunks, base, placement, watch)
            except Error as error:
                if error.file == weights.source:  # a job with no evaluation must not upload it
                    made.fault = error.cause
                    write_state(job, state)
                raise
            figures[label] = found.figures()
            if not is_streamed:  # whose bytes are not yet known to be right
                keep(figures)
        return figures

    keep(source.read(scores, progress))


def _as_part(progress: Progress, phase: str, part: int, parts: int, done: int, total: int) -> None:
    progress(phase, part * total + done, parts * total)


def _reporter(job: Job) -> Progress:
    last = ("", 0.0)

    def report(phase: str, done: int, total: int) -> None:
        nonlocal last
        if phase != last[0] or time.monotonic() > last[1] + _SECONDS_BETWEEN_UPDATES:
            last = phase, time.monotonic()
            with suppress(OSError):
                side_file(job, "progress").write_text(json.dumps([phase, done, total]))

    return report
