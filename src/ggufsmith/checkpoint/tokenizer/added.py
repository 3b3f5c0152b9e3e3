"""The added and special tokens of a checkpoint, which transformers spreads over four files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggufsmith.checkpoint.tokenizer.pieces import MOST_TOKENS, Pieces
from ggufsmith.files import optional_json
from ggufsmith.text.keys import ADDED_TYPES, Flag, TokenType

_OPTIONS = {name: Flag[name.upper()] for name in ("lstrip", "rstrip", "single_word", "normalized")}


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
    notices: list[str]


def read_added_tokens(
    pieces: Pieces, settings: Mapping[str, Any], defaults: Mapping[str, str]
) -> AddedTokens:
    """`settings` is tokenizer_config.json, and `defaults` are its class's named tokens."""
    folder = pieces.path.parent
    old_map = optional_json(folder / "special_tokens_map.json")
    newer = (old_map, settings) if "added_tokens_decoder" in settings else (settings, old_map)
    settings = {**defaults, **newer[0], **newer[1]}
    named = {
        role: AddedToken.of(saved, special=True)
        for role, saved in settings.items()
        if role.endswith("_token") and saved and isinstance(saved, str | dict)
    }
    extra = [
        AddedToken.of(saved, special=True)
        for key in ("additional_special_tokens", "extra_special_tokens")
        for listing in [settings.get(key) or []]
        for saved in (listing.values() if isinstance(listing, dict) else listing)
    ]
    special = {token.content: token for token in [*extra, *named.values()]}
    declared = dict(_declared(pieces, settings, special))

    wanted = {token.content for token in declared.values()} | special.keys()
    ids = {token: id for id, token in enumerate(pieces.tokens) if token in wanted}
    by_id: dict[int, AddedToken] = {}
    notices: list[str] = []
    next_id = len(pieces.tokens)
    for id, token in sorted(declared.items()):
        if not 0 <= id < MOST_TOKENS:
            raise ValueError(f"the added token {token.content!r} has the id {id}")
        if not token.content:
            continue
        if token.content not in ids:
            if id != next_id and not notices:
                notices.append(
                    f"the added token {token.content!r} keeps the id {id} that the files give it, "
                    f"where transformers would renumber it to {next_id}"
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


def _declared(
    pieces: Pieces, settings: Mapping[str, Any], special: Mapping[str, AddedToken]
) -> Iterator[tuple[int, AddedToken]]:
    """The tokens that some file gives an id. Where files differ, the later one counts."""
    if model := pieces.sentencepiece:
        for id in np.flatnonzero(np.isin(model.types, ADDED_TYPES)).tolist():
            is_special = model.types[id] != TokenType.USER_DEFINED
            yield id, AddedToken(pieces.tokens[id], bool(is_special), Flag(0))
    for content, id in optional_json(pieces.path.parent / "added_tokens.json").items():
        yield int(id), AddedToken.of(content, special=content in special)
    for saved in (pieces.pipeline or {}).get("added_tokens") or []:
        yield int(saved["id"]), AddedToken.of(saved)
    for id, saved in (settings.get("added_tokens_decoder") or {}).items():
        yield int(id), AddedToken.of(saved)
