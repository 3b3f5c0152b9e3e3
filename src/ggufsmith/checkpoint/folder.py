"""Opens a checkpoint: its config, and its tensors as a plain `save_pretrained` would have them.

Training wrappers are gone from the names, quantized matrices are decoded, experts are stacked, an
adapter is merged, and the config is the text model's and says truly whether the head is tied.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ggufsmith import arch
from ggufsmith.arch.config import Config
from ggufsmith.arch.embedder import POOLED_BY, Embedder
from ggufsmith.arch.registry import architectures
from ggufsmith.arch.wrappers import WRAPPED_IN, text_config
from ggufsmith.checkpoint.adapter.changes import OTHER_BASE
from ggufsmith.checkpoint.adapter.finding import is_adapter, locate_base, warn_of_unused_adapters
from ggufsmith.checkpoint.adapter.merge import merged
from ggufsmith.checkpoint.adapter.saved import (
    Adapter,
    read_adapter,
    read_settings,
    sorted_by_role,
    split_off_adapter,
)
from ggufsmith.checkpoint.card import is_reranker, warn_of_other_purpose
from ggufsmith.checkpoint.elements import same_values
from ggufsmith.checkpoint.experts import in_stacks
from ggufsmith.checkpoint.hub import has_weights, locate, locate_adapter
from ggufsmith.checkpoint.model_names import repo_id
from ggufsmith.checkpoint.modules import default_embedder, read_embedder, reranker_refusal
from ggufsmith.checkpoint.names import HEAD, bare, by_bare_name, embedding_of, unwrapped
from ggufsmith.checkpoint.packed import check_quantization, decoded, with_quantization
from ggufsmith.checkpoint.remote.streaming import WeightStream
from ggufsmith.checkpoint.runs import folder_name
from ggufsmith.checkpoint.tokenizer.pieces import VOCABULARY_FILES
from ggufsmith.checkpoint.tokenizer.source import read_source
from ggufsmith.checkpoint.tokenizer.word_pieces import WORD_LIST
from ggufsmith.checkpoint.weight_files import names_in, other_form, read_model_files
from ggufsmith.container import ByteSource, Tensor
from ggufsmith.errors import Error, Problems, listed, warn
from ggufsmith.files import StrPath, read_json

_TOKENIZER_SETTINGS = {"tokenizer_config.json", "added_tokens.json", "chat_template.jinja"}


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user named it
    folder: Path  # of the full model; with an adapter, of its base
    config: Config
    tensors: dict[str, Tensor]
    adapter: Path | None = None  # the folder of the adapter that is merged into `tensors`
    given_name: str | None = None
    embedder: Embedder | None = None  # its pooling is in `config` too
    stream: WeightStream | None = None  # that some of `tensors` come through
    # The steps on the way here, for a reference that takes them by itself.
    packed: tuple[dict[str, Tensor], Config] | None = None  # the base, before any decoding
    unmerged: tuple["Checkpoint", Adapter] | None = None  # what the last merge started from

    @property
    def name(self) -> str:
        return self.given_name or folder_name(self.adapter or self.folder)

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter's own tokenizer wins over its base's."""
        has_own = self.adapter and names_in(self.adapter) & {*VOCABULARY_FILES, WORD_LIST}
        return self.adapter if self.adapter and has_own else self.folder


