"""A KV cache that lasts across calls."""

import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from ggufsmith.container import Floats, Weights
from ggufsmith.errors import Error
from ggufsmith.files import StrPath
from ggufsmith.forks import after_fork
from ggufsmith.quantities import checked
from ggufsmith.runtime.backends import CacheContents
from ggufsmith.runtime.cache import SequenceCache
from ggufsmith.runtime.closable import Closable
from ggufsmith.runtime.engine import Engine
from ggufsmith.runtime.prompts import Ids, Limits
from ggufsmith.runtime.scoring import LogitsTask
from ggufsmith.runtime.session_file import read_session, write_session


class Session(Closable):
    """Made by `Model.session`. A call that fails or is interrupted leaves it as it was."""

    def __init__(
        self, engine: Engine, limits: Limits, weights: Weights, path: StrPath | None = None
    ) -> None:
        self._engine = engine
        self._limits = limits
        self._weights = weights
        self._renew_lock()
        after_fork(self, Session._renew_lock)
        self._tokens: list[int] = []  # the cache may hold more, or need a replay
        with engine.turn():
            self._cache = engine.pool.create(pinned=True)
        self._unpin = weakref.finalize(self, engine.pool.abandoned.append, self._cache)
        if path is not None:
            tokens, contents = read_session(Path(path), weights, engine.backend.graph)
            self._fill(tokens and limits.ids(tokens, what="the session"), lambda: contents)

    @property
    def tokens(self) -> list[int]:
        return self._tokens.copy()

    def feed(self, ids: Ids) -> Floats:
        """Append any number of ids, and return the logits that follow the last: [vocabulary]."""
        with self._lock:
            self._refuse_if_closed()
            tokens = self._tokens + self._limits.ids(ids, len(self._tokens), "the input")
            logits = self._compute(tokens)
            self._tokens = tokens
        return logits

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens; if it is negative, drop that many from the end."""
        with self._lock:
            held = len(self._tokens)
            self._tokens = self._tokens[: checked("the length", length, int, -held, held)]

    def fork(self) -> "Session":
        """A session of its own with the same tokens."""
        with self._lock:
            self._refuse_if_closed()
            self._replay_if_lost()
            twin = Session(self._engine, self._limits, self._weights)
            twin._fill(self.tokens, self._contents, self._cache)
        return twin

    def save(self, path: StrPath) -> None:
        """Write a file that `Model.session(path)` resumes. Only a saved session is overwritten."""
        with self._lock:
            self._refuse_if_closed()
            self._replay_if_lost()
            with self._engine.turn():
                contents = self._contents()
            write_session(Path(path), self._weights, self._tokens, contents)

    def close(self) -> None:
        with self._lock:
            if self._unpin.detach() and not self._engine.closed:
                with self._engine.turn():
                    self._engine.pool.drop(self._cache)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def _compute(self, tokens: list[int]) -> Floats:
        task = LogitsTask(tokens, len(tokens) - 1, self._limits.vocabulary, self._cache)
        self._engine.complete([task])
        logits: Floats = task.logits[0]
        return logits

    def _replay_if_lost(self) -> None:
        """After rewinding past a ring or between snapshots, or after an interrupted replay."""
        length = len(self._tokens)
        with self._engine.turn():
            is_whole = self._cache.tokens[:length] == self._tokens
            is_held = is_whole and self._engine.pool.resumes(self._cache, length, length)
        if not is_held:
            self._compute(self.tokens)

    def _contents(self) -> CacheContents:
        return self._engine.pool.read(self._cache, len(self._tokens)) if self._tokens else []

    def _fill(
        self,
        tokens: list[int],
        contents: Callable[[], CacheContents],
        source: SequenceCache | None = None,
    ) -> None:
        with self._engine.turn():
            if not self._engine.pool.fits(len(tokens)):
                raise self._engine.out_of_room()
            if tokens:
                self._engine.pool.fill(self._cache, tokens.copy(), contents(), source)
        self._tokens = tokens

    def _refuse_if_closed(self) -> None:
        if not self._unpin.alive:
            raise Error("the session is closed", "open another", file=self._limits.source)
