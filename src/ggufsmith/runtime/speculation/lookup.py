"""Guesses that a text goes on as it did where its last tokens stood before."""

import math
import sys
from collections.abc import Sequence

_LENGTHS = (1, 2, 3, 4, 6, 9, 14, 22, 32)  # of the ends that are looked for
_MOST_PLACES = 8  # whose next tokens are compared
_REACH = 1 << 15  # tokens; a search of these takes up to 0.1 ms
# A logistic fit to SmolLM2's answers, of whether a guess is right: a constant, and the weights of
# the logarithms of the match's length, of the places that agree, and of one more than the others.
_FIT = (-1.1, 1.4, 1.2, -1.3)


class Lookup:
    """Holds one text as a string with a character for each token, which C can search."""

    def __init__(self) -> None:
        self._text = ""
        self._length = 0  # of all the text, which may have outgrown the reach

    def follow(self, tokens: Sequence[int]) -> None:
        """The text, which may have grown."""
        new = tokens[max(self._length, len(tokens) - _REACH) :]
        self._text, self._length = (self._text + _spelled(new))[-_REACH:], len(tokens)

    def guess(self, after: Sequence[int]) -> tuple[int, float] | None:
        """The token that follows the text and then `after`, with the log-odds that it is right."""
        text = self._text + _spelled(after)
        length, place = 0, len(text) - 1  # of the longest match, and of the token after its last
        for longer in _LENGTHS:
            if (found := text.rfind(text[-longer:], 0, place)) < 0:
                break
            length, place = longer, found + longer
        if not length:
            return None
        end, following = text[-length:], [text[place]]
        while len(following) < _MOST_PLACES and (found := text.rfind(end, 0, place - 1)) >= 0:
            following.append(text[place := found + length])
        agreeing = following.count(following[0])
        terms = math.e, length, agreeing, 1 + len(following) - agreeing
        return ord(following[0]), sum(w * math.log(x) for w, x in zip(_FIT, terms, strict=True))


def _spelled(tokens: Sequence[int]) -> str:
    return "".join([chr(min(token, sys.maxunicode)) for token in tokens])
