"""A small model that guesses for a large one, with a back end and caches of its own."""

import time
from collections.abc import Container, Mapping

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.runtime.backends import Backend, Batch, Run
from ggufsmith.runtime.cache import CachePool, SequenceCache, shared_prefix
from ggufsmith.runtime.speculation.costs import MOST_ROWS, StepCosts
from ggufsmith.runtime.task import Task


class DraftModel:
    """It reads a task's text only once it is asked to guess for it."""

    def __init__(
        self, backend: Backend, context: int, cache_bytes: int, parallel: int, vocabulary: int
    ) -> None:
        """`vocabulary` is the large model's."""
        self.backend = backend
        self.costs = StepCosts(backend.graph.work(0))
        self._context, self._vocabulary = context, vocabulary
        self._own_vocabulary = backend.graph.results[0].width
        budget = cache_bytes // max(1, backend.position_bytes)
        self._pool = CachePool(backend, budget, most_idle=parallel)
        self._caches: dict[Task, SequenceCache] = {}

    def keep_only(self, running: Container[Task]) -> None:
        for task in [task for task in self._caches if task not in running]:
            self._pool.retire(self._caches.pop(task), keep=True)

    def unread(self, task: Task) -> int | None:
        """How many of its tokens must be read before a guess; None if there is no room for them."""
        length, pool = len(task.tokens), self._pool
        if length > self._context or not pool.fits(length, cache := self._caches.get(task)):
            return None
        if cache is None:
            prefix = pool.closest(task.tokens[:-1], length)
            cache = self._caches[task] = pool.acquire(length, prefix.source, prefix.length)
        shared = min(shared_prefix(cache.tokens, task.tokens), length - 1)
        del cache.tokens[pool.resume_point(cache, shared, length) :]
        return length - len(cache.tokens)

    def can_read(self, task: Task, guesses: int) -> bool:
        """Whether so many may follow the task's text. It makes room for them."""
        cache, length = self._caches[task], len(task.tokens)
        most = min(self._context - length, self.backend.most_guesses(cache.sequence, length))
        return guesses <= most and self._pool.grow(cache, length + guesses)

    def logits(self, guessed: Mapping[Task, list[int]]) -> dict[Task, Floats]:
        """One step, for the rows that follow each task's tokens and then its guesses. A text of
        which too much is unread only gets further."""
        tokens: list[int] = []
        runs: dict[Task, Run] = {}
        outputs: dict[Task, int] = {}
        for task, guesses in guessed.items():
            cache = self._caches[task]
            start = len(cache.tokens)
            unread = task.tokens[start:] + guesses[max(0, start - len(task.tokens)) :]
            if count := min(len(unread), MOST_ROWS - len(tokens)):
                if start < len(task.tokens):
                    self.backend.keep_snapshot(cache.sequence, start, branches=False)
                runs[task] = Run(cache.sequence, start, count)
                tokens += unread[:count]
                outputs |= {task: len(tokens) - 1} if count == len(unread) else {}
        batch = Batch(
            np.array([id if id < self._own_vocabulary else 0 for id in tokens], np.int32),
            list(runs.values()),
            np.array(list(outputs.values()), np.int32),
            text_lengths={run.sequence: len(task.tokens) for task, run in runs.items()},
        )
        began = time.perf_counter()
        (logits,) = self.backend.step(batch)
        self.costs.observe(len(tokens), time.perf_counter() - began)
        for task, (_, rows) in zip(runs, batch.spans(), strict=True):
            self._caches[task].tokens += tokens[rows]
        if (lacking := self._vocabulary - self._own_vocabulary) > 0:
            logits = np.pad(logits, ((0, 0), (0, lacking)), constant_values=-np.inf)
        return dict(zip(outputs, logits[:, : self._vocabulary], strict=True))
