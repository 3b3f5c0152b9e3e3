"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = stops
        self._held = ""

    def push(self, piece: str, last: bool = False) -> str:
        """The text that is now known to come before any stop string."""
        text = self._held + piece
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:  # the one that ends first, so that the borders of pieces make no difference
            self.found = True
            return text[: min(spans)[1]]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        safe = len(text) if last else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
