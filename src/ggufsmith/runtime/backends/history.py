"""From which positions each sequence of a back end can go on.

A window's ring has dropped what lies far back, and some models rotate a long text otherwise than a
short one, from its first token. Either way, the sequence starts again from position 0.
"""

import sys
from bisect import bisect_left
from typing import NamedTuple

from ggufsmith.graph import Graph, ops


class _History(NamedTuple):
    earliest: int  # the first position that a run may start at
    limits_passed: int  # by the text that the cache was computed for


class Histories:
    def __init__(self, graph: Graph) -> None:
        self._attentions = graph.attentions
        self._shortest = min((op.window for op in graph.attentions if op.window), default=None)
        self._limits = sorted(op.limit for op in graph.ops if isinstance(op, ops.TextIs))
        self._held: dict[int, _History] = {}

    def resumes(self, sequence: int, start: int, text_length: int) -> bool:
        held = self._held.get(sequence)
        if held is None or start == 0:
            return True
        return start >= held.earliest and self._passed(text_length) == held.limits_passed

    def headroom(self, text_length: int) -> int:
        """By how many tokens a text can grow before it has to start again."""
        return min((x for x in self._limits if x >= text_length), default=sys.maxsize) - text_length

    def earliest(self, sequence: int) -> int:
        return self._held[sequence].earliest if sequence in self._held else 0

    def advance(self, sequence: int, start: int, stop: int, text_length: int) -> None:
        """Positions [start, stop) are written."""
        earliest = self.earliest(sequence) if start else 0
        if self._shortest and stop - ops.REWIND >= self._shortest:
            earliest = max(earliest, stop - ops.REWIND)
        self._held[sequence] = _History(earliest, self._passed(text_length))

    def begin(self, sequence: int, start: int, stop: int, text_length: int) -> None:
        """They are about to be. If that is interrupted, the same run can still be tried again."""
        self.advance(sequence, start, min(stop, start + ops.REWIND), text_length)

    def restore(self, sequence: int, length: int, kept: list[int]) -> None:
        """The sequence is replaced, and each attention has this many of its last positions."""
        self.advance(sequence, 0, length, length)
        pairs = zip(self._attentions, kept, strict=True)
        cut = (length - rows + op.window - 1 for op, rows in pairs if op.window and rows < length)
        held = self._held[sequence]
        self._held[sequence] = held._replace(earliest=max([held.earliest, *cut]))

    def forget(self, sequence: int) -> None:
        self._held.pop(sequence, None)

    def _passed(self, text_length: int) -> int:
        return bisect_left(self._limits, text_length)
