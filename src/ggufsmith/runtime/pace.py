"""Sizes steps by time, so that a long prompt holds up neither Ctrl-C nor other sequences."""

from ggufsmith.graph import Graph

STEP_SECONDS = 0.6
MOST_STEP_TOKENS = 512
# Chunks are multiples of this. Below it a step is bound by reading the weights, and no shorter.
TILE = 16
# Multiply-adds a second until a step has been timed: a slow machine's.
_FIRST_GUESS = 5e10


class Pace:
    """Counts work in multiply-adds, and learns how many fit in a step."""

    def __init__(self, graph: Graph, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self.allowance = STEP_SECONDS * _FIRST_GUESS
        self._per_token = graph.work(0)
        self._per_key = graph.work(1) - self._per_token

    def work(self, start: int, count: int) -> float:
        """An upper bound, which lets every layer see every key."""
        return count * (self._per_token + self._per_key * (start + count / 2))

    def tokens_within(self, work: float, start: int) -> int:
        """How many tokens from position `start` on take no more than `work`."""
        counts = range(self._most_tokens, 0, -TILE)
        return next((count for count in counts if self.work(start, count) <= work), 0)

    def observe(self, work: float, seconds: float) -> None:
        fitting = work * STEP_SECONDS / max(seconds, 1e-6)
        # A small step uses the machine poorly, so it can only show that more would fit.
        if seconds > STEP_SECONDS or fitting > self.allowance:
            self.allowance = fitting
