"""Compares a file's vocabulary, token ids and chat template with the checkpoint's."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.checkpoint.tokenizer.check import (
    fatal_tokens,
    first_difference,
    probe_texts,
    standard_keys,
    without_fatal,
)
from ggufsmith.checkpoint.tokenizer.pieces import SENTENCEPIECE, read_pieces
from ggufsmith.container import Weights
from ggufsmith.errors import Error
from ggufsmith.evaluate.verify.releases import EarlyReferenceError, is_early, too_early
from ggufsmith.evaluate.verify.report import Check
from ggufsmith.text import keys
from ggufsmith.text.keys import SPECIAL_TYPES, TokenType
from ggufsmith.text.splits import SPLITS
from ggufsmith.text.table import TokenTable
from ggufsmith.text.tokenizer import Messages, Tokenizer

_TURNS = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "What is a naïve <b>guess</b> at 2 + 2? "},
    {"role": "assistant", "content": "4.\n"},
    {"role": "user", "content": "Thanks!"},
]
# Each with whether to add the prompt for an answer.
_CHATS = [(_TURNS[1:2], True), (_TURNS[1:3], False), (_TURNS[1:], True), (_TURNS, True)]
_MOST_SPELLED = 5000
# llama.cpp's converter makes control tokens of these, whether or not they have the special flag.
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<(unused.*|pad|mask|2mass)>|\[@BOS@\]")


def check_text(file: Weights, expected: Weights, reference: Any, text: str) -> Iterator[Check]:
    """`reference` is transformers' tokenizer, and `text` one more text to try."""
    try:
        table, ours = TokenTable(file), Tokenizer(file)
        converted = Tokenizer(expected)
        problems = list(_vocabulary_problems(table, TokenTable(expected)))
        lost = sorted(converted.stop_ids - ours.stop_ids)
        # llama.cpp's converter keeps one of the configured ids, and Phi-3 has three.
        needed = {converted.eos_id, expected.metadata.get(keys.EOT_ID)}
        if missed := [id for id in lost if id in needed or keys.OWN_VERSION in file.metadata]:
            problems.append(f"it does not stop at token {missed[0]}")
        for name in (keys.SCORES, keys.OWN_MERGES) if keys.OWN_VERSION in file.metadata else ():
            if not np.array_equal(file.metadata.get(name, []), expected.metadata.get(name, [])):
                problems.append(f"{name} differs")
        detail = f"{len(ours):,} tokens and their types agree"
        if lost and not problems:
            detail += f", but it does not stop at token {lost[0]}"
            yield Check("vocabulary", True, detail, warning=True)
        else:
            yield Check.of("vocabulary", problems, detail)

        yield _check_ids(file, expected, reference, text, right_vocabulary=not problems)
    except EarlyReferenceError:
        raise
    except Error as error:
        yield Check("token ids", False, str(error))
    else:
        if not reference.chat_template:  # transformers' tokenizers do not read chat_template.json
            reference.chat_template = expected.metadata.get(keys.CHAT_TEMPLATE)
        yield _check_template(ours, converted, reference)


def _check_ids(
    file: Weights, expected: Weights, reference: Any, text: str, right_vocabulary: bool
) -> Check:
    """Another tool's file may depart from transformers where the best standard keys would too."""
    name, ours, converted = "token ids", Tokenizer(file), Tokenizer(expected)
    texts = [*probe_texts(expected.metadata), text]
    if other := _other_split(file, expected):  # it shows in the tokens that it cuts through
        spelled = (converted.decode([id]) for id in range(min(len(converted), _MOST_SPELLED)))
        texts += islice((t for t in spelled if ours.encode(t) != converted.encode(t)), 10)
    added = [(t.content, t.__getstate__()) for t in reference.added_tokens_decoder.values()]
    texts = without_fatal(texts, fatal_tokens(added))
    encoded = {t: reference(t)["input_ids"] for t in texts}
    # A token that the embedding has no row for is left out of the file, with a warning.
    encoded = {t: ids for t, ids in encoded.items() if max(ids, default=0) < len(converted)}
    difference = first_difference(ours, encoded)
    if not difference:
        detail = f"{len(encoded)} texts agree" + (other and f", but {other}")
        return Check(name, True, detail, warning=bool(other))
    is_ours, of_any_file = keys.OWN_VERSION in file.metadata, first_difference(converted, encoded)
    if of_any_file and is_early():
        raise too_early(f"tokenizes otherwise than later ones: {of_any_file}", expected.source)
    if is_ours or other or not right_vocabulary or of_any_file:
        return Check(name, False, difference + (other and f"; {other}"))
    wrong = {t: ids for t, ids in encoded.items() if ours.encode(t) != ids}
    for sound in _with_standard_keys(expected, Path(reference.name_or_path)):
        wrong = {t: ids for t, ids in wrong.items() if ours.encode(t) != sound.encode(t)}
    if wrong:
        table = TokenTable(file)
        scores = set(table.scores[table.types == TokenType.NORMAL].tolist())
        lost = "" if table.lists_merges or len(scores) > 1 else "; its scores give merges no order"
        return Check(name, False, first_difference(ours, encoded, among=wrong) + lost)
    if keys.OWN + "pre" in expected.metadata:
        cause = "the file splits text as the checkpoint's own file does, and transformers does not"
    else:
        cause = "the vocabulary is right, but the tokenizer has a rule that llama.cpp lacks"
    return Check(name, True, f"{difference}; {cause}", warning=True)


