"""The books of the KV cache: which tokens each sequence holds, and what the budget has left."""

import bisect
import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from ggufsmith.runtime.backends import Backend, CacheContents

# Sequences that share fewer tokens than this, such as a BOS, are not worth a copy or a wait.
WORTH_SHARING = 8
_MOST_SESSIONS_COMPARED = 64  # the last used, in the search for a prompt's prefix


class _HasTokens(Protocol):
    tokens: list[int]


Holder = TypeVar("Holder", bound=_HasTokens)


@dataclass(eq=False)
class SequenceCache:
    sequence: int  # its name in the back end
    tokens: list[int] = field(default_factory=list)
    size: int = 0  # what it is charged, in positions; rewinding gives none back
    pinned: bool = False  # a session owns it


class Prefix(NamedTuple):
    source: SequenceCache | None
    length: int
    # Both may be longer, since a ring drops positions and a recurrent state keeps only a few.
    computed: int  # by the source, or by a busy cache
    seen: int  # by any cache


class _Shelf(OrderedDict[SequenceCache, None]):
    """Caches, the least recently used first."""

    size = 0  # of them all


class CachePool:
    """All of a back end's sequences. Only the thread whose turn it is may call it."""

    def __init__(self, backend: Backend, budget: int, most_idle: int) -> None:
        self.budget = budget  # in positions
        self.abandoned: deque[SequenceCache] = deque()  # a session's finalizer may add to this
        # Of the tasks that had to make way. Only the budget drops these, and not `most_idle`.
        self.awaited: dict[Any, SequenceCache] = {}
        self._backend = backend
        self._most_idle = most_idle
        self._busy = _Shelf()  # a task is using each
        self._resting = _Shelf()  # of sessions, between their calls
        self._idle = _Shelf()  # kept only in case a later prompt starts the same way
        self._names = itertools.count()

    @property
    def room(self) -> int:
        """Positions that are free, or would be without the idle caches."""
        return self.budget - self._busy.size - self._resting.size

    def fits(self, length: int, cache: SequenceCache | None = None) -> bool:
        """Whether there is room for a new cache of this length, or for this one to grow to it."""
        return charge(self._backend, length) - (cache.size if cache else 0) <= self.room

    def closest(self, tokens: list[int], text_length: int) -> Prefix:
        """The longest prefix of `tokens` that a cache can give to a text of this length."""
        sessions = itertools.islice(reversed(self._resting), _MOST_SESSIONS_COMPARED)
        caches = [*self._idle, *self._busy, *sessions]
        source, shared = longest_sharing(caches, tokens)
        best, given, seen = None, 0, shared
        while source:
            point = self.resume_point(source, shared, text_length)
            if point > given and self.resumes(source, point, point):
                best, given = source, point
            caches.remove(source)
            source, shared = longest_sharing(caches if given < shared else (), tokens, given + 1)
        computed = max(given, longest_sharing(self._busy, tokens, given + 1)[1])
        return Prefix(best, given, computed, seen)

    def resume_point(self, cache: SequenceCache, most: int, text_length: int) -> int:
        return self._backend.resume_point(cache.sequence, most, text_length)

    def resumes(self, cache: SequenceCache, start: int, text_length: int) -> bool:
        return self._backend.resumes(cache.sequence, start, text_length)

    def acquire(self, length: int, source: SequenceCache | None, shared: int) -> SequenceCache:
        """A busy cache of `length` positions, which must fit, that starts as `source` does."""
        size = charge(self._backend, length)
        # A cache never shrinks, so a short prompt in a long one's would hold room that others need.
        if source and source in self._idle and shared and source.size <= 2 * size:
            loses_little = len(source.tokens) - shared <= shared // 2
            if loses_little or self._idle.size + size > self.room:
                del source.tokens[shared:]
                self.occupy(source, length)
                return source
        cache = self.create()  # idle until it is filled, so that an interruption leaks nothing
        if source and shared >= WORTH_SHARING:
            self.fill(cache, source.tokens[:shared], self.read(source, shared), source)
        self.occupy(cache, length)
        return cache

    def create(self, pinned: bool = False) -> SequenceCache:
        cache = SequenceCache(next(self._names), pinned=pinned)
        self._move(cache, self._resting if pinned else self._idle)
        return cache

    def occupy(self, cache: SequenceCache, length: int) -> None:
        self._move(cache, self._busy)
        self.grow(cache, length)

    def grow(self, cache: SequenceCache, length: int) -> bool:
        """Charge a cache for `length` positions, if there is room, at the cost of idle ones."""
        extra = max(0, charge(self._backend, length) - cache.size)
        if extra > self.room:
            return False
        for shelf in self._shelves_with(cache):
            shelf.size += extra
            cache.size += extra
        while self._idle.size > self.room:
            self.drop(next(other for other in self._idle if other is not cache))
        return True

    def read(self, cache: SequenceCache, length: int) -> CacheContents:
        return self._backend.read_cache(cache.sequence, length)

    def fill(
        self,
        cache: SequenceCache,
        tokens: list[int],
        contents: CacheContents,
        source: SequenceCache | None = None,
    ) -> None:
        """Give a new cache its contents, which must fit, and may have been read from `source`."""
        self.grow(cache, len(tokens))
        self._backend.write_cache(cache.sequence, contents, len(tokens))
        if source:
            self._backend.share_snapshots(source.sequence, cache.sequence)
        cache.tokens = tokens

    def retire(self, cache: SequenceCache, keep: bool) -> None:
        """The task that used this cache is over."""
        if cache.pinned or (keep and cache.tokens):
            self._move(cache, self._resting if cache.pinned else self._idle)
        else:
            self.drop(cache)
        awaited = self._idle.keys() & self.awaited.values()
        while len(self._idle) > self._most_idle + len(awaited):
            self.drop(next(other for other in self._idle if other not in awaited))

    def take_back_abandoned(self) -> None:
        while self.abandoned:
            cache = self.abandoned.popleft()
            cache.pinned = False
            if cache in self._resting:
                self.retire(cache, keep=True)

    def drop(self, cache: SequenceCache) -> None:
        self._move(cache, None)
        self._backend.release(cache.sequence)

    def _move(self, cache: SequenceCache, target: _Shelf | None) -> None:
        for shelf in self._shelves_with(cache):
            shelf.size -= cache.size
            del shelf[cache]
        if target is not None:
            target.size += cache.size
            target[cache] = None

    def _shelves_with(self, cache: SequenceCache) -> list[_Shelf]:
        return [shelf for shelf in (self._busy, self._resting, self._idle) if cache in shelf]


