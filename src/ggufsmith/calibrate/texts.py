"""The tokens that a calibration runs on."""

import numpy as np

from ggufsmith.calibrate import SELF
from ggufsmith.calibrate.common_text import COMMON_TEXT
from ggufsmith.calibrate.own_text import write_chunks
from ggufsmith.container import Weights
from ggufsmith.errors import Error, warn
from ggufsmith.files import StrPath
from ggufsmith.progress import PhaseProgress
from ggufsmith.runtime.backends import Indices, Placement
from ggufsmith.runtime.chunks import as_chunks, chunk_length, read_ids
from ggufsmith.text.tokenizer import Tokenizer

DEFAULT_TOKENS = 16384
# Short chunks see more parts of a text, and more of the attention sinks at their starts.
_LENGTH = 256
_LEAST_CHUNKS = 8
_FEW_TOKENS = 4096
_MOST_COMMON_TOKENS = 1024
_HELD_OUT_SHARE, _MOST_HELD_OUT = 16, 1024  # one chunk in so many, up to so many tokens


class CalibrationText:
    """Making one checks the text. `own` times as much again is written by the model."""

    def __init__(self, weights: Weights, text: StrPath, tokens: int | None, own: int = 0) -> None:
        self._weights = weights
        asked = DEFAULT_TOKENS if tokens is None else tokens
        if asked < (least := chunk_length(weights)):
            raise Error(f"cannot calibrate on {asked} tokens", f"choose {least} or more")
        tokenizer = Tokenizer(weights)
        ids = None if text == SELF else read_ids(tokenizer, text, least)
        tokens = asked if ids is None else min(asked, len(ids))
        length = min(_LENGTH, least, max(2, tokens // _LEAST_CHUNKS))
        count = tokens // length
        self.given: Indices = np.empty((0, length), np.int32)
        if ids is not None:
            common = tokenizer.encode(COMMON_TEXT)[: min(tokens, _MOST_COMMON_TOKENS)]
            sample = _spread(as_chunks(tokenizer, ids, length), count)
            self.given = _mixed(np.concatenate([sample, as_chunks(tokenizer, common, length)]))
        self.shape = max(count, len(self.given)) + count * own, length
        self.held_out = max(1, min(count // _HELD_OUT_SHARE, _MOST_HELD_OUT // length))  # chunks
        if tokens < min(asked, _FEW_TOKENS):
            warn(
                f"{text}: it has only {tokens:,} tokens; "
                f"{DEFAULT_TOKENS:,} or more of varied text make a better file"
            )

    def chunks(self, placement: Placement, progress: PhaseProgress) -> Indices:
        """The held-out ones come first, and any first few are a fair sample of the text."""
        count, length = self.shape
        if count == len(self.given):
            return self.given
        own = write_chunks(self._weights, count - len(self.given), length, placement, progress)
        return np.concatenate([self.given, own])


def _spread(chunks: Indices, count: int) -> Indices:
    """From all parts of the text, which may be several texts end to end."""
    return chunks[(2 * np.arange(count) + 1) * len(chunks) // (2 * count)]


def _mixed(chunks: Indices) -> Indices:
    """Steps of the golden ratio never bunch."""
    return chunks[np.argsort(np.argsort((0.3 + np.arange(len(chunks)) * (5**0.5 - 1) / 2) % 1))]
