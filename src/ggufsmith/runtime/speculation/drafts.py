"""What a user may name as a draft, and which models can be one."""

import os
from collections.abc import Callable

import numpy as np

from ggufsmith import arch
from ggufsmith.container import Weights
from ggufsmith.errors import Error
from ggufsmith.files import StrPath
from ggufsmith.text.keys import TokenType
from ggufsmith.text.table import TokenTable

LOOKUP, NONE = "lookup", "none"
Draft = Weights | str | None  # a model, one of those two words, or None for the default
_MISTAKES = {LOOKUP, NONE, "on", "off", "yes", "no", "true", "false", "auto"}


def draft_named(name: StrPath | None, read: Callable[[StrPath], Weights]) -> Draft:
    if name is None or (isinstance(name, str) and name in (LOOKUP, NONE)):
        return name
    if not isinstance(name, str | os.PathLike) or name == "" or _is_mistake(name):
        raise Error(f"the draft cannot be {name!r:.40}", f"give {LOOKUP!r}, {NONE!r} or a model")
    return read(name)


def refuse_unfit_draft(draft: Draft, weights: Weights) -> None:
    if draft not in (None, NONE):
        arch.refuse_embedder(weights, "a draft", "leave the draft out")
    if isinstance(draft, Weights):
        way_out = f"use a smaller model of the same family as {weights.source}, or {LOOKUP!r}"
        arch.refuse_embedder(draft, "a draft", way_out)
        if difference := _difference(TokenTable(draft), TokenTable(weights)):
            cause = f"the draft has another vocabulary: {difference}"
            raise Error(cause, way_out, file=draft.source)


def _is_mistake(name: StrPath) -> bool:
    """A count of guesses or a switch, which would otherwise be sought on the Hub."""
    is_word = isinstance(name, str) and (name.isdigit() or name.lower() in _MISTAKES)
    return is_word and not os.path.lexists(name)


def _difference(draft: TokenTable, table: TokenTable) -> str | None:
    """The sizes of one family often pad their vocabularies to different lengths, which is none."""
    shared = min(len(draft.tokens), len(table.tokens))
    is_used = [each.types != TokenType.UNUSED for each in (draft, table)]
    for id in np.flatnonzero(is_used[0][:shared] & is_used[1][:shared]).tolist():
        if draft.tokens[id] != table.tokens[id]:
            return f"its token {id} is {draft.tokens[id]!r:.40}, not {table.tokens[id]!r:.40}"
    if any(each[shared:].any() for each in is_used):
        return f"it has {len(draft.tokens):,} tokens, not {len(table.tokens):,}"
    return None
