"""The changes to a file's keys that a user asks for, each in the type that llama.cpp wants."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.container import Metadata, Weights
from ggufsmith.container.values import ALIGNMENT, PLAIN_NUMBERS
from ggufsmith.errors import Error, notices
from ggufsmith.files import read_json, read_text
from ggufsmith.legacy.outdated import known_architecture
from ggufsmith.text import keys
from ggufsmith.text.stops import turn_end_id
from ggufsmith.text.table import TokenTable
from ggufsmith.text.template import render_template

# A value of the type that a standard key has, where its text would not tell: 1.0 may be a version.
_STANDARD: dict[str, Any] = {
    r"general\.sampling\.(top_k|penalty_last_n|mirostat)": np.int32(0),
    r"general\.sampling\.(?!sequence).*": np.float32(0),
    r"[^.]+\.(rope\.(freq_base.*|scale_linear|scaling\.((attn_)?factor|yarn_(?!truncate).*))"
    r"|.*(epsilon|softcapping))": np.float32(0),
    r"general\.(.*\.)?(name|author|version|organization|basename|finetune|description|license"
    r"|size_label|quantized_by|uuid|doi|link|(repo_)?url)|tokenizer\.chat_template(\..*)?"
    r"|tokenizer\.ggml\.(model|pre)": "",
    r"general\.(tags|languages|datasets)|tokenizer\.chat_templates": [],
    r"tokenizer\.ggml\.(add_.*|clean_spaces|remove_extra_whitespaces)": np.False_,
    r"tokenizer\.ggml\..*_token_id|general\.(file_type|quantization_version|.*\.count)"
    r"|[^.]+\.((context|embedding)_length|block_count|vocab_size|attention\.sliding_window"
    r"|rope\.(dimension_count|scaling\.original_context_length))": np.uint32(0),
}
# Only a hyperparameter may be either one number or a list, with one for each layer.
_FIXED_FORM = ("general.", "tokenizer.")


def with_settings(weights: Weights, settings: Mapping[str, Any]) -> Weights:
    """None removes a key. A value takes the type that its key has, and text is parsed into it."""
    metadata = dict(weights.metadata)
    settings = {key if key in metadata else _utf8(key, key): v for key, v in settings.items()}
    for key, value in settings.items():
        if not key or len(key) > 255 or key == ALIGNMENT or key.startswith("split."):
            raise Error(
                f"the key {key!r:.80} cannot be changed", "name another", file=weights.source
            )
        if value is not None:
            standard = (like for form, like in _STANDARD.items() if re.fullmatch(form, key))
            metadata[key] = _typed(key, value, metadata.get(key, next(standard, None)))
        elif metadata.pop(key, None) is None:
            raise Error(f"has no key {key}", "`ggufsmith inspect` lists them", file=weights.source)
    edited = replace(weights, metadata=metadata)
    # llama.cpp wants each hyperparameter in exactly its type, and 10000 does not look like a float.
    declared = architecture.metadata() if (architecture := known_architecture(edited)) else {}
    for key in settings.keys() & metadata.keys() & declared.keys() - weights.metadata.keys():
        metadata[key] = declared[key]
    _check_tokenizer_keys(edited, settings)
    return edited


def with_fitting_stops(before: Weights, edited: Weights) -> Weights:
    """Refuses an edit that breaks the tokenizer, and lets the stop tokens follow a new template."""
    try:
        with notices():
            old = TokenTable(before)
    except Error:  # a tokenizer that we do not run is not ours to judge
        return edited
    with notices():
        table = TokenTable(edited)
    stops = None if table.recorded_stop_ids is None else set(table.recorded_stop_ids.tolist())
    changes: Metadata = {}
    if stops and old.named.get("eos_token") != table.named.get("eos_token"):
        stops.discard(old.named.get("eos_token"))
    if table.chat_template not in ("", old.chat_template):
        named = table.named_tokens()
        question = [{"role": "user", "content": "Hello"}]
        render_template(table.chat_template, question, named, True, edited.source)
        turn_end = turn_end_id(table.chat_template, named, table.added_ids(), edited.source)
        if turn_end is not None and turn_end not in table.end_ids:
            changes[keys.EOT_ID] = turn_end
    if stops is not None:
        changes[keys.OWN_STOP_IDS] = np.array(sorted(stops), np.uint32)
    return replace(edited, metadata=edited.metadata | changes)


def number_keys(weights: Weights, given: dict[str, float]) -> Metadata:
    if not given:
        return {}
    name = weights.metadata.get("general.architecture")
    plain_norm = f"{name}.attention.layer_norm_epsilon"
    names = {
        "context": f"{name}.context_length",
        "rope_base": f"{name}.rope.freq_base",
        "epsilon": plain_norm
        if plain_norm in weights.metadata
        else f"{name}.attention.layer_norm_rms_epsilon",
    }
    return {names[option]: v if option == "context" else float(v) for option, v in given.items()}


def read_template(path: Path) -> str:
    """A Jinja file, or a tokenizer_config.json. It has to render a first message."""
    template = read_json(path).get("chat_template") if path.suffix == ".json" else read_text(path)
    if not isinstance(template, str) or "messages" not in template:
        raise Error(
            "holds no chat template", "name a Jinja file that renders `messages`", file=path
        )
    named = dict.fromkeys(keys.NAMED_IDS, "")
    render_template(template, [{"role": "user", "content": "Hello"}], named, True, str(path))
    return template


def _typed(key: str, value: Any, old: Any) -> Any:
    value = _utf8(key, value) if isinstance(value, str) else value
    parsed = _parsed(value) if isinstance(value, str) and not isinstance(old, str) else value
    is_texts = isinstance(parsed, list) and all(isinstance(item, str) for item in parsed)
    if is_texts and isinstance(old, list | None):
        held = set(old or ())  # old vocabularies have tokens that are bare bytes
        return [text if text in held else _utf8(key, text) for text in parsed]
    if not isinstance(old, str | list):
        with suppress(ValueError, TypeError, ArithmeticError):
            numbers = _numbers(parsed, old)
            if old is None or numbers.ndim == np.ndim(old) or not key.startswith(_FIXED_FORM):
                return numbers
    if isinstance(value, str) and isinstance(old, str | None):
        return value
    kind = type(old).__name__ if isinstance(old, str | list | None) else _dtype(old).name
    way_out = 'write it as ["one", "two"]' if kind == "list" else "give one that does"
    kind = f"list of {kind}" if isinstance(old, np.ndarray) else kind
    raise Error(f"{key}: {value!r:.60} does not fit the key's type ({kind})", way_out)


def _utf8(key: str, text: str) -> str:
    """Python passes on the bytes of an argument that its locale cannot read. They may be UTF-8."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise Error(f"{key!a}: {text!a:.60} is not Unicode text", "use UTF-8") from None


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return text


