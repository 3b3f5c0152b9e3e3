"""Picks a token from a row of logits, in a few passes over it and without sorting.

The steps come in transformers' order: bias, penalties, temperature, top-k, top-p, min-p. Tokens
that tie at a cut-off all stay in.
"""

import copy
import math
import random
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.errors import Error
from ggufsmith.runtime.params import SamplingParams, columns

# Below this temperature, logits divided by it could overflow, and sampling is greedy anyway.
_COLDEST = 1e-6
_BLOCK = 512
_NEGLIGIBLE = 10  # nats below the likeliest token


class Sampler:
    """One for each completion: it remembers the tokens that the penalties count."""

    def __init__(self, params: SamplingParams, prompt: Iterable[int], rng: random.Random) -> None:
        self._params = params
        self._rng = rng
        self._prompt = prompt
        self._written: Counter[int] = Counter()

    @cached_property
    def _seen(self) -> set[int]:
        return set(self._prompt) if self._params.repetition_penalty != 1 else set()

    def pick(self, logits: Floats) -> int:
        logits = self._adjusted(logits)
        token = int(logits.argmax())  # a NaN counts as the highest
        if not np.isfinite(logits[token]):
            raise Error(
                "no token has a finite logit: the weights are damaged, or logit_bias bans every "
                "token",
                "convert the model again, or ban fewer",
            )
        if self._params.temperature >= _COLDEST:
            token = self._sample(logits, logits[token])
        self.note(token)
        return token

    def note(self, token: int) -> None:
        self._seen.add(token)
        self._written[token] += 1

    def fork(self) -> "Sampler":
        """One that goes on as this would, with the same random numbers, and leaves it alone."""
        other = copy.copy(self)
        other._rng, other._written = copy.copy(self._rng), self._written.copy()
        other._seen = self._seen.copy()
        return other

    def pass_over(self) -> None:
        """Use up the random numbers of a token that takes one draw, as most do."""
        self._rng.random(), self._rng.random()

    def foresee(self, logits: Floats) -> tuple[int, float] | None:
        """What `pick` would give for logits like these, and its probability among them."""
        logits = self._adjusted(logits)
        token = int(logits.argmax())
        if not np.isfinite(highest := logits[token]):
            return None
        temperature = 1.0
        if self._params.temperature >= _COLDEST:
            token, temperature = self._sample(logits, highest), self._params.temperature
        near = logits[logits > highest - _NEGLIGIBLE * temperature]
        total = np.exp((near - highest) / temperature).sum()
        return token, math.exp((logits[token] - highest) / temperature) / max(float(total), 1)

    def _adjusted(self, logits: Floats) -> Floats:
        s = self._params
        counts_matter = s.presence_penalty or s.frequency_penalty
        if not (s.logit_bias or s.repetition_penalty != 1 or counts_matter):
            return logits
        logits = logits.copy()
        ids, biases = s.bias_columns
        logits[ids] += biases
        if s.repetition_penalty != 1:
            ids = np.fromiter(self._seen, np.intp)
            logits[ids] *= np.where(logits[ids] > 0, 1 / s.repetition_penalty, s.repetition_penalty)
        if counts_matter:
            ids, counts = columns(self._written)
            logits[ids] -= s.presence_penalty + s.frequency_penalty * counts
        return logits

    def _sample(self, logits: Floats, highest: np.float32) -> int:
        s = self._params
        ids = None
        if 0 < s.top_k < len(logits):
            ids = highest_ids(logits, s.top_k)
            logits = logits[ids]
        weights = logits - highest  # so that the likeliest token weighs exactly 1
        if s.temperature != 1:
            weights *= np.float32(1 / s.temperature)
        np.exp(weights, out=weights)
        nucleus = s.top_p * float(weights.sum()) if s.top_p < 1 else None
        if s.min_p:
            weights *= weights >= s.min_p
        index = self._draw(weights)
        # A token is in the nucleus if the likelier ones do not fill it. If they do, every token
        # in it is among them, so drawing again from those alone is exact, and halves the excess.
        while nucleus is not None and weights[index] < 1:
            weights *= weights > weights[index]
            if weights.sum() < nucleus:
                break
            index = self._draw(weights)
        return index if ids is None else int(ids[index])

    def _draw(self, weights: Floats) -> int:
        """First a block and then a token in it, since a running sum over them all is slow."""
        totals = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        start = self._index(totals) * _BLOCK
        return start + self._index(weights[start : start + _BLOCK])

    def _index(self, weights: Floats) -> int:
        ends = weights.cumsum(dtype=np.float64)
        return int(ends.searchsorted((1 - self._rng.random()) * ends[-1]))


def highest_ids(values: Floats, count: int) -> np.ndarray:
    """The indices of the `count` highest values and of any that tie with them, ascending."""
    # The cut-off of a sample is no higher than the true one, and leaves few values to look at.
    sample = values[:: math.isqrt(len(values) // count)]
    near = np.flatnonzero(values >= np.partition(sample, -count)[-count])
    return near[values[near] >= np.partition(values[near], -count)[-count]]
