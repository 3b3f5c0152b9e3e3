"""Finds stop strings in text that arrives in pieces."""

import bisect
from collections.abc import Mapping, Sequence

from ggufsmith.text.tokenizer import Tokenizer

_FIRST_MARK = 0xD800  # surrogates, which no decoded text has


class Stops:
    """The stop strings of one call, which all its completions share.

    A control token prints nothing, so each of `controls` gets a mark that stands for it.
    """

    def __init__(self, stops: Sequence[str], controls: Mapping[int, str] = {}) -> None:
        self.marks = {id: chr(code) for code, id in enumerate(controls, _FIRST_MARK)}
        marked = list(stops)
        for id in sorted(controls, key=lambda id: -len(controls[id])):
            marked = [stop.replace(controls[id], self.marks[id]) for stop in marked]
        self._sorted = sorted({*stops, *marked})
        self._unmarked = dict.fromkeys(map(ord, self.marks.values()))

    def first_in(self, text: str) -> int | None:
        """Where the one that ends first starts, so that the borders of pieces do not matter."""
        spans = [(at + len(stop), at) for stop in self._sorted if (at := text.find(stop)) >= 0]
        return min(spans)[1] if spans else None

    def may_start_with(self, text: str) -> bool:
        index = bisect.bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    def unmarked(self, text: str) -> str:
        return text.translate(self._unmarked)


class StopFinder:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Stops) -> None:
        self.found = False
        self.stops = stops
        self._held = ""

    def push(self, piece: str, last: bool = False) -> str:
        """The text that is now known to come before any stop string."""
        text, stops = self._held + piece, self.stops
        if (start := stops.first_in(text)) is not None:
            self.found = True
            return stops.unmarked(text[:start])
        starts = (i for i in range(len(text)) if stops.may_start_with(text[i:]))
        safe = len(text) if last else next(starts, len(text))
        self._held = text[safe:]
        return stops.unmarked(text[:safe])


def control_tokens_in(stops: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    """The spelling of each, by its id. That of a whole stop has the whitespace that it swallows."""
    controls: dict[int, str] = {}
    for stop in stops:
        ids = tokenizer.encode(stop, add_special=False)
        for id in dict.fromkeys(ids):
            if (spelling := tokenizer.decode([id])) and not tokenizer.decode(
                [id], skip_special=True
            ):
                controls[id] = stop if len(ids) == 1 else controls.get(id, spelling)
    return controls
