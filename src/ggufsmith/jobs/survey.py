"""Finds what a job still has to do, and what that will take. Fetches no model's weights."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ggufsmith.calibrate import OWN_TEXT, SELF
from ggufsmith.calibrate.calibration import calibration_memory
from ggufsmith.calibrate.texts import DEFAULT_TOKENS
from ggufsmith.container import Weights, whole_path
from ggufsmith.convert.options import FIT, Targets
from ggufsmith.convert.plan import plan, plan_calibration
from ggufsmith.convert.staleness import CONVERTER_VERSION
from ggufsmith.errors import Error, listed, notices
from ggufsmith.evaluate.footprint import USUAL_CONTEXT
from ggufsmith.evaluate.perplexity import base_memory
from ggufsmith.files import read_text, real_path, refusing_os_errors
from ggufsmith.jobs.downloads import Download
from ggufsmith.jobs.publish import PAGES, own_names, pages_in_place
from ggufsmith.jobs.source import JobSource
from ggufsmith.jobs.spec import Job
from ggufsmith.jobs.state import OutputRecord, State, digest, file_digest, read_state
from ggufsmith.jobs.upload import Upload
from ggufsmith.runtime.chunks import read_chunks

WORKER_BYTES = 500 << 20  # what a conversion may take, whatever the model's size


@dataclass(frozen=True)
class WorkOrder:
    """A job, with digests of what its files must have been made from."""

    job: Job  # with a repo's revision pinned to a commit
    recipe: str
    evaluation: str  # empty without an evaluation text
    download: Download | None
    source_file: str  # the name of a GGUF source

    def recipe_of(self, label: str) -> str:
        """The run that a `fit` allows for changes no other output."""
        run = self.job.context or USUAL_CONTEXT, self.job.cache_type or "f16"
        return digest(self.recipe, run) if label.startswith(FIT) else self.recipe

    def stale(self, state: State, upload: Upload | None) -> list[str]:
        """The labels of the outputs that are missing, out of date or damaged."""
        # One that is only on the Hub will do, while nothing more is to be learned from it.
        is_described = state.description and state.description.recipe == self.recipe
        unmeasured = self.unmeasured(state)

        def is_there(label: str, made: OutputRecord) -> bool:
            if all(file.intact(self.job.folder) for file in made.files):
                return True
            is_known = is_described and made.memory is not None and label not in unmeasured
            return bool(self.job.drop_outputs and is_known and upload and upload.has(made))

        return [
            label
            for label in self.job.labels
            if not (made := state.outputs.get(label))
            or made.recipe != self.recipe_of(label)
            or not is_there(label, made)
        ]

    def unmeasured(self, state: State) -> list[str]:
        qualities = {x: state.outputs[x].quality for x in self.job.labels if x in state.outputs}
        measured = {label for label, q in qualities.items() if q and q.recipe == self.evaluation}
        return [label for label in qualities if self.evaluation and label not in measured]

    @property
    def publication(self) -> str:
        names = [Path(name).name for name in (self.job.source, self.job.lora)]
        repo = [self.job.upload] if self.job.upload else []  # which older states do not name
        return digest(self.recipe, self.evaluation, self.job.labels, names + repo)


@dataclass(frozen=True)
class Survey:
    order: WorkOrder
    state: State
    finished: bool
    droppable: dict[Path, int]  # the bytes of each file that is here, and is to go once uploaded
    stale: list[str] = field(default_factory=list)
    planned: dict[Path, int] = field(default_factory=dict)  # the bytes of each file to write
    replaced_bytes: int = 0  # of the files that those will take the place of
    scratch_bytes: int = 0
    download_bytes: int = 0
    streamed_bytes: int = 0  # of the weights that are read where they lie on the Hub
    memory: int = WORKER_BYTES
    amounts: dict[str, int] = field(default_factory=dict)  # of work, by phase, for `TimeLeft`


def survey(job: Job) -> Survey:
    with notices():  # the worker meets the same warnings, and reports them
        state = read_state(job) or State()
        recorded, upload = state.model_copy(deep=True), Upload(job, state) if job.upload else None
        if upload:
            upload.check_right_to_write()
        source = JobSource.of(job)
        order = _order(source)
        stale = order.stale(state, upload)
        kept = [state.outputs[label] for label in job.labels if label not in stale]
        unsent = sum(made.size for made in kept if upload and not upload.has(made))
        files = (file for made in kept for file in made.files if job.drop_outputs)
        droppable = {job.folder / f.name: f.size for f in files if f.intact(job.folder)}
        if not stale and not order.unmeasured(state):
            finished = state.published == order.publication and pages_in_place(job, state)
            if upload:
                upload.check_names([], {})
                finished = finished and upload.is_complete and not droppable
            # Where a file had to be hashed again, a worker records that it need not be next time.
            finished = finished and state == recorded
            return Survey(order, state, finished, droppable, amounts={"Uploading": unsent})
        weights, lacking = source.outline()
        download_bytes = 0 if job.stream else lacking
        outputs, calibration = [], None
        if stale:
            options = job.options(stale)
            outputs = plan(weights, job.name, f"{job.folder}/", options, Targets.of(options))
            calibration = plan_calibration(outputs, options)
        evaluating = tokens = 0
        if job.evaluation_text:  # too short a text fails here, before the work
            chunks = read_chunks(weights, job.evaluation_text, most=job.evaluation_chunks)
            tokens = chunks.size
            evaluating = base_memory(weights, tokens) + source.held_bytes(weights)
    planned = {
        path: shard.size
        for output in outputs
        for path, shard in zip(output.paths, output.layout.shards, strict=True)
    }
    _protect_other_files(job, source.folders, list(planned))
    if upload:
        upload.check_names(stale, planned)
    sizes = [*(o.size for o in outputs), *(made.size for made in state.outputs.values())]
    return Survey(
        order,
        state,
        finished=False,
        droppable=droppable,
        stale=stale,
        planned=planned,
        replaced_bytes=sum(path.stat().st_size for path in planned if path.is_file()),
        scratch_bytes=calibration.scratch_bytes(sum(planned.values())) if calibration else 0,
        download_bytes=download_bytes,
        streamed_bytes=lacking - download_bytes,
        memory=_memory(job, weights, evaluating and evaluating + max(sizes)),
        amounts={"Reading": download_bytes, "Hashing": sum(planned.values())}
        | ({"Uploading": unsent + sum(planned.values())} if upload else {})
        | _arithmetic(job, weights, len(stale), len({*stale, *order.unmeasured(state)}), tokens),
    )


def _arithmetic(job: Job, weights: Weights, made: int, scored: int, tokens: int) -> dict[str, int]:
    """For `made` outputs, and for `scored` that are evaluated on this many tokens."""
    count = sum(tensor.rows * tensor.width for tensor in weights.tensors.values())
    given = (job.calibration_tokens or DEFAULT_TOKENS) * bool(job.calibrate and made)
    whole = given * (1 + OWN_TEXT[job.effort])
    return {
        "Writing its own text": count * (whole if job.calibrate == SELF else whole - given),
        "Calibrating": count * whole,
        "Writing": count * made,
        "Running the base": count * tokens * bool(scored),
        "Scoring": count * tokens * scored,
    }


def refreshed(order: WorkOrder) -> WorkOrder:
    """A job may wait for hours after its survey, while a trainer saves over its source."""
    job = order.job
    if not job.local_inputs:
        return order
    with notices():
        return _order(JobSource.of(job))


def _order(source: JobSource) -> WorkOrder:
    job = source.job
    recipe = digest(
        CONVERTER_VERSION,
        source.version(),
        [job.name, job.layout, job.tensor_types, job.split_max_size]
        + ["requantized"] * job.allow_requantize,  # which stored recipes do not name
        job.imatrix and [Path(job.imatrix).name, file_digest(Path(job.imatrix))],
        job.calibrate
        and [_text_digest(job.calibrate), job.calibration_tokens, job.backend, job.device]
        + [job.effort] * (job.effort != "normal"),  # which stored recipes do not name
    )
    evaluation = job.evaluation_text
    evaluation = evaluation and digest(_text_digest(evaluation), job.evaluation_chunks)
    file = whole_path(source.base).name if isinstance(source.base, Path) else ""
    return WorkOrder(job, recipe, evaluation, source.download, file)


def _text_digest(text: str) -> str:
    return text if text == SELF else digest(Path(text).name, read_text(text))


def _memory(job: Job, weights: Weights, evaluating: int) -> int:
    writes_text = job.calibrate == SELF or (job.calibrate and job.effort == "high")
    phases = [
        calibration_memory(weights, job.calibration_tokens, job.effort) if job.calibrate else 0,
        weights.nbytes if writes_text else 0,
        evaluating,
    ]
    return WORKER_BYTES + max(phases)


def _protect_other_files(job: Job, sources: list[Path], planned: list[Path]) -> None:
    with refusing_os_errors(job.folder, "write"):
        if real_path(job.folder) in map(real_path, sources):
            raise Error(
                "this is the model's source", "choose another output or name", file=job.folder
            )
        wanted = [*planned, *(job.folder / name for name in PAGES)]
        taken = {path.name for path in wanted if os.path.lexists(path)}
    # The state is read only now, since another run claims a name before it writes the file.
    taken -= own_names(job, read_state(job) or State())
    if taken and not job.force:
        cause = f"it already has {listed(sorted(taken))}, which no batch wrote"
        way_out = "choose another output or name, or overwrite them with --force"
        raise Error(cause, way_out, file=job.folder)
