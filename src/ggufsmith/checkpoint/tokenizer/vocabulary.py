"""A checkpoint's tokenizer as GGUF keys.

The standard keys say what the checkpoint's files say, as far as llama.cpp can follow. Our own add
whatever else it takes to get transformers' ids.
"""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.arch.config import Config
from ggufsmith.arch.schema import conformed
from ggufsmith.checkpoint.hub import shown_name
from ggufsmith.checkpoint.tokenizer.advice import better_file, oddities
from ggufsmith.checkpoint.tokenizer.pieces import FROM_THE_BASE, TEKKEN, Merges, parsing
from ggufsmith.checkpoint.tokenizer.schemas import read_settings
from ggufsmith.checkpoint.tokenizer.source import SourceTokenizer, read_chat_templates, read_source
from ggufsmith.checkpoint.tokenizer.steps import UnknownRuleError, recognize
from ggufsmith.checkpoint.tokenizer.unknown import BYTE_PIECES
from ggufsmith.container import Metadata
from ggufsmith.errors import Error, listed, notices, warn
from ggufsmith.files import optional_json
from ggufsmith.text import keys
from ggufsmith.text.keys import Flag, TokenType
from ggufsmith.text.merging import BYTE_ALPHABET
from ggufsmith.text.rules import SPACE, Rules
from ggufsmith.text.splits import SPLITS
from ggufsmith.text.stops import MARKER, turn_end_id
from ggufsmith.text.template import start_renderer
from ggufsmith.text.word_pieces import stored_piece

# Publishers round an embedding's rows up to a multiple of this or more, which adds few of them.
_ROW_STEP, _MOST_PADDING = 32, 0.01
_MEDIA_ROLES = ("image_token", "audio_token", "video_token")
# transformers takes the space out of "a , b" only with both. llama.cpp does unless a key forbids.
_CLEANING = (
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    "clean_up_tokenization_spaces",
)


def read_vocabulary(folder: Path, config: Mapping[str, Any], rows: int) -> Metadata:
    """All the tokenizer keys for a checkpoint whose embedding has `rows` rows.

    `config` is the content of config.json.
    """
    settings = read_settings(folder / "tokenizer_config.json")
    if settings.get("chat_template") or (folder / "chat_template.jinja").exists():
        start_renderer()  # for `_stop_ids`
    source = read_source(folder, config)
    if source.steps.word_piece:
        return _word_piece_keys(source, _fitted_tokens(source, rows))
    with parsing(source.pieces.path):
        metadata = _rule_keys(source)
    tokens = _fitted_tokens(source, rows)
    named = _named_ids(source, config, rows)
    templates = read_chat_templates(folder, source.settings)
    if source.pieces.path.name == TEKKEN and not templates:
        warn(
            f"{source.pieces.path}: holds no chat template, so the file will take only plain "
            "prompts; for chats, put the model's chat_template.jinja beside it"
        )
    with notices() if source.is_embedder else nullcontext():  # it has no text to stop
        stop_ids = _stop_ids(source, config, tokens, templates.get("default"))

    metadata |= _token_keys(source, tokens, stop_ids, templates.get("default", ""))
    metadata |= _merge_keys(source, tokens)
    metadata |= {keys.NAMED_IDS[role]: id for role, id in named.items()}
    metadata |= {keys.ADD_BOS: bool(source.before), keys.ADD_EOS: bool(source.after)}
    # llama.cpp stops at three ids besides the spellings that it knows.
    others = [id for id in stop_ids if id != named.get("eos_token")]
    others[1:] = sorted(others[1:], key=lambda id: tokens[id] in keys.WELL_KNOWN_STOPS)
    metadata |= dict(zip((keys.EOT_ID, keys.EOM_ID), others, strict=False))
    metadata[keys.OWN_STOP_IDS] = np.array(sorted(stop_ids), np.uint32)
    if unnamed := [role for role in named if role not in source.added.named]:
        metadata[keys.OWN_UNNAMED] = unnamed
    metadata[keys.OWN_VERSION] = keys.VERSION
    return metadata | _template_keys(templates)


