"""The books of the KV cache: which tokens each sequence holds, and what the budget has left."""

import itertools
from dataclasses import dataclass, field

from ggufsmith.runtime.backends import Backend, CacheContents

# Sequences that share fewer tokens than this, such as a BOS, are not worth a copy or a wait.
WORTH_SHARING = 8


@dataclass(eq=False)
class SequenceCache:
    sequence: int  # its name in the back end
    tokens: list[int] = field(default_factory=list)
    size: int = 0  # positions charged to the budget; rewinding gives none back
    busy: bool = False  # a task is using it
    pinned: bool = False  # a session owns it

    @property
    def idle(self) -> bool:
        """Kept only in case a later prompt starts the same way."""
        return not (self.busy or self.pinned)


class CachePool:
    """All of a back end's sequences. Only the thread whose turn it is may call it."""

    def __init__(self, backend: Backend, budget: int, most_idle: int) -> None:
        self.budget = budget  # in positions
        self._backend = backend
        self._most_idle = most_idle
        self._caches: list[SequenceCache] = []  # the least recently used first
        self._names = itertools.count()

    @property
    def used(self) -> int:
        return sum(cache.size for cache in self._caches)

    @property
    def room(self) -> int:
        """Positions that are free, or would be without the idle caches."""
        return self.budget - sum(cache.size for cache in self._caches if not cache.idle)

    def closest(self, tokens: list[int]) -> tuple[SequenceCache | None, int]:
        """The cache that holds the longest prefix of `tokens`, and that prefix's length."""
        found = [(cache, shared_prefix(cache.tokens, tokens)) for cache in self._caches]
        return max(found, key=lambda pair: (pair[1], pair[0].idle), default=(None, 0))

    def acquire(self, size: int, source: SequenceCache | None, shared: int) -> SequenceCache:
        """A busy cache of `size` positions, within `room`, that starts as `source` does."""
        # A cache never shrinks, so a short prompt in a long one's would hold room that others need.
        if source and source.idle and shared and source.size <= 2 * size:
            loses_little = len(source.tokens) - shared <= shared // 2
            if loses_little or self.used + size > self.budget:
                del source.tokens[shared:]
                source.busy = True
                self.grow(source, size)
                return source
        cache = self.create()  # idle until it is filled, so that an interruption leaks nothing
        if source and shared >= WORTH_SHARING:
            self.fill(cache, source.tokens[:shared], self.read(source, shared))
        cache.busy = True
        self.grow(cache, size)
        return cache

    def create(self) -> SequenceCache:
        self._caches.append(cache := SequenceCache(next(self._names)))
        return cache

    def grow(self, cache: SequenceCache, size: int) -> bool:
        """Charge a cache for `size` positions, if there is room, at the cost of idle ones."""
        extra = max(0, size - cache.size)
        if extra > self.room:
            return False
        cache.size += extra
        while self.used > self.budget:
            self.drop(next(other for other in self._caches if other.idle and other is not cache))
        return True

    def read(self, cache: SequenceCache, length: int) -> CacheContents:
        return self._backend.read_cache(cache.sequence, length)

    def fill(self, cache: SequenceCache, tokens: list[int], contents: CacheContents) -> None:
        """Give a new cache its contents, which must be within `room`."""
        self.grow(cache, len(tokens))
        self._backend.write_cache(cache.sequence, contents)
        cache.tokens = tokens

    def retire(self, cache: SequenceCache, keep: bool) -> None:
        """The task that used this cache is over."""
        cache.busy = False
        self._caches.remove(cache)
        self._caches.append(cache)
        if cache.idle and not (keep and cache.tokens):
            self.drop(cache)
        for oldest in [other for other in self._caches if other.idle][: -self._most_idle]:
            self.drop(oldest)

    def drop(self, cache: SequenceCache) -> None:
        self._caches.remove(cache)
        self._backend.release(cache.sequence)


def shared_prefix(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:
        return length
    return next(i for i in range(length) if a[i] != b[i])