def _numbers(value: Any, old: Any) -> Any:
    given = np.array(value)
    if old is not None:
        dtype = _dtype(old)
    else:
        whole = np.dtype(np.int32 if given.ndim or (given < 0).any() else np.uint32)
        if given.dtype.kind in "iu" and (given.astype(whole) != given).any():
            whole = given.dtype
        dtype = np.dtype({"b": np.bool_, "f": np.float32}.get(given.dtype.kind, whole))
    with np.errstate(over="raise", invalid="raise"):
        stored = given.astype(dtype)
    if given.dtype.kind not in "biuf" or given.ndim > 1:
        raise ValueError
    exact = stored == given
    if dtype.kind == "f":
        exact = np.isfinite(stored) & ((stored == 0) == (given == 0))
    items = value if isinstance(value, list | tuple) else ()
    has_switch = given.dtype.kind == "b" or any(isinstance(item, bool) for item in items)
    if not exact.all() or (has_switch and dtype.kind != "b"):
        raise ValueError
    return stored[()]


def _dtype(number: Any) -> np.dtype[Any]:
    return np.asarray(number, PLAIN_NUMBERS.get(type(number))).dtype


def _check_tokenizer_keys(weights: Weights, changed: Mapping[str, Any]) -> None:
    metadata: Metadata = weights.metadata
    tokens = metadata.get(keys.TOKENS)
    if not isinstance(tokens, list):
        return
    for key in changed.keys() & metadata.keys():
        if key in (keys.TYPES, keys.SCORES) and np.shape(metadata[key]) != (len(tokens),):
            raise Error(f"{key}: needs a list of {len(tokens)} numbers, one for each token")
        if key.startswith("tokenizer.ggml.") and key.endswith("_token_id"):
            id = metadata[key]
            if not (isinstance(id, np.integer) and 0 <= id < len(tokens)):
                raise Error(f"{key}: {id} is no token's id", f"ids are 0 to {len(tokens) - 1}")
