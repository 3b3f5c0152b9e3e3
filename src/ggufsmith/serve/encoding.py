"""JSON that is made a little at a time, so that no answer keeps the event loop for long."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

_ITEMS_AT_ONCE = 16
_dumps = json.JSONEncoder(separators=(",", ":")).encode


class LongList:
    """Its items are computed only as it is written, which it can be once."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        rest = iter(items)
        slices = iter(lambda: list(itertools.islice(rest, _ITEMS_AT_ONCE)), [])
        self.slices: Iterator[str] = (_dumps(each)[1:-1] for each in slices)

    def __add__(self, other: "LongList") -> "LongList":
        return LongList._of(itertools.chain(self.slices, other.slices))

    def copies(self, count: int) -> list["LongList"]:
        """Which share the work of computing and writing the items."""
        return list(map(LongList._of, itertools.tee(self.slices, count)))

    @staticmethod
    def _of(slices: Iterator[str]) -> "LongList":
        made = LongList()
        made.slices = slices
        return made


def encoded(value: Any) -> Iterator[str]:
    """An iterator is a list whose items may themselves be long."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{_dumps(key)}:"
            yield from encoded(item)
        yield "}"
    elif isinstance(value, LongList | Iterator):
        yield "["
        items = zip(value.slices) if isinstance(value, LongList) else map(encoded, value)
        for index, pieces in enumerate(items):
            yield "," if index else ""
            yield from pieces
        yield "]"
    else:
        yield _dumps(value)