def open_checkpoint(
    source: StrPath,
    revision: str | None = None,
    lora: StrPath | None = None,
    stream: WeightStream | None = None,
) -> Checkpoint:
    """`source` may be an adapter, which names its own base. Every header is read.

    With a `stream`, the full model's weights stay on the Hub, unless they are here already.
    """
    find = partial(_find, source, revision, lora, stream)
    checkpoint, base, revision = stream.patiently(find) if stream else find()
    remote: dict[str, ByteSource] = {}
    problems = Problems()
    with problems:
        arch.from_config(checkpoint.config)
    with problems:
        check_quantization(checkpoint.config)
    if repo_id(base) and (is_adapter(checkpoint.folder) or not has_weights(checkpoint.folder)):
        _stop_at(problems, checkpoint)  # before the weights are downloaded
        if stream:
            checkpoint, remote = replace(checkpoint, stream=stream), stream.open(checkpoint.folder)
        else:
            checkpoint = replace(checkpoint, folder=locate(base, revision))
    with problems:
        tensors = unwrapped(read_model_files(checkpoint.folder, remote), base)
    if problems.errors:
        _stop_at(problems, checkpoint)
    if not checkpoint.embedder:
        warn_of_other_purpose(checkpoint.adapter or checkpoint.folder, source)
    elif not any(
        (f / "modules.json").exists() for f in (checkpoint.adapter, checkpoint.folder) if f
    ):
        warn(f"{source}: has no modules.json, so it gets the mean of its tokens, not normalised")
    return _with_true_config(_with_adapter(checkpoint, tensors))


def open_settings(
    source: StrPath,
    revision: str | None = None,
    lora: StrPath | None = None,
    stream: WeightStream | None = None,
) -> Checkpoint:
    """A checkpoint's folders and config with no tensors: its weights are not fetched."""
    return _find(source, revision, lora, stream)[0]


def _find(
    source: StrPath, revision: str | None, lora: StrPath | None, stream: WeightStream | None = None
) -> tuple[Checkpoint, StrPath, str | None]:
    """The checkpoint with no tensors, and the name and revision of its full model."""
    base, folder = source, locate(source, revision, weights=False)
    adapter = None if lora is None else locate_adapter(lora)
    is_merged = False  # a cache may hold only the adapter of a merged model
    if repo_id(source) and is_adapter(folder):
        is_merged = bool(stream and stream.weight_files(folder)[1])
        folder = folder if is_merged else locate(source, revision)
    if is_adapter(folder) and not is_merged:
        if adapter:
            raise Error(
                "is an adapter itself", "name the base model, with --lora ADAPTER", file=source
            )
        adapter = folder
        base, revision, folder = locate_base(adapter)
    config = _read_config(folder, base)
    config = _config_in_training(config, adapter) if adapter else config
    return _with_embedder(Checkpoint(str(source), folder, config, {}, adapter)), base, revision


def _with_embedder(checkpoint: Checkpoint) -> Checkpoint:
    """An adapter's own modules win over its base's."""
    config, tokenizer = checkpoint.config, checkpoint.tokenizer_folder
    folders = [folder for folder in (checkpoint.adapter, checkpoint.folder) if folder]
    embedder = next(filter(None, (read_embedder(folder, tokenizer) for folder in folders)), None)
    model_type = config.values.get("model_type")
    if not embedder and model_type == "qwen3" and is_reranker(folders[0]):
        raise reranker_refusal(checkpoint.source, "remove pipeline_tag from its README.md")
    if not embedder and any(
        model_type in f.model_types for f in architectures() if not f.is_causal
    ):
        embedder = default_embedder(checkpoint.folder, tokenizer)
    if not embedder:
        return checkpoint
    pooled = Config(config.source, {**config.values, POOLED_BY: embedder.pooling})
    return replace(checkpoint, config=pooled, embedder=embedder)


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
        elif form := other_form(names_in(folder)):
            raise Error(f"has no config.json, and {form[0]}", form[1], file=source)
        else:
            way_out = "name the folder that the model was saved in"
        raise Error("has no config.json", way_out, file=source)
    if (folder / "hadamard_packing.json").exists():
        raise Error(
            "its weights expect the rotations in hadamard_packing.json, which are not implemented",
            "convert the model that it was made from",
            file=source,
        )
    return text_config(Config(str(path), with_quantization(read_json(path), folder)))


