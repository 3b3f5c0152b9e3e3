"""What a completion would write after some guessed tokens. It changes nothing in the completion."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.runtime.sampling import Sampler

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Rehearsal:
    """It follows only the grammar that holds now, so it may be wrong once a reply enters another
    part. That costs a wrong guess, and no more."""

    def __init__(
        self, room: int, sampler: Sampler, matcher: "LLMatcher | None", vocabulary: int
    ) -> None:
        self.room = room  # tokens that the completion may still write
        self.guesses: list[int] = []
        self._its_sampler, self._vocabulary = sampler, vocabulary
        self._noted = self._drawn = 0  # guesses that the fork has counted, and has drawn for
        self._matcher = matcher and matcher.deep_copy()
        self._forced: list[int] = []  # kept, since finding them tokenizes all the forced text

    @property
    def is_over(self) -> bool:
        return bool(self._matcher and self._matcher.is_stopped())

    def forced(self) -> int | None:
        """The next token, if the grammar leaves no choice."""
        if self._matcher and not self._forced:
            self._forced = self._matcher.compute_ff_tokens()
        # Past the vocabulary lies llguidance's own end token.
        return self._forced[0] if self._forced and self._forced[0] < self._vocabulary else None

    def allows(self, token: int) -> bool:
        return not self._matcher or self._matcher.validate_tokens([token]) == 1

    def pick(self, logits: Floats) -> tuple[int, float] | None:
        """From a draft model's logits: a token and its probability, unless none is possible."""
        if self._matcher:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
            logits = np.where(allowed, logits, np.float32(-np.inf))
        for index in range(self._noted, len(self.guesses)):
            self._sampler.note(self.guesses[index])
            if index >= self._drawn:
                self._sampler.pass_over()
        self._noted, self._drawn = len(self.guesses), len(self.guesses) + 1
        return self._sampler.foresee(logits)

    def push(self, token: int) -> None:
        self.guesses.append(token)
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        if self._matcher:
            self._matcher.consume_token(token)

    @cached_property
    def _sampler(self) -> Sampler:
        return self._its_sampler.fork()
