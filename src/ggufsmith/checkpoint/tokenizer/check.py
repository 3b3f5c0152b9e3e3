"""Checks converted keys against the checkpoint's tokenizer, as the tokenizers library runs it."""

import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.checkpoint.hub import shown_name
from ggufsmith.checkpoint.tokenizer.pieces import parsing
from ggufsmith.checkpoint.tokenizer.source import SourceTokenizer, read_source
from ggufsmith.container import Metadata, Weights
from ggufsmith.errors import warn
from ggufsmith.text import keys
from ggufsmith.text.keys import ADDED_TYPES
from ggufsmith.text.merging import BYTE_ALPHABET
from ggufsmith.text.rules import SPACE
from ggufsmith.text.table import TokenTable
from ggufsmith.text.tokenizer import Tokenizer
from ggufsmith.text.word_pieces import LONGEST_WORD

PROBE_TEXTS = (
    "Hello world",
    "The quick brown fox jumps over the lazy dog.",
    " a leading space",
    "two  spaces,   three and a last one ",
    "It's what they'd SAY: DON'T, we'll see...",
    "12345 67 8.9 in 2024,  1 of 1,000,000",
    "lines\n\n\nand\r\nmore \n  lines\n",
    "def f(x):\n    if x:\n        return {'a': [1, 2]}",
    "\t" * 6 + "tabs",
    "a" + " " * 50 + "b",
    "<table><tr><td>cell</td></tr></table>",
    "naïve café, Zürich, cafe\u0301",
    "Привет, 你好世界, こんにちは, مرحبا",
    "🙂 👩‍👩‍👧 🇫🇷 ①²",
    "=" * 20 + " !!!??? aaaaaaa",
    "",
)
_MOST_PROBED_TOKENS = 600


def probe_texts(metadata: Metadata) -> list[str]:
    """PROBE_TEXTS, and text around the added tokens of this vocabulary."""
    table = TokenTable(Weights("the vocabulary", metadata, {}))
    ids, half = table.ids_of_type(*ADDED_TYPES), _MOST_PROBED_TOKENS // 2
    mark = SPACE if table.word_piece else ""
    tokens = [table.tokens[id].removeprefix(mark) for id in ids[:half] + ids[half:][-half:]]
    return [*PROBE_TEXTS, *(text for t in tokens for text in (f"{t}user", f"a {t} b{t}\n"))]


def check_token_ids(folder: Path, config: Mapping[str, Any], metadata: Metadata) -> None:
    """Warn of a text that gets other ids from `metadata`, with us or only with llama.cpp."""
    source, name = read_source(folder, config), shown_name(folder)
    ours = Tokenizer(Weights(name, metadata, {}))
    # The checkpoint's own added tokens too, in case the keys have lost one or its type.
    added = (token.content for token in source.added.by_id.values() if SPACE not in token.content)
    texts = [*probe_texts(metadata), *itertools.islice(added, _MOST_PROBED_TOKENS)]
    tokens = [(token.content, token.options) for token in source.added.by_id.values()]
    if fatal := fatal_tokens(tokens):
        warn(
            f"{name}: the tokenizers library crashes where the added token {fatal[0]!r:.40} lies "
            "in whitespace that another one strips, so such texts are not compared; "
            "set its lstrip to false"
        )
        texts = without_fatal(texts, fatal)
    with parsing(source.pieces.path):
        reference = _reference_ids(source, texts)
    # Tokens that have no row were reported when they were left out.
    expected = {
        t: ids for t, ids in zip(texts, reference, strict=True) if max(ids, default=0) < len(ours)
    }
    if difference := first_difference(ours, expected):
        warn(f"{name}: the converted tokenizer differs from the checkpoint's: {difference}")
        return
    # Which pre-tokenizer is the right one was settled, and reported, when the keys were made.
    settled = [] if source.steps == source.saved_steps else [keys.OWN + "pre"]
    seen = standard_keys(metadata) | {key: metadata[key] for key in settled if key in metadata}
    theirs = Tokenizer(Weights(name, seen, {}))
    if difference := first_difference(theirs, expected):
        what = "some texts, since it lacks one of this tokenizer's rules"
        composed = {text: ids for text, ids in expected.items() if text == _nfc(text)}
        if keys.OWN + "nfc" in metadata and not first_difference(theirs, composed):
            what = "the rare texts in which an accent is a character of its own, after its letter"
        warn(
            f"{name}: llama.cpp will give other token ids than the checkpoint to {what}; "
            f"ggufsmith is not affected. For example, {difference}"
        )