def _config_in_training(base: Config, adapter: Path) -> Config:
    """A trainer that changes the base's config, as to lengthen the context, saves it there."""
    path = adapter / "config.json"
    if not path.exists() or path.samefile(base.source):
        return base
    # How the base's weights are stored is the base's own to say.
    values = dict(text_config(Config(str(path), read_json(path))).values)
    values["quantization_config"] = base.values.get("quantization_config")
    own = Config(str(path), values)
    theirs, ours = (arch.from_config(config, "native") for config in (base, own))
    if theirs == ours:
        return base
    if (theirs.name, theirs.layers, theirs.width) != (ours.name, ours.layers, ours.width):
        raise Error(f"is of another model than {base.source}", OTHER_BASE, file=path)
    changed = [f"{name:.40}" for name in values if values[name] != base.values.get(name)]
    warn(
        f"{path}: differs from the base's ({listed(changed, 6)}), and is used as the one that the "
        "adapter was trained with; delete it to use the base's"
    )
    return own


def _with_adapter(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> Checkpoint:
    """Decode the base, and merge any adapter that was saved inside it, then the one asked for."""
    folder, config, adapter = checkpoint.folder, checkpoint.config, checkpoint.adapter
    stored, inside = split_off_adapter(tensors)
    tensors = in_stacks(decoded(stored, config, checkpoint.source), checkpoint.source)
    checkpoint = replace(checkpoint, tensors=tensors, packed=(stored, config))
    if inside:
        checkpoint = _merged(checkpoint, sorted_by_role(inside, read_settings(folder)))
    else:
        warn_of_unused_adapters(folder, adapter, checkpoint.source)
    if not adapter:
        return checkpoint
    unused = sorted(names_in(adapter) & _TOKENIZER_SETTINGS)
    if unused and checkpoint.tokenizer_folder != adapter:
        warn(f"{adapter}: has no tokenizer of its own, so its {listed(unused)} goes unused")
    return _merged(checkpoint, read_adapter(adapter))


def _merged(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    base = _with_true_config(checkpoint)
    tensors = merged(base.tensors, adapter, arch.from_config(base.config, "native"))
    return replace(base, tensors=tensors, unmerged=(base, adapter))


def _with_true_config(checkpoint: Checkpoint) -> Checkpoint:
    """As in transformers, a tied pair may be under either name, and is untied if it differs."""
    name, tied = embedding_of(arch.from_config(checkpoint.config, "native"))
    tensors, values = dict(checkpoint.tensors), dict[str, Any](checkpoint.config.values)
    values.pop("quantization_config", None)
    held = by_bare_name(tensors)
    embedding, head = held.get(bare(name)), held.get(HEAD)
    if tied and head:
        if embedding is None:
            embedding = tensors[name] = replace(tensors.pop(head.name), name=name)
        elif _are_alike(embedding, head, checkpoint.stream):
            del tensors[head.name]
        else:
            values["tie_word_embeddings"] = False
            cause = "config.json ties the head to the embedding, but the two differ"
            if checkpoint.unmerged:
                cause = "the adapter changes the tied head and embedding in different ways"
            if checkpoint.unmerged or WRAPPED_IN not in values:  # whose config need not say
                warn(f"{checkpoint.source}: {cause}; keeping both, as they run in transformers")
    if embedding and values.get("vocab_size", embedding.rows) != embedding.rows:
        if not checkpoint.adapter:
            warn(
                f"{checkpoint.source}: config.json has a vocab_size of {values['vocab_size']!r:.20}"
                f", but the embedding has {embedding.rows} rows; going by the embedding"
            )
        values["vocab_size"] = embedding.rows
    return replace(checkpoint, config=Config(checkpoint.config.source, values), tensors=tensors)


def _are_alike(embedding: Tensor, head: Tensor, stream: WeightStream | None) -> bool:
    """Training that unties them changes every row of the head, so for a plan one row will do."""
    if stream and stream.for_plan and embedding.shape == head.shape and 0 not in head.shape:
        embedding, head = (tensor.row_range(head.rows // 2, 1) for tensor in (embedding, head))
    return same_values(embedding, head)
