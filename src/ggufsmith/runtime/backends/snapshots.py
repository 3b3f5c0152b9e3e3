"""The positions that a recurrent sequence can go back to, since its state cannot be cut short."""

from collections.abc import Callable
from typing import NamedTuple

from ggufsmith.container import Floats

MOST_SNAPSHOTS = 6
NEAREST = 16  # positions between two snapshots: fewer are as quickly read again
PERIOD = 512  # and between those that are taken for no other reason
_BRANCH_WORTH = 8  # how much likelier a text is to go on from a branch than from elsewhere


class _Snapshot(NamedTuple):
    states: list[Floats]  # never written to, so sequences share them
    branches: bool


def most_snapshots(length: int) -> int:
    return min(MOST_SNAPSHOTS, length // NEAREST)


class Snapshots:
    """One sequence's."""

    def __init__(self, current: int = 0) -> None:
        self.current = current  # where the back end's own state is; 0 if that is unknown
        self.earliest = current  # and how far it goes back by itself, which it can over guesses
        self.held = 0  # the last snapshot up to this position is never dropped for room
        self._kept: dict[int, _Snapshot] = {}  # by position, ascending
        self._before_guesses: dict[int, _Snapshot] = {}  # at most one, which counts as one of them

    def is_current(self, position: int) -> bool:
        return self.earliest <= position <= self.current

    def nearest(self, most: int) -> int:
        if self.is_current(most):
            return most
        places = self.current, *self._kept, *self._before_guesses
        return max((at for at in places if at <= most), default=0)

    def at(self, position: int) -> list[Floats] | None:
        found = self._kept.get(position) or self._before_guesses.get(position)
        return found.states if found else None

    def has_room_before_guesses(self, position: int) -> bool:
        return min(len(self._kept), MOST_SNAPSHOTS - 1) < most_snapshots(position)

    def keep_before_guesses(self, position: int, copy: Callable[[], list[Floats]]) -> None:
        """In the place of the last such copy."""
        self._before_guesses = {}
        if len(self._kept) == MOST_SNAPSHOTS:
            del self._kept[self._least_worth()]
        self._before_guesses = {position: _Snapshot(copy(), False)}

    def offer(self, position: int, branches: bool, copy: Callable[[], list[Floats]]) -> None:
        """Keep a copy of the current state, if that is at this position and worth one."""
        last = max(self._kept, default=0)
        if self.is_current(position) and position - last >= (NEAREST if branches else PERIOD):
            self._before_guesses = {}
            self._kept[position] = _Snapshot(copy(), branches)
        elif branches and last and 0 <= position - last < NEAREST:  # which serves in its place
            self._kept[last] = self._kept[last]._replace(branches=True)
        if len(self._kept) > MOST_SNAPSHOTS:
            del self._kept[self._least_worth()]

    def inherit(self, other: "Snapshots") -> None:
        self._kept, self.held = dict(other._kept), other.held
        self.forget_after(self.current)

    def forget_after(self, position: int) -> None:
        self._kept = {at: kept for at, kept in self._kept.items() if at <= position}
        self._before_guesses = {at: x for at, x in self._before_guesses.items() if at <= position}
        self.held = min(self.held, position)

    def _least_worth(self) -> int:
        """Each saves the tokens since the one before it, and the further back it lies, the less
        often. So they thin out towards the start. The newest always stays."""
        *older, newest = self._kept
        worth = {
            at: (at - before)
            / (newest - before)
            * (_BRANCH_WORTH if self._kept[at].branches else 1)
            for before, at in zip([0, *older], older, strict=False)
        }
        worth.pop(max((at for at in self._kept if at <= self.held), default=0), None)
        return min(worth, key=worth.__getitem__)
