"""Opens a checkpoint: its config, and its tensors as a plain `save_pretrained` would have them.

Training wrappers are gone from the names, quantized matrices are decoded, an adapter is merged,
and the config says truly whether the head is tied.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.checkpoint import lora as adapters
from ggufsmith.checkpoint.elements import same_values
from ggufsmith.checkpoint.hub import has_weights, locate, origin, repo_id
from ggufsmith.checkpoint.names import bare, by_bare_name, unwrapped
from ggufsmith.checkpoint.packed import check_quantization, decoded
from ggufsmith.checkpoint.tokenizer.source import read_source
from ggufsmith.checkpoint.weight_files import (
    adapter_files,
    model_files,
    names_in,
    read_model_files,
    read_tensors,
)
from ggufsmith.container import Tensor
from ggufsmith.errors import Error, Problems, error_line, listed, warn
from ggufsmith.files import StrPath, read_json

HEAD = "lm_head.weight"
_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json"}
_TOKENIZER_SETTINGS = {"tokenizer_config.json", "added_tokens.json", "chat_template.jinja"}


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user named it
    folder: Path  # of the full model; with an adapter, of its base
    config: Config
    tensors: dict[str, Tensor]
    adapter: Path | None = None  # the folder of the adapter that is merged into `tensors`
    given_name: str | None = None

    @property
    def name(self) -> str:
        if self.given_name:
            return self.given_name
        folder = self.adapter or self.folder
        found = origin(folder)
        return found.repo.rpartition("/")[2] if found else _last_name(folder)

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter's own tokenizer wins over its base's."""
        has_own = self.adapter and names_in(self.adapter) & _VOCABULARY_FILES
        return self.adapter if self.adapter and has_own else self.folder


def open_checkpoint(
    source: StrPath, revision: str | None = None, lora: StrPath | None = None
) -> Checkpoint:
    """`source` may be an adapter, which names its own base. Every header is read."""
    checkpoint, base, revision = _find(source, revision, lora)
    problems = Problems()
    with problems:
        arch.from_config(checkpoint.config)
    with problems:
        check_quantization(checkpoint.config)
    if repo_id(base) and not has_weights(checkpoint.folder):
        _stop_at(problems, checkpoint)  # before the weights are downloaded
        checkpoint = replace(checkpoint, folder=locate(base, revision))
    with problems:
        tensors = unwrapped(read_model_files(checkpoint.folder), base)
    if problems.errors:
        _stop_at(problems, checkpoint)
    checkpoint = _with_adapter(checkpoint, tensors)
    return _with_true_config(checkpoint)


def open_settings(
    source: StrPath, revision: str | None = None, lora: StrPath | None = None
) -> Checkpoint:
    """A checkpoint's folders and config with no tensors: its weights are not fetched."""
    return _find(source, revision, lora)[0]


def _find(
    source: StrPath, revision: str | None, lora: StrPath | None
) -> tuple[Checkpoint, StrPath, str | None]:
    """The checkpoint with no tensors, and the name and revision of its full model."""
    base, folder = source, locate(source, revision, weights=False)
    adapter = None if lora is None else locate(lora)
    if repo_id(source) and _is_adapter(folder):
        folder = locate(source, revision)  # a cache may hold only the adapter of a merged model
    if _is_adapter(folder):
        if adapter:
            raise Error(
                "is an adapter itself", "name the base model, with --lora ADAPTER", file=source
            )
        adapter = folder
        base, revision, folder = _locate_base(adapter)
    return Checkpoint(str(source), folder, _read_config(folder, base), {}, adapter), base, revision


def _stop_at(problems: Problems, checkpoint: Checkpoint) -> None:
    """Raise what is known, along with any fault in the tokenizer."""
    with problems:
        read_source(checkpoint.tokenizer_folder, checkpoint.config.values)
    problems.raise_any()


def _read_config(folder: Path, source: StrPath) -> Config:
    path = folder / "config.json"
    if not path.exists():
        if inside := sorted(found.parent.name for found in folder.glob("*/*config.json")):
            way_out = f"name one of its folders: {listed(list(dict.fromkeys(inside)))}"
        elif (folder / "params.json").exists():
            way_out = "for Meta's own format, use the repo whose name ends in -hf"
        else:
            way_out = "name the folder that the model was saved in"
        raise Error("has no config.json", way_out, file=source)
    if (folder / "hadamard_packing.json").exists():
        raise Error(
            "its weights expect the rotations in hadamard_packing.json, which are not implemented",
            "convert the model that it was made from",
            file=source,
        )
    values = read_json(path)
    if (
        not values.get("quantization_config")
        and (beside := folder / "quantize_config.json").exists()
    ):
        values["quantization_config"] = {"quant_method": "gptq"} | read_json(beside)
    return Config(str(path), values)


