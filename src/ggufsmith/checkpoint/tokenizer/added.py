"""The added and special tokens of a checkpoint, which transformers spreads over four files."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.arch.schema import conformed
from ggufsmith.checkpoint.hub import shown_name
from ggufsmith.checkpoint.tokenizer.pieces import MOST_TOKENS, Pieces, parsing
from ggufsmith.checkpoint.tokenizer.schemas import read_settings
from ggufsmith.errors import listed
from ggufsmith.files import optional_json
from ggufsmith.text.keys import ADDED_TYPES, Flag, TokenType

_OPTIONS = {name: Flag[name.upper()] for name in ("lstrip", "rstrip", "single_word", "normalized")}
_SETTINGS, _DECODER = "tokenizer_config.json", "added_tokens_decoder"
_OLD_LIST, _OLD_MAP = "added_tokens.json", "special_tokens_map.json"
_SPARE = re.compile(r"|<(?!0x..>).+>|\[.+\]")  # a piece that no ordinary text needs


@dataclass(frozen=True)
class AddedToken:
    content: str
    special: bool
    flags: Flag

    @classmethod
    def of(cls, saved: str | Mapping[str, Any], special: bool = False) -> "AddedToken":
        fields: Mapping[str, Any] = {"content": saved} if isinstance(saved, str) else saved
        special = bool(fields.get("special", special))
        fields = {"normalized": not special, **fields}
        flags = Flag(sum(flag for name, flag in _OPTIONS.items() if fields.get(name)))
        return cls(fields["content"].encode().decode(), special, flags)

    @property
    def options(self) -> dict[str, bool]:
        return {name: flag in self.flags for name, flag in _OPTIONS.items()}


@dataclass(frozen=True)
class AddedTokens:
    by_id: dict[int, AddedToken]
    named: dict[str, int]  # such as "bos_token"
    notices: list[str]  # each starts with its file


def read_added_tokens(
    pieces: Pieces, settings: Mapping[str, Any], defaults: Mapping[str, str], rebuilt: bool
) -> AddedTokens:
    """`settings` is tokenizer_config.json, and `defaults` are its class's named tokens.

    A tokenizer is `rebuilt` if its class takes only the vocabulary from tokenizer.json.
    """
    folder, notices = pieces.path.parent, list[str]()
    settings = {**defaults, **settings, **_old_map(folder, settings, notices)}
    named = _named(settings)
    extra = [
        AddedToken.of(saved, special=True)
        for key in ("additional_special_tokens", "extra_special_tokens")
        for listing in [settings.get(key) or []]
        for saved in (listing.values() if isinstance(listing, dict) else listing)
    ]
    special = {token.content: token for token in [*extra, *named.values()]}
    declared = _declared(pieces, settings, special, rebuilt, notices)

    wanted = {token.content for token in declared.values()} | special.keys()
    ids = {token: id for id, token in enumerate(pieces.tokens) if token in wanted}
    by_id: dict[int, AddedToken] = {}
    next_id, renumbered = len(pieces.tokens), False
    for id, token in sorted(declared.items()):
        if not 0 <= id < MOST_TOKENS:
            raise ValueError(f"the added token {token.content!r} has the id {id}")
        if not token.content:
            continue
        if token.content not in ids:
            if id != next_id and not renumbered:
                renumbered = True
                notices.append(
                    f"{shown_name(folder)}: the added token {token.content!r} keeps the id {id} "
                    f"that the files give it, where transformers would renumber it to {next_id}"
                )
            ids[token.content], next_id = id, max(next_id, id + 1)
        by_id[ids[token.content]] = token
    ids = {text: id for text, id in ids.items() if id not in by_id or by_id[id].content == text}
    for token in [*named.values(), *extra]:
        if token.content not in ids:
            ids[token.content], next_id = next_id, next_id + 1
        by_id.setdefault(ids[token.content], token)
    for token in named.values():
        by_id[ids[token.content]] = replace(by_id[ids[token.content]], special=True)
    return AddedTokens(by_id, {role: ids[token.content] for role, token in named.items()}, notices)


def _named(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    return {
        role: AddedToken.of(saved, special=True)
        for role, saved in settings.items()
        if role.endswith("_token") and saved and isinstance(saved, str | dict)
    }


def _old_map(folder: Path, settings: Mapping[str, Any], notices: list[str]) -> dict[str, Any]:
    """transformers 5 neither writes nor removes this file, and yet lets it overrule its own."""
    if _DECODER in settings:
        return {}
    path, newer = folder / _OLD_MAP, _named(settings)
    saved = read_settings(path)
    with parsing(path):
        older = _named(saved)
    if changed := [
        f"{role} {token.content!r:.40} for {newer[role].content!r:.40}"
        for role, token in older.items()
        if role in newer and token.content != newer[role].content
    ]:
        notices.append(
            f"{path}: overrules {_SETTINGS}, as it does in transformers, with {listed(changed)}; "
            "if it is left over from an earlier save, delete it"
        )
    return saved


def _declared(
    pieces: Pieces,
    settings: Mapping[str, Any],
    special: Container[str],
    rebuilt: bool,
    notices: list[str],
) -> dict[int, AddedToken]:
    """The tokens that some file gives an id. Where files differ, the later one counts."""
    folder, own = pieces.path.parent, {}
    if model := pieces.sentencepiece:
        for id in np.flatnonzero(np.isin(model.types, ADDED_TYPES)).tolist():
            is_special = model.types[id] != TokenType.USER_DEFINED
            own[id] = AddedToken(pieces.tokens[id], bool(is_special), Flag(0))
    with parsing(pieces.path):
        entries = (pieces.pipeline or {}).get("added_tokens") or []
        saved = {entry["id"]: AddedToken.of(entry) for entry in entries}
    with parsing(folder / _SETTINGS):
        newest = {int(id): AddedToken.of(t) for id, t in (settings.get(_DECODER) or {}).items()}
    with parsing(path := folder / _OLD_LIST):
        pairs = conformed(optional_json(path), {"*": int}, path, loose=True).items()
        oldest = {id: AddedToken.of(text, special=text in special) for text, id in pairs}

    def displaces_a_piece(id: int, token: AddedToken) -> bool:
        piece = pieces.tokens[id] if 0 <= id < len(pieces.tokens) else ""
        return not (piece == token.content or id in own or id in saved or _SPARE.fullmatch(piece))

    def leave_out(name: str, tokens: dict[int, AddedToken], ids: list[int], cure: str) -> None:
        if names := [f"{tokens.pop(id).content!r:.40} as {id}" for id in ids]:
            notices.append(
                f"{folder / name}: lists {listed(names)}, which the other tokenizer files do not "
                f"bear out, so that is ignored; if it is left over from an earlier save, {cure}"
            )

    # Beside a tokenizer.model, this list is the only way to give a piece a new meaning.
    stale = [id for id, token in newest.items() if not model and displaces_a_piece(id, token)]
    leave_out(_SETTINGS, newest, stale, f"remove its {_DECODER}")
    if _DECODER in settings and rebuilt:
        new = (t for id, t in saved.items() if id >= len(pieces.tokens) and id not in newest)
        if lacking := [f"{t.content!r:.40}" for t in new if t.content not in special]:
            notices.append(
                f"{folder / _SETTINGS}: lacks {listed(lacking)}, which transformers therefore "
                f"drops and the converted file keeps; to have them agree, remove its {_DECODER}"
            )
    later = own | saved | newest
    texts = {token.content for token in later.values()}
    stale = [
        id
        for id, token in oldest.items()
        if not (id in later and later[id].content == token.content)
        and (_DECODER in settings or id in saved or token.content in texts
             or displaces_a_piece(id, token))
    ]  # fmt: skip
    leave_out(_OLD_LIST, oldest, stale, "delete it")
    return own | ({} if _DECODER in settings else oldest) | saved | newest
