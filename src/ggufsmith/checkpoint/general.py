"""The `general.*` keys: what a model is called, where it is from, and how it likes to sample."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.arch.schema import conformed
from ggufsmith.checkpoint.card import card_fields, texts_of
from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.checkpoint.provenance import provenance
from ggufsmith.checkpoint.tokenizer.source import read_chat_templates, read_source
from ggufsmith.container import Metadata, Tensor
from ggufsmith.errors import Error, notices, warn
from ggufsmith.files import name_as_text, read_json
from ggufsmith.quantities import checked
from ggufsmith.text.keys import (
    PHI3_NAME,
    PHI3_UNSTRIPPED,
    SAMPLING_KEYS,
    SUPPRESSED_IDS,
    Flag,
    has_phi3_tokens,
)

# Model card field -> key.
_CARD_LISTS = {"tags": "general.tags", "language": "general.languages"}


def general_keys(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], tokens: list[str]
) -> Metadata:
    parameters = sum(math.prod(tensor.shape) for tensor in tensors.values())
    metadata: Metadata = {
        "general.type": "model",
        "general.name": _name(checkpoint, tokens),
        "general.size_label": size_label(parameters),
    }
    metadata |= provenance(checkpoint.folder, checkpoint.adapter)
    card = card_fields(checkpoint.folder)
    for field, key in _CARD_LISTS.items():
        given = card.get(field)  # people also write a list on one line, without its brackets
        if texts := texts_of(re.split(r"\s*,\s*", given) if isinstance(given, str) else given):
            metadata[key] = texts
    return metadata


def generation_config(checkpoint: Checkpoint) -> Config:
    """An adapter's own comes first."""
    folders = filter(None, (checkpoint.adapter, checkpoint.folder))
    paths = (folder / "generation_config.json" for folder in folders)
    found = (Config(str(path), read_json(path)) for path in paths if path.exists())
    return next(found, Config("generation_config.json", {}))


def sampling_keys(checkpoint: Checkpoint) -> Metadata:
    config = generation_config(checkpoint)
    settings = {
        name: _advice(config, name, int if kind is np.int32 else float)
        for name, (_, kind) in SAMPLING_KEYS.items()
    }
    samples = _advice(config, "do_sample", bool)
    if samples is False:
        settings["temperature"] = 0
    elif samples and settings["temperature"] is None:
        settings["temperature"] = 1
    keys: Metadata = {
        key: kind(settings[name])
        for name, (key, kind) in SAMPLING_KEYS.items()
        if settings[name] is not None
    }
    listed = config.values.get("suppress_tokens")
    listed = listed if isinstance(listed, list) else []
    if ids := [id for id in listed if type(id) is int and 0 <= id < 1 << 31]:
        keys[SUPPRESSED_IDS] = np.array(ids, np.int32)
    return keys


def _advice(config: Config, name: str, kind: type) -> Any:
    """A default for sampling is no part of the model, so a bad one stops nothing."""
    try:
        value = conformed(config.values.get(name), (kind, None), config.source, name, loose=True)
        if value is None or (name, value) == ("top_k", -1):  # vLLM's way to set none
            return None
        checked(f"{config.source}: {name}", value, float, 0, (1 << 31) - 1)
        return value
    except Error as error:
        warn(f"{error}, or the file will have no default for it")
        return None


def size_label(parameters: int) -> str:
    """135M, 1.1B, 69B."""
    scale, unit = next(
        (s, u) for s, u in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if max(1, parameters) >= s
    )
    count = parameters / scale
    return f"{count:.{int(count < 10)}f}{unit}"


def _name(checkpoint: Checkpoint, tokens: list[str]) -> str:
    """llama.cpp applies Phi-3's tokenizer rule by the name, which must say so only if it holds."""
    name = name_as_text(checkpoint.name)
    found = PHI3_NAME.search(name)
    if has_phi3_tokens(tokens) and _strips_as_phi3(checkpoint):
        return name if found else f"{name} (Phi-3)"
    if found:
        warn(
            f"{name}: llama.cpp would take it for a {found[0]}, so general.name gets a space there"
        )
    return PHI3_NAME.sub(r"\1 3", name)


def _strips_as_phi3(checkpoint: Checkpoint) -> bool:
    """Whether most markers swallow the whitespace after them; those that a chat uses, if any."""
    folder = checkpoint.tokenizer_folder
    with notices():  # they were given when the vocabulary was read
        source = read_source(folder, checkpoint.config.values)
        template = read_chat_templates(folder, source.settings).get("default", "")
    markers = [t for t in source.added.by_id.values() if t.content not in PHI3_UNSTRIPPED]
    markers = [token for token in markers if token.content in template] or markers
    return 2 * sum(Flag.RSTRIP in token.flags for token in markers) > len(markers)