def _word_piece_keys(source: SourceTokenizer, tokens: list[str]) -> Metadata:
    stored = [token and stored_piece(token) for token in tokens]
    types = np.full(len(tokens), TokenType.NORMAL, np.int32)
    flags, pieces = np.zeros(len(tokens), np.uint8), set(stored)
    for id, token in source.added.by_id.items():
        if id < len(tokens):
            types[id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
            # llama.cpp finds a word in any case only as a piece, and a marker only as spelled.
            is_word = not token.special and token.content.isalnum()
            is_taken = token.content in pieces or token.content.startswith(SPACE)
            stored[id] = SPACE * (is_word or is_taken) + token.content
            is_piece = source.pieces.tokens[id : id + 1] == [token.content]
            flags[id] = token.flags | (
                0 if token.special else Flag.ADDED if is_piece else Flag.NO_PIECE
            )
    taken: set[str] = set()
    for id in range(len(stored)):
        while not stored[id] or stored[id] in taken:  # llama.cpp aborts on a repeated token
            stored[id], types[id] = f"{stored[id]}[PAD{id}]", TokenType.UNUSED
        taken.add(stored[id])
    for notice in source.added.notices:
        warn(notice)
    named = source.added.named | {"bos_token": source.before[0], "eos_token": source.after[0]}
    if named["unk_token"] >= len(tokens):
        way_out = "use the tokenizer that this model was trained with"
        raise Error("the embedding has no row for its unk_token", way_out, file=source.pieces.path)
    (normalizer,) = source.steps.normalizers
    if not (normalizer["lowercase"] and normalizer["strip_accents"]):
        warn(
            f"{source.pieces.path}: keeps capitals or accents, which llama.cpp b9222 drops "
            "whatever the file says; for that runtime, use a newer one"
        )
    return {
        keys.MODEL: keys.WORD_PIECE,
        keys.PRE: "default",
        keys.LOWERCASE: normalizer["lowercase"],
        keys.STRIP_ACCENTS: normalizer["strip_accents"],
        keys.TOKENS: stored,
        keys.TYPES: types,
        **({keys.OWN_FLAGS: flags} if flags.any() else {}),
        **{
            key: named[role]
            for role, key in keys.NAMED_IDS.items()
            if named.get(role, len(tokens)) < len(tokens)
        },
        keys.SEPARATOR_ID: named["eos_token"],
        keys.ADD_BOS: True,
        keys.ADD_EOS: True,
        keys.OWN_VERSION: keys.VERSION,
    }


def _rule_keys(source: SourceTokenizer) -> Metadata:
    path = source.pieces.path
    try:
        rules = recognize(source.steps)
        saved = recognize(source.saved_steps)
    except UnknownRuleError as error:
        raise Error(
            f"its rule {error} is not supported",
            "convert it with llama.cpp, which knows more rules, or if it is not this model's own, "
            f"copy the tokenizer files {FROM_THE_BASE}",
            file=path,
        ) from error
    to_bytes = source.fallback.to_bytes or bool(rules.pre)  # byte-level BPE has no such rule
    rules = replace(rules, byte_fallback=to_bytes, unknown=source.fallback.rule)
    for oddity in oddities(source, rules, saved):
        warn(oddity)
    prefixed = not saved.pre and rules.space_prefix != "none"
    pre = saved.pre and (SPLITS[saved.pre].stock_name or saved.pre)
    settings = Config(str(path.with_name("tokenizer_config.json")), source.settings)
    model = keys.BYTE_LEVEL if pre else keys.GEMMA4 if source.is_gemma4 else keys.SENTENCEPIECE
    standard = asdict(Rules.standard(model, pre, prefixed))
    return {
        keys.MODEL: model,
        keys.PRE: pre or (model if source.is_gemma4 else "default"),
        keys.ADD_SPACE_PREFIX: prefixed,
        keys.CLEAN_SPACES: all(settings.optional(name, bool) for name in _CLEANING),
        **{keys.OWN + name: rule for name, rule in asdict(rules).items() if rule != standard[name]},
    }


def _fitted_tokens(source: SourceTokenizer, rows: int) -> list[str]:
    """One string a row, which is empty where no file names the row."""
    name, added = shown_name(source.pieces.path.parent), source.added.by_id
    tokens = source.pieces.tokens[:rows]
    tokens += [""] * (rows - len(tokens))
    lost = {id: token for id, token in enumerate(source.pieces.tokens[rows:], rows) if token}
    needed = set(BYTE_ALPHABET) if source.steps.byte_level else BYTE_PIECES | {SPACE}
    loses_alphabet = not needed.isdisjoint(lost.values())
    # A text model often shares its tokenizer with a sibling that sees, and has no row for these.
    media = {source.added.named.get(role) for role in _MEDIA_ROLES}
    for id, token in added.items():
        if id < rows:
            tokens[id] = token.content
        elif id not in media:
            lost[id] = token.content
    names = listed([repr(token[:40]) for token in lost.values()])
    unnamed = tokens.count("")
    cure = better_file(source, rows) if lost or unnamed else ""
    if loses_alphabet or not all(0 <= id < rows for id in source.before + source.after):
        raise Error(
            f"the embedding has only {rows} rows, which leaves out tokens that ordinary text "
            f"needs ({names})",
            cure or "use the tokenizer that this model was trained with",
            file=name,
        )
    if lost:
        warn(
            f"{name}: the embedding has {rows} rows, so {len(lost)} of the tokenizer's tokens "
            f"are left out ({names}); their text will be split into other tokens"
            + (cure and f"; {cure}")
        )
    is_padding = rows % _ROW_STEP == 0 and unnamed <= rows * _MOST_PADDING and not cure
    if unnamed and not is_padding:
        warn(
            f"{name}: no tokenizer file names {unnamed} of the embedding's {rows} rows; "
            "they become placeholders that are never printed" + (cure and f"; {cure}")
        )
    return tokens


def configured_ids(settings: Mapping[str, Any], key: str, source: object) -> list[int]:
    """A config gives one id or a list."""
    saved = conformed(settings.get(key), (int, [(int, None)], None), source, key, loose=True)
    return [id for id in (saved if isinstance(saved, list) else [saved]) if id is not None]


def _with_rows(ids: list[int], rows: int) -> list[int]:
    """A config often has a default that the model has no row for."""
    return [id for id in ids if 0 <= id < rows]


def _named_ids(source: SourceTokenizer, config: Mapping[str, Any], rows: int) -> dict[str, int]:
    named = {role: id for role, id in source.added.named.items() if id < rows}
    if (unknown := source.fallback.id) is not None and unknown < rows:
        named["unk_token"] = unknown
    named |= dict(zip(["bos_token"], source.before, strict=False))
    named |= dict(zip(["eos_token"], source.after, strict=False))
    path = source.pieces.path.with_name("config.json")
    # Without these two, llama.cpp would take an arbitrary token for them.
    for role, other in (("eos_token", "bos_token"), ("bos_token", "eos_token")):
        ids = _with_rows(configured_ids(config, f"{role}_id", path), rows)
        if role not in named and (ids or other in named):
            named[role] = ids[0] if ids else named[other]
    return {role: named[role] for role in keys.NAMED_IDS if role in named}


def _stop_ids(
    source: SourceTokenizer, config: Mapping[str, Any], tokens: list[str], template: str | None
) -> list[int]:
    """The end of a turn first."""
    folder, rows = source.pieces.path.parent, len(tokens)
    name = shown_name(folder)
    named = {role: id for role, id in source.added.named.items() if id < rows}
    path = folder / "generation_config.json"  # as in transformers, it wins
    configured = _with_rows(configured_ids(optional_json(path), "eos_token_id", path), rows)
    path = folder / "config.json"
    configured = configured or _with_rows(configured_ids(config, "eos_token_id", path), rows)
    turn_end = None
    if template:
        spelled = {role: tokens[id] for role, id in named.items()}
        added = {token.content: id for id, token in source.added.by_id.items() if id < rows}
        turn_end = turn_end_id(template, spelled, added, name)
    found = [id for id in (turn_end, named.get("eos_token")) if id is not None]
    ids = list(dict.fromkeys(found + configured))
    if unnamed := [str(id) for id in configured if not tokens[id]]:
        warn(
            f"{name}: the model's settings stop at id {listed(unnamed)}, which no tokenizer file "
            "names; if tokens were added in training, use the tokenizer that was saved with them"
        )
    expected = configured or found[-1:]
    if missing := [id for id in found if id not in expected]:
        origin = "chat template" if missing[0] == turn_end else "tokenizer"
        warn(
            f"{name}: the {origin} ends text with {tokens[missing[0]]!r}, but the model's "
            f"settings stop at {listed([repr(tokens[id]) for id in expected])}; "
            "the converted file stops at each of them"
        )
    return ids


def _token_keys(
    source: SourceTokenizer, tokens: list[str], stop_ids: list[int], template: str
) -> Metadata:
    byte_level = source.steps.byte_level
    types = np.full(len(tokens), TokenType.NORMAL, np.int32)
    flags = np.zeros(len(tokens), np.uint8)
    stored, taken = list(tokens), set(tokens)

    def store_unique(id: int, text: str) -> None:
        while text in taken:  # llama.cpp aborts on a repeated token
            text += "_"
        taken.add(text)
        stored[id] = text

    for id in [id for id, token in enumerate(tokens) if not token or token in BYTE_PIECES]:
        if not tokens[id]:
            types[id] = TokenType.UNUSED
            store_unique(id, f"[PAD{id}]")
        elif not byte_level:
            types[id] = TokenType.BYTE
    for id, token in source.added.by_id.items():
        if id >= len(tokens):
            continue
        text, flags[id] = token.content, token.flags
        is_piece = source.pieces.tokens[id : id + 1] == [text]
        # Merges are listed, so only these two could be taken for a piece.
        is_word = source.steps.ignore_merges and not token.special
        flags[id] |= Flag.NO_PIECE.value if not is_piece and (len(text) == 1 or is_word) else 0
        # Fine-tunes often leave the markers of their template without the special flag.
        marks_turns = bool(MARKER.fullmatch(text)) and text in template
        marks_turns |= id in stop_ids and not text.isspace()
        if id == source.added.named.get("unk_token") and not byte_level and id not in stop_ids:
            types[id] = TokenType.UNKNOWN
        elif source.is_gemma4 and text in keys.GEMMA4_VISIBLE:
            types[id] = TokenType.USER_DEFINED
        elif token.special or marks_turns or text in keys.ALWAYS_CONTROL:
            types[id] = TokenType.CONTROL
        elif is_piece and (types[id] == TokenType.BYTE or (byte_level and not text.isascii())):
            flags[id] |= Flag.ADDED.value  # merging yields it too, and then it stands for bytes
        else:
            types[id] = TokenType.USER_DEFINED
            # llama.cpp finds and prints such a token just as it is spelled.
            spaced = text.replace(SPACE, " ")
            if not byte_level and " " not in text and spaced not in taken:
                store_unique(id, spaced)
                flags[id] |= Flag.RESPELLED.value
    own = {keys.OWN_FLAGS: flags} if flags.any() else {}
    return {keys.TOKENS: stored, keys.TYPES: types, **own}


def _merge_keys(source: SourceTokenizer, tokens: list[str]) -> Metadata:
    pieces = source.pieces
    # A piece that is left out, or whose id an added token has taken, takes its merges along.
    kept = np.zeros(len(pieces.tokens), bool)
    kept[: len(tokens)] = True
    for id, token in source.added.by_id.items():
        if id < len(kept) and pieces.tokens[id] != token.content:
            kept[id] = False
    merges = source.merges[kept[source.merges].all(axis=1)]
    if source.steps.byte_level:
        return {keys.MERGES: _spelled(merges, tokens)}
    lacking = (int(piece[3:5], 16) for piece in BYTE_PIECES.difference(tokens))
    if any(byte > 0x7F or chr(byte) not in tokens for byte in lacking):  # Gemma's tab is itself
        warn(
            f"{pieces.path}: has no byte fallback, so llama.cpp will fail on a character that is "
            "not in the vocabulary"
        )
    if source.is_gemma4:  # a piece with a plain space is never made, and would be read as two
        return {keys.MERGES: [merge for merge in _spelled(merges, tokens) if merge.count(" ") == 1]}
    scores = _scores_from_merges(merges, len(tokens))
    if pieces.sentencepiece:
        saved = pieces.sentencepiece.scores[: len(tokens)]
        scores[: len(saved)] = saved
    return {keys.SCORES: scores, keys.OWN_MERGES: merges[:, :2].ravel()}


def _spelled(merges: Merges, tokens: list[str]) -> list[str]:
    pairs = zip(merges[:, 0].tolist(), merges[:, 1].tolist(), strict=True)
    return [f"{tokens[left]} {tokens[right]}" for left, right in pairs]


def _scores_from_merges(merges: Merges, count: int) -> NDArray[np.float32]:
    """llama.cpp makes the piece with the highest score first, whatever it is made of."""
    made, first_rank = np.unique(merges[:, 2], return_index=True)
    scores = np.full(count, -1e9, np.float32)
    scores[made] = -first_rank
    return scores


def _template_keys(templates: Mapping[str, str]) -> Metadata:
    metadata: Metadata = {}
    for name, template in templates.items():
        if name == "default":
            metadata[keys.CHAT_TEMPLATE] = template
        else:
            name = re.sub("[^A-Za-z0-9]", "_", name)
            metadata[f"{keys.CHAT_TEMPLATE}.{name}"] = template
            metadata.setdefault(keys.CHAT_TEMPLATE_NAMES, []).append(name)
    return metadata