def charge(backend: Backend, length: int) -> int:
    """A sequence's share of the budget, in positions: its length, less what rings have dropped,
    and plus what its recurrent states and their snapshots take."""
    each = backend.position_bytes
    return length - (length * each - backend.cache_bytes(length)) // max(1, each)


def longest_sharing(
    holders: Iterable[Holder], tokens: list[int], least: int = 1
) -> tuple[Holder | None, int]:
    """The first that shares the longest prefix with `tokens`, if it has `least`; and its length.

    Each new sequence meets every other here, so most are passed over for one token's comparison.
    """
    found, length, last, wanted = None, 0, least - 1, tokens[:least]
    for holder in holders:
        if last >= len(tokens):
            break
        other = holder.tokens
        if last < len(other) and other[last] == tokens[last] and other[: last + 1] == wanted:
            found, length = holder, shared_prefix(other, tokens)
            last, wanted = length, tokens[: length + 1]
    return found, length


def shared_prefix(a: list[int], b: list[int]) -> int:
    length, known, step = min(len(a), len(b)), 0, 8
    while known < length and a[known : known + step] == b[known : known + step]:
        known, step = known + step, 2 * step
    ends = range(known + 1, min(length, known + step) + 1)
    return min(length, known + bisect.bisect(ends, False, key=lambda e: a[known:e] != b[known:e]))