def _is_adapter(folder: Path) -> bool:
    """Some trainers save the base's config.json beside an adapter."""
    names = names_in(folder)
    if "config.json" not in names:
        return bool(adapter_files(names)) or adapters.CONFIG_FILE in names
    return bool(adapter_files(names)) and not model_files(folder, names)


def _locate_base(adapter: Path) -> tuple[StrPath, str | None, Path]:
    """The base as the adapter names it, its revision, and its folder."""
    config = adapters.read_adapter_config(adapter)
    name = config.get("base_model_name_or_path", str, "")
    # The path is the training machine's, and the two folders are often copied side by side.
    last = name.replace("\\", "/").rstrip("/").rpartition("/")[2]
    nearby = [Path(name), adapter / name, adapter.absolute().parent / last]
    try:
        if not name.isprintable() or not 0 < len(name) < 250:
            raise Error("base_model_name_or_path is not set")
        for path in nearby[: 1 if repo_id(name) and "/" in name else 3]:
            if (path / "config.json").exists() and not _is_adapter(path):
                return path, None, path
        revision = config.optional("revision", str) if repo_id(name) else None
        return name, revision, locate(name, revision, weights=False)
    except (Error, OSError) as error:
        inner = error if isinstance(error, Error) else Error(str(error))
        raise type(inner)(
            f"cannot open the adapter's base ({error_line(inner.cause, file=inner.file)})",
            f"name it yourself: ggufsmith convert BASE --lora {adapter}",
            file=adapter,
        ) from error


def _with_adapter(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> Checkpoint:
    """Decode the base, and merge any adapter that was saved inside it, then the one asked for."""
    folder, config = checkpoint.folder, checkpoint.config
    tensors, inside = adapters.split_off_adapter(tensors)
    tensors = decoded(adapters.without_layer_wrappers(tensors), config, checkpoint.source)
    checkpoint = replace(checkpoint, tensors=tensors)
    if inside:
        checkpoint = _merged(checkpoint, inside, folder)
    elif adapter_files(names_in(folder)) and not checkpoint.adapter:
        warn(
            f"{checkpoint.source}: holds an adapter beside the full model, which is taken to be "
            f"merged already; if it is not, add --lora {folder}"
        )
    if not (adapter := checkpoint.adapter):
        return checkpoint
    names = names_in(adapter)
    if not adapter_files(names):
        raise Error("has no adapter_model.safetensors or .bin", "name a PEFT adapter", file=adapter)
    if checkpoint.tokenizer_folder != adapter and (unused := sorted(names & _TOKENIZER_SETTINGS)):
        warn(f"{adapter}: has no tokenizer of its own, so its {listed(unused)} goes unused")
    saved = unwrapped(read_tensors(adapter / adapter_files(names)[0]), adapter)
    return _merged(checkpoint, saved, adapter)


def _merged(checkpoint: Checkpoint, adapter: dict[str, Tensor], folder: Path) -> Checkpoint:
    config = adapters.read_adapter_config(folder)
    checkpoint = _with_true_config(checkpoint)
    embedding, tied = _embedding(checkpoint.config)
    tensors = adapters.merged(
        checkpoint.tensors, adapter, config, (embedding, HEAD) if tied else None
    )
    return replace(checkpoint, tensors=tensors)


def _with_true_config(checkpoint: Checkpoint) -> Checkpoint:
    """As in transformers, a tied pair may be under either name, and is untied if it differs."""
    name, tied = _embedding(checkpoint.config)
    tensors, values = dict(checkpoint.tensors), dict[str, Any](checkpoint.config.values)
    values.pop("quantization_config", None)
    held = by_bare_name(tensors)
    embedding, head = held.get(bare(name)), held.get(HEAD)
    if tied and head:
        if embedding is None:
            embedding = tensors[name] = replace(tensors.pop(head.name), name=name)
        elif same_values(embedding, head):
            del tensors[head.name]
        else:
            values["tie_word_embeddings"] = False
            warn(
                f"{checkpoint.source}: config.json ties the head to the embedding, but the two "
                "differ; like transformers, keeping both"
            )
    if embedding and values.get("vocab_size", embedding.rows) != embedding.rows:
        if not checkpoint.adapter:
            warn(
                f"{checkpoint.source}: config.json has a vocab_size of {values['vocab_size']!r:.20}"
                f", but the embedding has {embedding.rows} rows; going by the embedding"
            )
        values["vocab_size"] = embedding.rows
    return replace(checkpoint, config=Config(checkpoint.config.source, values), tensors=tensors)


def _embedding(config: Config) -> tuple[str, bool]:
    """Its name in the checkpoint, and whether it serves as the head too."""
    rows = arch.from_config(config, "native").written_rows()
    head = rows.get("output.weight")
    return rows["token_embd.weight"].sources[0], not (head and HEAD in head.sources)


def _last_name(folder: Path) -> str:
    """A link keeps its own name; `.` and `..` have their folder's."""
    return (folder if folder.name not in ("", "..") else folder.resolve()).name
