"""`upgrade`: an old or outdated file to a current one, with the same weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufsmith import arch
from ggufsmith.arch.registry import misfits
from ggufsmith.checkpoint.gguf_files import require_gguf
from ggufsmith.checkpoint.hub import locate
from ggufsmith.checkpoint.tokenizer.vocabulary import read_vocabulary
from ggufsmith.container import (
    FileLayout,
    SourceFile,
    Weights,
    create_gguf,
    read_gguf,
    set_paths,
    whole_path,
)
from ggufsmith.convert.edits import number_keys, read_template, with_fitting_stops, with_settings
from ggufsmith.errors import Error, held_notices, listed, warn
from ggufsmith.files import StrPath, optional_json, real_path, refusing_os_errors
from ggufsmith.inputs import input_at, release_input, tracking_inputs
from ggufsmith.legacy.models import old_weights
from ggufsmith.legacy.old_file import is_old_file, read_old_file
from ggufsmith.legacy.outdated import known_architecture, with_current_keys
from ggufsmith.legacy.vocabularies import byte_level_keys, sentencepiece_keys
from ggufsmith.outputs import check_free_space, refuse_to_overwrite
from ggufsmith.progress import Progress
from ggufsmith.quantities import byte_count
from ggufsmith.text import keys as text_keys


@tracking_inputs()
def upgrade(
    old: StrPath,
    output: StrPath,
    *,
    context: int | None = None,
    epsilon: float | None = None,
    rope_base: float | None = None,
    tokenizer: StrPath | None = None,
    chat_template: StrPath | None = None,
    keys: Mapping[str, Any] | None = None,
    layout: str = "stock",
    split_max_size: int | str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> list[Path]:
    """Write a ggml, ggmf, ggjt or GGUF file as a current GGUF, and return the files written.

    `tokenizer` is a checkpoint folder or a repo id, and `chat_template` a file. `keys` are set,
    or removed where the value is None. With `force`, `output` may be `old` itself.
    """
    numbers = {"context": context, "epsilon": epsilon, "rope_base": rope_base}
    given = {name: value for name, value in numbers.items() if value is not None}
    old = require_gguf(old)
    with held_notices():
        file = SourceFile(old)
        if is_old_file(file):
            weights = _from_old_format(file, layout, given, tokenizer)
        else:
            weights = read_gguf(old)
            weights = _with_tokenizer(weights, tokenizer) if tokenizer else weights
        settings = number_keys(weights, given) | dict(keys or {})
        if chat_template is not None:
            settings[text_keys.CHAT_TEMPLATE] = read_template(Path(chat_template))
        edited = with_current_keys(with_settings(weights, settings))
        with _blaming(_as_options(given, keys or {}, chat_template), weights):
            edited = with_fitting_stops(weights, edited)
            if settings and _runs(weights):
                arch.trace(edited)  # refuses keys that do not fit the tensors
        if is_old_file(file):
            arch.trace(edited)  # whose own header may not fit them
    with refusing_os_errors(Path(output), "write"):
        is_folder = str(output).endswith("/") or Path(output).is_dir()
    if is_folder:
        output = Path(output, whole_path(old).with_suffix(".gguf").name)
    return _write(edited, Path(output), split_max_size, force, progress)


def _as_options(
    numbers: Mapping[str, float], keys: Mapping[str, Any], chat_template: StrPath | None
) -> list[str]:
    options = [f"--{name.replace('_', '-')} {value}" for name, value in numbers.items()]
    options += [f"--remove {k}" if x is None else f"--set {k}={x!s:.40}" for k, x in keys.items()]
    return options + [f"--chat-template {chat_template}"] * (chat_template is not None)


@contextmanager
def _blaming(options: list[str], sound: Weights) -> Iterator[None]:
    """For checks that the file passed before these options changed it."""
    try:
        yield
    except Error as error:
        if not options:
            raise
        cause = f"{listed(options, separator=' ')} would break {sound.source}: {error.cause}"
        raise Error(cause, "correct that, or leave it out") from error


def _runs(weights: Weights) -> bool:
    architecture = known_architecture(weights)
    return architecture is not None and not any(misfits(architecture, weights))


def _from_old_format(
    file: SourceFile, layout: str, given: dict[str, float], tokenizer: StrPath | None
) -> Weights:
    old = read_old_file(file)
    weights = old_weights(old, layout, given)
    own_keys = byte_level_keys if old.is_gptj else sentencepiece_keys
    if tokenizer:
        with suppress(Error):  # the file's own tokens, to check the checkpoint's against
            weights = replace(weights, metadata=weights.metadata | own_keys(old))
        return _with_tokenizer(weights, tokenizer)
    if not old.scores:
        lacking = "merges" if old.is_gptj else "token scores"
        warn(
            f"{old.source}: has no {lacking}, so they are rebuilt from the order of its tokens; "
            "--tokenizer takes them from a checkpoint"
        )
    return replace(weights, metadata=weights.metadata | own_keys(old))


def _with_tokenizer(weights: Weights, source: StrPath) -> Weights:
    """The file's chat template stays, unless the checkpoint has one."""
    if "token_embd.weight" not in weights.tensors:
        raise Error("has no embedding to fit a tokenizer to", "name a model", file=weights.source)
    folder = locate(source, weights=False)
    config = optional_json(folder / "config.json")
    vocabulary = read_vocabulary(folder, config, weights.tensors["token_embd.weight"].rows)
    old, new = weights.metadata.get(text_keys.TOKENS), vocabulary[text_keys.TOKENS]
    if isinstance(old, list) and 2 * sum(map(str.__eq__, old, new)) < len(old):
        raise Error(
            f"most of its tokens are not {weights.source}'s", "name the model's own", file=source
        )
    stale = ("tokenizer.ggml.", "tokenizer.huggingface.", text_keys.OWN)
    kept = {key: value for key, value in weights.metadata.items() if not key.startswith(stale)}
    return replace(weights, metadata=kept | vocabulary)


def _write(
    weights: Weights,
    output: Path,
    split_max_size: int | str | None,
    force: bool,
    progress: Progress | None,
) -> list[Path]:
    most = None if split_max_size is None else byte_count(split_max_size, "--split-max-size")
    layout = FileLayout(weights.metadata, [(t, t.type) for t in weights.tensors.values()], most)
    paths, inputs = layout.paths(output), set_paths(Path(weights.source))
    in_place = not set(inputs).isdisjoint(map(input_at, paths))
    if in_place and len(paths) + len(inputs) > 2:
        raise Error("shards cannot be replaced all at once", "name another output", file=output)
    if in_place:
        release_input(output)
    for path in paths:
        refuse_to_overwrite(path, force)
    check_free_space(real_path(output).parent, layout.size, "the output")
    with create_gguf(output, layout, force=force, flush=in_place) as writer:
        for tensor in weights.tensors.values():
            writer.copy(tensor)
            if progress:
                progress("Writing", writer.written, layout.size)
    return paths
