"""Text to ids, in transformers' order: added tokens, normalizing, normalized tokens, merging."""

import bisect
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ggufsmith.text.keys import ADDED_TYPES, SPECIAL_TYPES, Flag
from ggufsmith.text.merging import ByteLevelMerger, SentencePieceMerger
from ggufsmith.text.rules import SPACE
from ggufsmith.text.table import TokenTable
from ggufsmith.text.word_pieces import WordPieces

# Unicode's White_Space: Python's own idea of it has four more characters.
_WHITESPACE = "".join(
    c for c in map(chr, range(0x3001)) if c.isspace() and not "\x1c" <= c <= "\x1f"
)
_LEADING_WHITESPACE = re.compile(f"[{_WHITESPACE}]*")
_LONGEST_TAIL = 64  # characters; more than any real control token has


class _Added(NamedTuple):
    id: int
    special: bool
    flags: Flag


class _Finder:
    """Finds any of many strings. One pattern of them all would be slow to compile."""

    def __init__(self, tokens: Mapping[str, _Added]) -> None:
        self._tokens = tokens
        lengths = defaultdict(set)
        for text in tokens:
            lengths[text[:2]].add(len(text))
        self._lengths = {head: sorted(found, reverse=True) for head, found in lengths.items()}
        initials = re.escape("".join({head[0] for head in lengths}))
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")

    def matches(self, text: str) -> Iterator[tuple[int, int, _Added]]:
        """The start and end of the longest token at each place where one starts."""
        for initial in self._initial.finditer(text) if self._tokens else ():
            start = initial.start()
            for length in (*self._lengths.get(text[start : start + 2], ()), 1):
                found = text[start : start + length]
                if found in self._tokens:
                    yield start, start + len(found), self._tokens[found]
                    break

    def split(self, text: str, parse_special: bool) -> Iterator[str | int]:
        """Tokens' ids, and the stretches of text between them, none of which is empty."""
        taken = searched = 0
        for start, end, token in self.matches(text):
            if start < searched:
                continue
            searched = end
            if token.special and not parse_special:
                continue
            if Flag.SINGLE_WORD in token.flags and any(
                map(_is_word_character, text[max(start - 1, 0) : start] + text[end : end + 1])
            ):
                continue
            if Flag.LSTRIP in token.flags and end <= taken:
                continue  # it is whitespace, which the token before it has swallowed
            before = text[taken:start]
            if before := before.rstrip(_WHITESPACE) if Flag.LSTRIP in token.flags else before:
                yield before
            yield token.id
            spaces = Flag.RSTRIP in token.flags and _LEADING_WHITESPACE.match(text, max(end, taken))
            taken = spaces.end() if spaces else end
        if taken < len(text):
            yield text[taken:]


# Python's tables of Unicode change with its version, so for these two the library's decide.
@functools.lru_cache(1 << 12)
def _is_word_character(character: str) -> bool:
    from tokenizers.pre_tokenizers import Whitespace

    return Whitespace().pre_tokenize_str("a" + character)[0][0] != "a"


def _composed(text: str) -> str:
    if unicodedata.is_normalized("NFC", text):  # then also by the library's tables, which are older
        return text
    from tokenizers.normalizers import NFC

    # By lines, across which nothing composes: it keeps two offsets for every byte.
    return "\n".join(map(NFC().normalize_str, text.split("\n")))


class Encoder:
    def __init__(self, table: TokenTable) -> None:
        self._rules = table.rules
        self._words = WordPieces(table) if table.word_piece else None
        merger = ByteLevelMerger if table.byte_level else SentencePieceMerger
        self._merger = self._words or merger(table)
        self._space = " " if table.byte_level else SPACE
        raw, normalized, special = {}, {}, {}
        is_added = np.isin(table.types, ADDED_TYPES) | (table.flags & Flag.ADDED.value > 0)
        for id in np.flatnonzero(is_added).tolist():
            flags = Flag(table.flags.item(id) & 0xFF)
            token = _Added(id, table.types.item(id) in SPECIAL_TYPES, flags)
            text = table.tokens[id].removeprefix(SPACE if self._words else "")
            text = text.replace(" ", SPACE) if Flag.RESPELLED in flags else text
            if text and Flag.NORMALIZED not in flags:
                raw[text] = token
            elif sought := text and self._normalize(text):  # BERT's cleaning may leave nothing
                normalized[sought] = token
            if token.special and len(text) > 1:
                special[text] = token
        self._raw, self._normalized, self._special = map(_Finder, (raw, normalized, special))
        self._special_texts = sorted(special)

    def defuse(self, text: str, mark: str) -> str:
        """Break each control token in `text` with `mark`, a character that `encode` can drop.

        So too the start of one at the very end, which the next message could complete.
        """
        cuts = [start + 1 for start, _, _ in self._special.matches(text)]
        end = len(text.rstrip())
        tails = (text[start:end] for start in range(max(end - _LONGEST_TAIL, 0), end))
        if any(map(self._starts_special, tails)):
            cuts = sorted([*cuts, end])
        return mark.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def encode(
        self, text: str, parse_special: bool, mark: str = "", continues: bool = False
    ) -> list[int]:
        """A text that `continues` another gets no space in front."""
        ids: list[int] = []
        for index, part in enumerate(self._parts(text, parse_special, continues)):
            if isinstance(part, int):
                ids.append(part)
                continue
            prefix = self._rules.space_prefix
            opens = prefix in ("missing", "first") and not continues
            wanted = (prefix == "missing" or self._rules.late_prefix) if index else opens
            if wanted and not part.startswith((" ", self._space)):
                part = " " + part
            ids += self._merger.encode(part.replace(mark, ""))
        return ids

    def _starts_special(self, text: str) -> bool:
        index = bisect.bisect_right(self._special_texts, text)
        return any(token.startswith(text) for token in self._special_texts[index : index + 1])

    def _parts(self, text: str, parse_special: bool, continues: bool) -> Iterator[str | int]:
        for index, part in enumerate(self._raw.split(text, parse_special)):
            if isinstance(part, int):
                yield part
            else:
                normalized = self._normalize(part, continues and not index)
                yield from self._normalized.split(normalized, parse_special)

    def _normalize(self, text: str, continues: bool = False) -> str:
        if self._words:
            return self._words.normalize(text)
        if self._rules.nfc:
            text = _composed(text)
        if self._rules.space_prefix == "always" and not continues:
            text = self._space + text
        return text.replace(" ", self._space) if self._rules.early_escape else text