def _with_standard_keys(expected: Weights, folder: Path) -> Iterator[Tokenizer]:
    """The checkpoint's tokenizer as llama.cpp can hold it, from each file that has its merges."""
    standard = standard_keys(expected.metadata)
    yield Tokenizer(Weights(expected.source, standard, {}))
    with suppress(Error):
        if model := read_pieces(folder / SENTENCEPIECE).sentencepiece:
            rows = len(standard[keys.TOKENS])
            scores = np.pad(model.scores, (0, rows), constant_values=-np.inf)[:rows]
            yield Tokenizer(Weights(expected.source, standard | {keys.SCORES: scores}, {}))


def _other_split(file: Weights, expected: Weights) -> str:
    """In words, a split that is neither the checkpoint's file's nor its class's."""
    standard = Weights(expected.source, standard_keys(expected.metadata), {})
    found, *right = (TokenTable(weights).rules.pre for weights in (file, standard, expected))
    if not found or not right[0] or SPLITS[found].patterns in [SPLITS[p].patterns for p in right]:
        return ""
    return f"the file splits text as {found} does, and the checkpoint as {right[0]}"


def _vocabulary_problems(found: TokenTable, wanted: TokenTable) -> Iterator[str]:
    if len(found.tokens) != len(wanted.tokens):
        yield f"it has {len(found.tokens):,} tokens, not {len(wanted.tokens):,}"
        return
    types = zip(found.types.tolist(), wanted.types.tolist(), strict=True)
    for id, (type, right) in enumerate(types):
        token = wanted.tokens[id]
        if found.tokens[id] != token and right != TokenType.UNUSED:
            yield f"token {id} is {found.tokens[id]!r:.60}, not {token!r:.60}"
        elif type != right and not {type, right} <= _types_alike(token):
            yield f"token {id} {token!r:.60} has the type {_named(type)}, not {_named(right)}"
    if found.lists_merges and wanted.lists_merges and found.merges != wanted.merges:
        yield f"{keys.MERGES} differs"
    for role in ("bos_token", "eos_token"):
        if role not in wanted.unnamed and found.named.get(role) != wanted.named.get(role):
            yield f"{keys.NAMED_IDS[role]} is {found.named.get(role)}, not {wanted.named.get(role)}"


def _types_alike(token: str) -> set[int]:
    """Converters disagree on whether a marker without the special flag is a control token."""
    is_marker = token in keys.ALWAYS_CONTROL or _LOOKS_SPECIAL.fullmatch(token)
    return set(keys.ADDED_TYPES if is_marker else SPECIAL_TYPES)


def _named(type: int) -> str:
    return next((known.name.lower() for known in TokenType if known == type), str(type))


def _check_template(ours: Tokenizer, converted: Tokenizer, reference: Any) -> Check:
    name = "chat template"
    if ours.has_chat_template != converted.has_chat_template:
        lacking = "checkpoint" if ours.has_chat_template else "file"
        return Check(name, False, f"the {lacking} has none, and the other has one")
    if not ours.has_chat_template:
        return Check(name, True, "neither has one")
    rendered = 0
    for chat, prompt in _CHATS:
        # transformers puts no bound on a template, so it gets only what has ended within ours.
        wanted = _rendered(converted, chat, prompt)
        if wanted is not None:
            try:
                wanted = reference.apply_chat_template(
                    chat, tokenize=False, add_generation_prompt=prompt
                )
            except Exception as error:  # a template can raise anything
                return Check(name, False, f"transformers cannot render it ({error!r:.100})")
            rendered += 1
        if (found := _rendered(ours, chat, prompt)) != wanted:
            return Check(name, False, _contrast(found, wanted))
    if not rendered:
        return Check(name, False, "it refuses, or fails on, every ordinary chat")
    return Check(name, True, f"{rendered} chats render alike")


def _rendered(tokenizer: Tokenizer, chat: Messages, prompt: bool) -> str | None:
    try:
        return tokenizer.render_chat(chat, prompt)
    except Error:
        return None


def _contrast(found: str | None, wanted: str | None) -> str:
    if found is None or wanted is None:
        return f"only the {'file' if found is None else 'checkpoint'}'s refuses a chat"
    pairs = zip([*found, None], [*wanted, None], strict=False)
    at = next(index for index, (a, b) in enumerate(pairs) if a != b)
    return f"from character {at} it writes {found[at : at + 40]!r}, not {wanted[at : at + 40]!r}"
