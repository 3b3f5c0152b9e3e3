"""Byte-pair encoding of the text between added tokens, for both kinds of vocabulary.

Merges are looked up as a text needs them. The tokenizers library indexes them all first: with
262,144 tokens, benchmarks/tokenizer.py finds it slower and larger for a prompt and a book alike.
"""

import bisect
import functools
import heapq
import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from ggufsmith.text.keys import SPECIAL_TYPES, Flag, TokenType
from ggufsmith.text.rules import SPACE
from ggufsmith.text.splits import SPLITS
from ggufsmith.text.table import TokenTable

Rank = Callable[[str, str], float | None]  # lowest first; None where two symbols do not merge


def _byte_alphabet() -> str:
    """GPT-2 spells each byte as a visible character: itself, or else the next from U+0100 up."""
    spare = iter(range(0x100, 0x200))
    visible = (0x21 <= b <= 0x7E or (b >= 0xA1 and b != 0xAD) for b in range(256))
    return "".join(chr(byte if itself else next(spare)) for byte, itself in enumerate(visible))


BYTE_ALPHABET = _byte_alphabet()
_AFTER_WORD = re.compile(r"(?<=\S)(?= )")  # most pre-tokenizers cut here too, and are slower
_LINE_EDGE = r"(?<=\n)(?!\n)|(?<!\n)(?=\n)"
_CACHED_WORDS, _LONGEST_CACHED = 1 << 16, 64


def merge(text: str, rank: Rank) -> list[str]:
    """Join neighbouring symbols, the best rank first and the leftmost among equals."""
    symbols = [*text, ""]  # a symbol stays at its first character's index; the rest become ""
    previous = list(range(-1, len(text)))
    queue: list[tuple[float, int, int]] = []  # rank, start, end

    def consider(left: int, right: int) -> None:
        if left >= 0 and symbols[right]:
            order = rank(symbols[left], symbols[right])
            if order is not None:
                heapq.heappush(queue, (order, left, right + len(symbols[right])))

    for right in range(1, len(text)):
        consider(right - 1, right)
    while queue:
        _, left, end = heapq.heappop(queue)
        right = left + len(symbols[left])
        if left < right < end == right + len(symbols[right]):  # else one of the two has changed
            symbols[left], symbols[right], previous[end] = text[left:end], "", left
            consider(previous[left], left)
            consider(left, end)
    return [symbol for symbol in symbols if symbol]


def cutter(patterns: Sequence[str]) -> Callable[[str], list[str]]:
    """From a text to its parts, cut by each pattern in turn."""
    from tokenizers import Regex, pre_tokenizers

    steps = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(p), "isolated") for p in patterns])
    return lambda text: [part for part, _ in steps.pre_tokenize_str(text)]


