"""BERT's tokenizer: words, each spelled with the longest pieces that fit."""

import functools
import re

from ggufsmith.text.keys import Flag, TokenType
from ggufsmith.text.rules import SPACE
from ggufsmith.text.table import TokenTable

GOES_ON = "##"  # before a piece that starts no word
_KEPT = re.compile(f"(?:{GOES_ON})+{SPACE}.")  # without its mark, it would pass for another piece
LONGEST_WORD = 100  # characters; a longer one is unknown
_ASCII_WORDS = re.compile(r"[A-Za-z0-9]+|[!-~]")
_ASCII_CLEANING = dict.fromkeys([*range(32), 127], None) | dict.fromkeys(b"\t\n\r", " ")
_MOST_REMEMBERED = 1 << 15  # words


def stored_piece(piece: str) -> str:
    """GGUF marks the pieces that start a word, where BERT marks the others."""
    if _KEPT.match(piece):
        return piece
    return piece.removeprefix(GOES_ON) if piece[:-1].startswith(GOES_ON) else SPACE + piece


class WordPieces:
    """Beyond ASCII, the tokenizers library says what a character is: its tables of Unicode are
    older than Python's, and they are what the models were trained with."""

    def __init__(self, table: TokenTable) -> None:
        self._lowercase, self._strip_accents = table.lowercase, table.strip_accents
        self._unknown = (table.named["unk_token"],)
        self._starts: dict[str, int] = {}
        self._endings: dict[str, int] = {}
        for id in table.ids_of_type(TokenType.NORMAL, TokenType.USER_DEFINED):
            token = table.tokens[id]
            if table.flags[id] & Flag.NO_PIECE.value:
                continue
            if table.flags[id] & Flag.ADDED.value:  # a piece too, and spelled as it is cut out
                token = stored_piece(token.removeprefix(SPACE))
            elif table.types[id] != TokenType.NORMAL and not token.startswith(SPACE):
                continue
            if _KEPT.match(token):
                self._endings[token.removeprefix(GOES_ON)] = id
            elif token.startswith(SPACE) and token != SPACE:
                self._starts[token[1:]] = id
            else:
                self._endings[token] = id
        self._ids = functools.lru_cache(_MOST_REMEMBERED)(self._spell)

    def normalize(self, text: str) -> str:
        if text.isascii():
            text = text.translate(_ASCII_CLEANING)
            return text.lower() if self._lowercase else text
        from tokenizers.normalizers import BertNormalizer

        return BertNormalizer(True, True, self._strip_accents, self._lowercase).normalize_str(text)

    def encode(self, text: str) -> list[int]:
        """Of a text that has been normalized."""
        if text.isascii():
            words = _ASCII_WORDS.findall(text)
        else:
            from tokenizers.pre_tokenizers import BertPreTokenizer

            words = [word for word, _ in BertPreTokenizer().pre_tokenize_str(text)]
        spelled = (self._unknown if len(w) > LONGEST_WORD else self._ids(w) for w in words)
        return [id for ids in spelled for id in ids]

    def _spell(self, word: str) -> tuple[int, ...]:
        ids, pieces = [], self._starts
        while word:
            length = next((n for n in range(len(word), 0, -1) if word[:n] in pieces), 0)
            if not length:
                return self._unknown
            ids.append(pieces[word[:length]])
            word, pieces = word[length:], self._endings
        return tuple(ids)
