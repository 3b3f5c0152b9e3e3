"""The tasks that only read: logits of given tokens, and their log-probabilities."""

import math
from dataclasses import dataclass

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.errors import Error
from ggufsmith.runtime.cache import SequenceCache
from ggufsmith.runtime.sampling import highest_ids
from ggufsmith.runtime.task import Task


@dataclass(frozen=True)
class Logprob:
    """Natural logarithms of the model's own probabilities, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in this place, best first


@dataclass(frozen=True)
class Score:
    logprob: float  # of the whole continuation
    tokens: list[int]
    logprobs: list[float]  # of each token
    greedy: bool  # whether each token is the likeliest in its place


def logprob_of(token: int, logits: Floats, alternatives: int) -> Logprob:
    highest = float(logits.max())
    if not math.isfinite(highest):
        raise Error("the logits are not finite: the weights are damaged", "convert the model again")
    normalizer = highest + math.log(np.exp(logits - highest).sum())
    count = min(alternatives, len(logits))
    ids = highest_ids(logits, count) if count else np.zeros(0, np.intp)
    best = ids[np.argsort(-logits[ids], kind="stable")[:count]].tolist()
    top = {id: float(logits[id]) - normalizer for id in best}
    return Logprob(token, float(logits[token]) - normalizer, top)


class LogitsTask(Task):
    """Collects the logits from position `first` on."""

    keeps_cache = False

    def __init__(
        self, tokens: list[int], first: int, vocabulary: int, own_cache: SequenceCache | None = None
    ) -> None:
        super().__init__(tokens, first, own_cache)
        self.logits = np.empty((len(tokens) - first, vocabulary), np.float32)
        self._first = first

    def take(self, logits: Floats) -> None:
        row = self.wanted - self._first
        self.logits[row : row + len(logits)] = logits


class ScoreTask(Task):
    """Keeps one number of each row, so a long continuation takes little memory."""

    def __init__(self, prompt: list[int], continuation: list[int]) -> None:
        super().__init__(prompt + continuation[:-1], len(prompt) - 1)
        self._continuation = continuation
        self._logprobs: list[float] = []
        self._greedy = True

    def take(self, logits: Floats) -> None:
        for row in logits:
            token = self._continuation[len(self._logprobs)]
            self._logprobs.append(logprob_of(token, row, 0).logprob)
            self._greedy = self._greedy and int(row.argmax()) == token

    def score(self) -> Score:
        return Score(math.fsum(self._logprobs), self._continuation, self._logprobs, self._greedy)
