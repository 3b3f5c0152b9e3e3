"""Turns what a caller gives as a prompt into ids that are safe to hand to a back end."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.errors import Error
from ggufsmith.text.tokenizer import Tokenizer, check_unicode

Ids = Sequence[int] | NDArray[np.integer]
Prompt = str | Ids

_SLICE = 1 << 14  # characters
_TOKENS_FOR_A_CUT = 48  # more than cutting a word or a control token in two can add


class ContextExceeded(Error):
    """More tokens than a sequence may have."""


@dataclass(frozen=True)
class Limits:
    source: str
    vocabulary: int
    context: int
    way_to_more: str  # ends the message about a prompt that is too long

    def ids(self, given: Any, after: int = 0, what: str = "the prompt") -> list[int]:
        """`given` as plain ints, if they can follow `after` other tokens."""
        ids = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(ids, str | bytes) or not isinstance(ids, Sequence):
            raise Error(
                f"{what} cannot be {given!r:.40}", "give a list of token ids", file=self.source
            )
        if not ids:
            raise Error(f"{what} is empty", "give at least one token", file=self.source)
        if after + len(ids) > self.context:
            cause = f"{after + len(ids):,} tokens do not fit the context of {self.context:,}"
            raise ContextExceeded(cause, f"shorten {what}{self.way_to_more}", file=self.source)
        for id in ids:
            if not (isinstance(id, int | np.integer) and 0 <= id < self.vocabulary):
                way_out = f"give token ids from 0 to {self.vocabulary - 1}"
                raise Error(f"{id!r:.40} is not in the vocabulary", way_out, file=self.source)
        return list(map(int, ids))

    def refuse_far_too_long(
        self, text: str, tokenizer: Tokenizer, what: str = "the prompt"
    ) -> None:
        """Tokenizes little more than a context's worth, however long the text is."""
        if len(text) <= max(_SLICE, self.context):
            return
        check_unicode(text)
        least = 0
        for start in range(0, len(text), _SLICE):
            least += len(tokenizer.encode(text[start : start + _SLICE])) - _TOKENS_FOR_A_CUT
            if least > self.context + _TOKENS_FOR_A_CUT:
                cause = (
                    f"{len(text):,} characters do not fit the context of {self.context:,} tokens"
                )
                raise ContextExceeded(cause, f"shorten {what}{self.way_to_more}", file=self.source)


def is_single(prompts: Any) -> bool:
    """Whether this is one prompt, or something that only `Limits.ids` can refuse, and no list."""
    if isinstance(prompts, np.ndarray):
        return prompts.ndim < 2 and prompts.dtype.kind not in "UO"
    if isinstance(prompts, str) or not isinstance(prompts, Sequence):
        return True
    return not prompts or isinstance(prompts[0], numbers.Number)
