"""`convert` and `quantize`, which differ only in where their `Weights` come from."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from ggufsmith import arch
from ggufsmith.arch.registry import check_layout
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.checkpoint.tokenizer.check import check_token_ids
from ggufsmith.checkpoint.view import as_weights
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.shards import whole_path
from ggufsmith.container.weights import Weights
from ggufsmith.convert.options import Options
from ggufsmith.convert.plan import plan
from ggufsmith.convert.request import Request
from ggufsmith.convert.room import check_room
from ggufsmith.convert.stream import write_outputs
from ggufsmith.errors import held_notices, warn
from ggufsmith.files import StrPath, refuse_to_overwrite


def convert(
    source: StrPath,
    output: StrPath | None = None,
    *,
    revision: str | None = None,
    layout: str = "stock",
    lora: StrPath | None = None,
    name: str | None = None,
    **options: Unpack[Options],
) -> list[Path]:
    """Convert a checkpoint folder or a Hugging Face repo, and return the files written.

    `output` is a file for one type and a folder for several; by default, the current folder.
    `lora` is a PEFT adapter to merge; an adapter given as `source` finds its own base.
    `name` replaces that of the folder or repo, in the files' names and in `general.name`.
    The "stock" layout is one that llama.cpp runs; "native" keeps the architecture's own name.
    """
    request = Request.of(options)
    _check_before_download(output, layout, request, options)
    with held_notices():
        checkpoint = replace(open_checkpoint(source, revision, lora), given_name=name)
        weights = as_weights(checkpoint, layout)
        if omission := arch.from_config(checkpoint.config, layout).omission():
            warn(f"{weights.source}: the file leaves out {omission}")
        if layout == "stock":
            _warn_of_stock_limits(weights)
        check_token_ids(checkpoint.tokenizer_folder, checkpoint.config.values, weights.metadata)
        write = _prepare(weights, checkpoint.name, output, request, options)
    return write()


def quantize(
    model: StrPath, output: StrPath | None = None, **options: Unpack[Options]
) -> list[Path]:
    """Like `convert`, from a GGUF file of any architecture."""
    request, name = Request.of(options), whole_path(Path(model)).stem
    with held_notices():
        write = _prepare(read_gguf(model), name, output, request, options)
    return write()


def _check_before_download(
    output: StrPath | None, layout: str, request: Request, options: Options
) -> None:
    check_layout(layout)
    if request.is_one_file and output and not options.get("dry_run"):
        with suppress(OSError):  # the full check explains a path that cannot be looked at
            if Path(output).is_file():
                refuse_to_overwrite(Path(output), options.get("force", False))


def _warn_of_stock_limits(weights: Weights) -> None:
    architecture = arch.from_weights(weights)
    if obstacle := architecture.stock_obstacle(weights.tensors):
        warn(f"{weights.source}: the file will run in ggufsmith but not in llama.cpp: {obstacle}")
    elif caveat := architecture.stock_caveat():
        warn(f"{weights.source}: llama.cpp {caveat}")


def _prepare(
    weights: Weights, name: str, output: StrPath | None, request: Request, options: Options
) -> Callable[[], list[Path]]:
    """Make every check, and return what does the work."""
    planned, calibration = plan(weights, name, output, options, request), None
    if options.get("calibrate") is not None:  # only then is the runtime worth importing
        from ggufsmith.convert.calibration import Calibration

        calibration = Calibration.of(weights, planned, options)
    if not options.get("dry_run"):
        scratch = calibration.scratch_bytes if calibration else 0
        check_room(planned, options.get("force", False), scratch)

    def write() -> list[Path]:
        outputs = calibration.with_measured_types(planned) if calibration else planned
        for each in outputs:
            if on_plan := options.get("on_plan"):
                on_plan(each)
        if not options.get("dry_run"):
            ready = calibration.encode(outputs) if calibration else ()
            write_outputs(weights, outputs, options, ready)
        return [path for each in outputs for path in each.paths]

    return write
