"""`convert` and `quantize`, which differ only in where their `Weights` come from."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from ggufsmith import arch
from ggufsmith.arch.registry import check_layout
from ggufsmith.checkpoint.folder import Checkpoint, open_checkpoint
from ggufsmith.checkpoint.gguf_files import find_gguf, require_gguf
from ggufsmith.checkpoint.model_names import model_name, repo_id
from ggufsmith.checkpoint.remote.streaming import WeightStream, streaming
from ggufsmith.checkpoint.tokenizer.check import check_token_ids
from ggufsmith.checkpoint.view import as_weights
from ggufsmith.container import Weights, read_gguf, whole_path
from ggufsmith.convert.adapters import convert_adapter, with_adapter
from ggufsmith.convert.options import ConvertOptions, Targets
from ggufsmith.convert.output import Output
from ggufsmith.convert.plan import plan, plan_calibration
from ggufsmith.convert.room import check_room
from ggufsmith.convert.stream import write_outputs
from ggufsmith.errors import Error, held_notices, notices, warn
from ggufsmith.files import StrPath
from ggufsmith.inputs import protect, tracking_inputs
from ggufsmith.outputs import refuse_to_overwrite
from ggufsmith.progress import unwatched

if TYPE_CHECKING:
    from ggufsmith.calibrate.calibration import Fitting


@tracking_inputs()
def convert(
    source: StrPath,
    output: StrPath | None = None,
    *,
    revision: str | None = None,
    layout: str = "stock",
    lora: StrPath | None = None,
    name: str | None = None,
    stream: bool = False,
    adapter_only: bool = False,
    **options: Unpack[ConvertOptions],
) -> list[Path]:
    """Convert a checkpoint folder or a Hugging Face repo, and return the files written.

    `output` is a file for one type and a folder for several; by default, the current folder.
    `lora` is an adapter to merge, PEFT's or a GGUF file; one of PEFT's as `source` finds its base.
    `adapter_only` writes that adapter by itself, for llama.cpp's `--lora`.
    `name` replaces that of the folder or repo, in the files' names and in `general.name`.
    `stream` reads a repo's weights by ranges as they are needed, and keeps none on disk.
    The "stock" layout is one that llama.cpp runs; "native" keeps the architecture's own name.
    """
    targets = Targets.of(options)
    check_layout(layout)
    if adapter_only and stream:
        raise Error("an adapter alone takes no --stream", "leave that out: no weights are fetched")
    if adapter_only:
        return convert_adapter(source, output, revision, layout, lora, name, options)
    if repo_id(source) or (lora and repo_id(lora)):
        _check_before_download(output, targets, options)
    adapter_file = lora if lora is not None and find_gguf(lora) else None

    def attempt(by_ranges: WeightStream | None = None) -> list[Path]:
        with held_notices():
            checkpoint = open_checkpoint(
                source, revision, None if adapter_file else lora, by_ranges
            )
            checkpoint = replace(checkpoint, given_name=name)
            weights, stem = with_adapter(
                _checked(checkpoint, layout), checkpoint.name, adapter_file, rename=not name
            )
            weights = replace(weights, feed=by_ranges.window if by_ranges else None)
            write = _prepare(weights, stem, output, targets, options)
        return write()

    return streaming(attempt, options.get("dry_run", False)) if stream else attempt()


@tracking_inputs()
def quantize(
    model: StrPath,
    output: StrPath | None = None,
    *,
    lora: StrPath | None = None,
    **options: Unpack[ConvertOptions],
) -> list[Path]:
    """Like `convert`, from a GGUF file of any architecture, or a name such as OWNER/REPO:F16."""
    targets = Targets.of(options)
    if (named := model_name(model)) and named.repo:
        _check_before_download(output, targets, options)
    path = require_gguf(model)
    return quantize_file(path, None, output, options, lora)


def quantize_file(
    path: Path,
    name: str | None,
    output: StrPath | None,
    options: ConvertOptions,
    lora: StrPath | None = None,
) -> list[Path]:
    """`name` starts the names of the files that go into a folder; by default, the adapter's name
    or the file's."""
    with held_notices():
        requantize = options.get("allow_requantize", False)
        weights, stem = with_adapter(read_gguf(path), whole_path(path).stem, lora, requantize)
        write = _prepare(weights, name or stem, output, Targets.of(options), options)
    return write()


def _check_before_download(
    output: StrPath | None, targets: Targets, options: ConvertOptions
) -> None:
    if targets.is_one_file and output and not options.get("dry_run"):
        with suppress(OSError):  # the full check explains a path that cannot be looked at
            if Path(output).is_file():
                refuse_to_overwrite(Path(output), options.get("force", False))


def _checked(checkpoint: Checkpoint, layout: str) -> Weights:
    weights = as_weights(checkpoint, layout)
    if omission := arch.from_config(checkpoint.config, layout).omission():
        warn(f"{weights.source}: the file leaves out {omission}")
    if layout == "stock":
        _warn_of_stock_limits(weights)
    check_token_ids(checkpoint.tokenizer_folder, checkpoint.config.values, weights.metadata)
    return weights


def _warn_of_stock_limits(weights: Weights) -> None:
    architecture = arch.from_weights(weights)
    if obstacle := architecture.stock_obstacle(weights.tensors):
        arch.warn_of_obstacle(weights.source, obstacle)
    elif caveat := architecture.stock_caveat():
        warn(f"{weights.source}: llama.cpp {caveat}")


def _prepare(
    weights: Weights, name: str, output: StrPath | None, targets: Targets, options: ConvertOptions
) -> Callable[[], list[Path]]:
    """Make every check, and return what does the work."""
    protect(Path(path) for path in (options.get("calibrate"), options.get("imatrix")) if path)
    if weights.feed and options.get("calibrate") is not None:
        raise Error(
            "--calibrate reads the weights many times, and --stream keeps none of them",
            "leave out --stream; or give an --imatrix, which needs only the one pass",
            file=weights.source,
        )
    planned = plan(weights, name, output, options, targets)
    calibration = plan_calibration(planned, options)
    dry_run, force = options.get("dry_run"), options.get("force", False)
    if not dry_run:
        size = sum(each.size for each in planned)
        check_room(planned, force, calibration.scratch_bytes(size) if calibration else 0)

    def write(outputs: list[Output], fitting: "Fitting | None" = None) -> list[Path]:
        for each in outputs:
            if on_plan := options.get("on_plan"):
                on_plan(each)
        if not dry_run:
            types = [{name: choice.type for name, choice in o.choices.items()} for o in outputs]
            write_outputs(weights, outputs, options, fitting.encode(types) if fitting else ())
        return [path for each in outputs for path in each.paths]

    def calibrate_and_write() -> list[Path]:
        if calibration and targets.sizes and dry_run:
            warn("a dry run measures nothing, so --calibrate will choose other types than these")
        if not calibration or dry_run:
            return write(planned)
        outputs, progress = planned, options.get("progress") or unwatched
        with calibration.started(bool(targets.sizes), progress) as fitting:
            if targets.sizes:  # the planned types are only a guess
                losses = fitting.losses()
                outputs = [each.fitted(losses) for each in planned]
                with notices():  # other types may make other shards, whose names must be free too
                    check_room(outputs, force)
            return write(outputs, fitting)

    return calibrate_and_write