class Merger:
    """Cuts text into words that no merge crosses, and remembers the ids of those it has seen."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._ids = dict(zip(table.tokens, range(len(table.tokens)), strict=True))
        # No merge may make a control token, or any text could spell one.
        for id in table.ids_of_type(*SPECIAL_TYPES, TokenType.UNUSED):
            if len(table.tokens[id]) > 1:
                self._ids.pop(table.tokens[id], None)
        for id in np.flatnonzero(table.flags & Flag.NO_PIECE.value).tolist():
            self._ids.pop(table.tokens[id], None)
        self._byte_ids: list[int | None] = [None] * 256
        self._unknown = None if table.rules.unknown == "dropped" else table.named.get("unk_token")
        self._rank: Rank = self._rank_by_list
        listed = table.merges if table.lists_merges else []
        self._listed_ranks = dict(zip(listed, range(len(listed)), strict=True))
        self._cached = functools.lru_cache(_CACHED_WORDS)(self._word_ids)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for word in self._words(text):
            ids += self._cached(word) if len(word) <= _LONGEST_CACHED else self._word_ids(word)
        return ids

    def _words(self, text: str) -> list[str]:
        raise NotImplementedError

    def _word_ids(self, word: str) -> list[int]:
        if self._table.rules.whole_words and word in self._ids:
            return [self._ids[word]]
        if self._unknown is None and not all(map(self._ids.__contains__, word)):
            word = "".join(c for c in word if c in self._ids or self._as_bytes(c))
        ids: list[int] = []
        for symbol in merge(word, self._rank):
            if symbol in self._ids:
                ids.append(self._ids[symbol])
            elif as_bytes := self._as_bytes(symbol):
                ids += as_bytes
            elif self._unknown is not None:
                is_fused = self._table.rules.unknown == "fused" and ids[-1:] == [self._unknown]
                ids += [] if is_fused else [self._unknown]
        return ids

    def _as_bytes(self, symbol: str) -> list[int]:
        """Empty unless each of them has a piece."""
        ids = [id for byte in symbol.encode() if (id := self._byte_ids[byte]) is not None]
        return ids if len(ids) == len(symbol.encode()) else []

    def _rank_by_list(self, left: str, right: str) -> int | None:
        return self._listed_ranks.get(f"{left} {right}") if left + right in self._ids else None


class ByteLevelMerger(Merger):
    def __init__(self, table: TokenTable) -> None:
        super().__init__(table)
        self._split = SPLITS[table.rules.pre]
        self._cut = cutter(self._split.patterns)

    def _words(self, text: str) -> list[str]:
        return self._cut(text) if self._split.spans_spaces else _AFTER_WORD.split(text)

    def _word_ids(self, word: str) -> list[int]:
        ids: list[int] = []
        for part in [word] if self._split.spans_spaces else self._cut(word):
            ids += super()._word_ids(part.encode().decode("latin-1").translate(BYTE_ALPHABET))
        return ids


class SentencePieceMerger(Merger):
    def __init__(self, table: TokenTable) -> None:
        super().__init__(table)
        for id in np.flatnonzero(table.flags & Flag.RESPELLED.value).tolist():
            if not table.flags[id] & Flag.NO_PIECE.value:
                self._ids[table.tokens[id].replace(" ", SPACE)] = id
        if table.rules.byte_fallback:
            self._byte_ids = [self._ids.get(f"<0x{byte:02X}>") for byte in range(256)]

        if not table.lists_merges:
            self._rank = self._rank_by_score
        if table.merge_ids is not None:
            pairs = table.merge_ids.astype(np.int64)
            codes = pairs[0::2] << 32 | pairs[1::2]
            order = np.argsort(codes, kind="stable")
            self._codes, self._ranks = codes[order].data, order.data
            self._rank = self._rank_by_merge

        # A word starts at each space, unless some piece has a space after that same character.
        inner = "" if table.rules.cut_at_spaces else "".join(self._before_inner_spaces())
        start = f"(?<![{re.escape(inner)}])(?={SPACE})" if inner else f"(?={SPACE})"
        # A whole stretch may be a piece, and a dropped character hides what a space comes after.
        drops = self._unknown is None and None in self._byte_ids
        if not table.rules.cut_at_spaces and (table.rules.whole_words or drops):
            start = "(?!)"
        by_line = table.rules.cut_at_newlines
        self._word_start = re.compile(f"{start}|{_LINE_EDGE}" if by_line else start)

    def _before_inner_spaces(self) -> set[str]:
        spanning = (token for token in self._ids if token.rfind(SPACE) > 0)
        return {a for token in spanning for a, b in itertools.pairwise(token) if b == SPACE}

    def _words(self, text: str) -> list[str]:
        return self._word_start.split(text.replace(" ", SPACE))

    def _word_ids(self, word: str) -> list[int]:
        whole = self._table.rules.cut_at_newlines and word[:1] == "\n" and word in self._ids
        return [self._ids[word]] if whole else super()._word_ids(word)

    def _rank_by_score(self, left: str, right: str) -> float | None:
        id = self._ids.get(left + right)
        return None if id is None else -self._table.scores.item(id)

    def _rank_by_merge(self, left: str, right: str) -> int | None:
        if left + right not in self._ids:
            return None
        code = self._ids.get(left, -1) << 32 | self._ids.get(right, -1)
        index = bisect.bisect_right(self._codes, code) - 1  # of a repeated merge, the last counts
        found = index >= 0 and self._codes[index] == code
        return self._ranks[index] if found else None