def fatal_tokens(added: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """Of tokens with their options, those on which the library can panic.

    One that strips to its right may swallow such a token, which then ends before it starts.
    """
    if not any(options["rstrip"] for _, options in added):
        return []
    return [text for text, o in added if text.isspace() and o["lstrip"] and not o["rstrip"]]


def without_fatal(texts: Iterable[str], fatal: Sequence[str]) -> list[str]:
    def is_fatal(text: str) -> bool:
        return any(re.search(f"{re.escape(_nfc(token))}\\s", _nfc(text)) for token in fatal)

    return [text for text in texts if not is_fatal(text)]


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def standard_keys(metadata: Metadata) -> Metadata:
    """All that llama.cpp sees."""
    return {key: value for key, value in metadata.items() if not key.startswith(keys.OWN)}


def first_difference(
    tokenizer: Tokenizer, expected: Mapping[str, list[int]], among: Collection[str] = ()
) -> str:
    """The shortest text that gets other ids, or the shortest of `among`."""
    differing = [text for text, ids in expected.items() if tokenizer.encode(text) != ids]
    if not differing:
        return ""
    text = min(among or differing, key=len)
    found, wanted = tokenizer.encode(text), expected[text]
    pairs = zip([*found, None], [*wanted, None], strict=False)
    at = next(index for index, (a, b) in enumerate(pairs) if a != b)
    return (
        f"{text[:80]!r} gets {found[at : at + 4]} in place of {wanted[at : at + 4]} "
        f"at token {at} ({len(differing)} of {len(expected)} test texts differ)"
    )


def _reference_ids(source: SourceTokenizer, texts: Sequence[str]) -> list[list[int]]:
    from tokenizers import AddedToken
    from tokenizers import Tokenizer as Library

    tokens, steps = source.pieces.tokens, source.steps
    usable = _usable_pieces(source, texts)
    merges = source.merges[usable[source.merges].all(axis=1)].tolist()
    added, unknown_id = source.added.by_id, source.fallback.id
    pieces = {tokens[id]: id for id in np.flatnonzero(usable).tolist()}
    unknown = None
    if unknown_id is not None:
        unknown = added[unknown_id].content if unknown_id in added else tokens[unknown_id]
        pieces[unknown] = unknown_id
    # The library numbers added tokens on from its count of pieces, so it gets ids of its own.
    vocab = dict(zip(pieces, itertools.count()))
    description = {
        "normalizer": {"type": "Sequence", "normalizers": steps.normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps.pre_tokenizers},
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": [[tokens[left], tokens[right]] for left, right, _ in merges],
            "ignore_merges": steps.ignore_merges,
            "byte_fallback": source.fallback.to_bytes,
            "unk_token": unknown,
            "fuse_unk": source.fallback.fused,
        },
    }
    if steps.word_piece and unknown:
        description["model"] = {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": LONGEST_WORD,
        }
    try:
        library = Library.from_str(json.dumps(description))
    except Exception as error:  # it raises nothing more specific
        raise ValueError(error) from error
    library.add_tokens([AddedToken(token.content, **token.options) for token in added.values()])
    ids = pieces | {token.content: id for id, token in added.items()}
    by_own_id = {library.token_to_id(token): id for token, id in ids.items()}
    found = (map(by_own_id.__getitem__, library.encode(text).ids) for text in texts)
    return [[*source.before, *middle, *source.after] for middle in found]


def _usable_pieces(source: SourceTokenizer, texts: Sequence[str]) -> Any:
    """Which pieces `texts` could need: the library takes seconds and 400 MB to load them all."""
    if source.steps.word_piece:  # which are few
        return np.array([bool(token) for token in source.pieces.tokens])
    text = " " + " ".join(texts)
    text += _nfc(text)
    if source.steps.byte_level:
        text = text.encode().decode("latin-1").translate(BYTE_ALPHABET)
    else:
        text = text.replace(" ", SPACE)
    space = text[0]
    if source.fallback.id is None:  # the neighbours of a character that is dropped may merge
        kept = set(text).intersection(source.pieces.tokens)
        text += "".join(filter(kept.__contains__, text))
    starts = {text[i : i + n] for n in (1, 2, 3, 4) for i in range(len(text))}
    starts |= {space + start[:3] for start in starts} | {f"<0x{digit:X}" for digit in range(16)}
    return np.array([token[:4] in starts for token in source.pieces.tokens])
