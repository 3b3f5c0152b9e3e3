"""One sequence's work, as the engine sees it."""

import threading
from abc import ABC, abstractmethod

from ggufsmith.container import Floats
from ggufsmith.runtime.cache import SequenceCache
from ggufsmith.runtime.rehearsal import Rehearsal


class Task(ABC):
    """Wants the logits that follow each of `tokens` from position `wanted` on."""

    keeps_cache = True  # whether later prompts may want its prefix
    # At the user's next question, a template may rewrite all since this one, tool calls included.
    ends_with_question = False

    def __init__(
        self, tokens: list[int], wanted: int, own_cache: SequenceCache | None = None
    ) -> None:
        self.tokens = tokens
        self.wanted = wanted
        self.own_cache = own_cache  # a session's
        self.reused: int | None = None  # tokens that were found in the cache when it first ran
        # Ahead of a recurrent sequence, ascending: where other texts will probably part from it.
        self.branches: list[int] = []
        self.done = False
        self.error: Exception | None = None
        self.thread = threading.get_ident()
        self.call: object = None  # the same for tasks that were submitted together
        self.overtaken = 0  # by shorter prompts, while it was the next to start

    @property
    def outlasts(self) -> bool:
        """Whether its cache is of use once it is over."""
        return self.keeps_cache or self.own_cache is not None

    @abstractmethod
    def take(self, logits: Floats) -> None:
        """Receive the rows from `wanted` on. After the last, append to `tokens` to go on."""

    def rehearse(self) -> Rehearsal | None:
        """For a task that appends one token at a time, so that those can be guessed."""
        return None

    def end(self, error: Exception | None = None) -> None:
        """Takes no lock, so that a finalizer may call it; the next turn frees the task's place."""
        if not self.done:
            self.error = error
            self.done = True
