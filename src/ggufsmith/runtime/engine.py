"""Continuous batching: each step advances every running task, and waiting tasks join as room frees.

The engine has no thread of its own. Whoever waits for a task takes turns with the other callers at
running steps, and each step serves them all. Calls share the places evenly, so neither many
sequences nor a long prompt makes another call wait for long. A step that reads no prompt may also
run guesses at each task's next tokens, and the task gets the rows of those that were right.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ggufsmith.container import Floats
from ggufsmith.errors import Error
from ggufsmith.forks import TurnLock, after_fork
from ggufsmith.runtime.backends import Backend, Batch, Run
from ggufsmith.runtime.branches import branches_off, likely_branches
from ggufsmith.runtime.cache import (
    WORTH_SHARING,
    CachePool,
    SequenceCache,
    longest_sharing,
    shared_prefix,
)
from ggufsmith.runtime.pace import TILE, Pace
from ggufsmith.runtime.speculation.speculator import Speculator
from ggufsmith.runtime.task import Task
from ggufsmith.runtime.waiting import WaitingTasks

_MOST_LOGITS = 1 << 24  # in one step: 64 MB
_MOST_COMPARED = 256  # waiting calls, in the search for a short prompt
_MOST_OVERTAKEN = 4


class Engine:
    def __init__(
        self,
        backend: Backend,
        source: str,
        cache_tokens: int,
        parallel: int,
        speculator: Speculator | None = None,
    ) -> None:
        self.backend = backend
        self.speculator = speculator
        self.source = source
        self.parallel = parallel
        self.pool = CachePool(backend, cache_tokens, most_idle=parallel)
        self.closed = False
        self._pace = Pace(backend.graph, backend.most_step_tokens)
        self._most_rows = max(TILE, _MOST_LOGITS // backend.graph.results[0].width)
        self._waiting = WaitingTasks()
        self._shortest_first = False
        self._running: dict[Task, SequenceCache] = {}  # the oldest first
        self._lock = TurnLock()
        after_fork(self, Engine._end_other_threads_tasks)

    @property
    def has_tasks(self) -> bool:
        return bool(self._running or self._waiting)

    def submit(self, tasks: Sequence[Task]) -> None:
        """Safe from any thread, and never waits."""
        self._refuse_if_closed()
        self._waiting.add(tasks)

    def complete(self, tasks: Sequence[Task]) -> None:
        """Run the tasks to their ends. If one fails, or on Ctrl-C, give up the rest."""
        try:
            self.submit(tasks)
            for task in tasks:
                self.advance(task)
        finally:
            for task in tasks:
                task.end()

    def advance(self, task: Task, until: Callable[[], bool] = lambda: False) -> None:
        """Run steps until the task is done or has come far enough."""
        while not (task.done or until()):
            with self.turn():
                if not (task.done or until()):
                    self._step()
        if task.error:
            raise task.error

    def step(self) -> None:
        """For a thread that waits for no task itself: a failure goes to those that do."""
        try:
            with self.turn():
                self._step()
        except Exception as error:
            for task in [*self._running, *self._waiting]:
                task.end(error)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Sole use of the back end and the pool."""
        with self._lock.held():
            self._refuse_if_closed()
            self._retire_done()
            yield

    def close(self) -> None:
        self.closed = True
        with self._lock.held():
            for task in [*self._running, *self._waiting]:
                task.end(self._closed_error())
            self._running.clear()
            self._waiting.clear()
            for backend in self._backends():
                backend.close()

    def check_files(self) -> None:
        for backend in self._backends():
            backend.check_files()

    def out_of_room(self) -> Error:
        return Error(
            f"open sessions leave too little of the KV cache's budget of {self.pool.budget:,} "
            "tokens",
            "close some, or load the model with more cache_bytes",
            file=self.source,
        )

    def _backends(self) -> list[Backend]:
        draft = self.speculator and self.speculator.draft
        return [self.backend, draft.backend] if draft else [self.backend]

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise self._closed_error()

    def _closed_error(self) -> Error:
        return Error("the model is closed", "load it again", file=self.source)

    def _end_other_threads_tasks(self) -> None:
        """Nobody in a forked child waits for them, and they would hold their places."""
        cause = "the thread that started this did not survive fork()"
        for task in [*self._running, *self._waiting]:
            if task.thread != threading.get_ident():
                task.end(Error(cause, "start it again", file=self.source))

    def _retire_done(self) -> None:
        self.pool.take_back_abandoned()
        self.pool.awaited = {t: cache for t, cache in self.pool.awaited.items() if not t.done}
        for task in [task for task in self._running if task.done]:
            self.pool.retire(self._running.pop(task), task.keeps_cache)
        if self.speculator:
            self.speculator.keep_only(self._running)

    def _step(self) -> None:
        self._make_room()
        self._share_places()
        for task, cache in self._running.items():
            self._keep_what_serves(cache, task)
        runs = self._plan()
        if not runs:
            return
        decodes = all(run.start + 1 == len(task.tokens) for task, run in runs.items())
        speculator = self.speculator if decodes else None
        try:
            for task in runs:
                self._offer_snapshot(task)
            guesses = self._guesses(speculator, runs) if speculator else {}
            batch = _batch_of(runs, guesses)
            began = time.perf_counter()
            (logits,) = self.backend.step(batch)
        except Exception as error:  # after Ctrl-C the books are unchanged, and the step runs again
            for task in runs:
                task.end(error)
        else:
            seconds = time.perf_counter() - began
            self._pace.observe(sum(self._pace.work(r.start, r.count) for r in batch.runs), seconds)
            self._deliver(runs, guesses, logits)
            if speculator:
                written = {task: task.tokens[run.start + 1 :] for task, run in runs.items()}
                speculator.learn(written, len(batch.tokens), seconds)
        self._retire_done()

    def _guesses(self, speculator: Speculator, runs: dict[Task, Run]) -> dict[Task, list[int]]:
        """No task is put back to make room for a guess."""
        limits = {t: self.backend.most_guesses(r.sequence, len(t.tokens)) for t, r in runs.items()}
        return {
            task: guesses
            for task, guesses in speculator.propose(limits, self._most_rows).items()
            if self.pool.grow(self._running[task], len(task.tokens) + len(guesses))
        }

    def _deliver(
        self, runs: dict[Task, Run], guesses: dict[Task, list[int]], logits: Floats
    ) -> None:
        for task, (_, start, count) in runs.items():
            cache, guessed = self._running[task], guesses.get(task, [])
            wanted = max(0, start + count - task.wanted)
            rows, logits = logits[: wanted + len(guessed)], logits[wanted + len(guessed) :]
            try:
                cache.tokens += task.tokens[start : start + count]
                _give(task, rows[:wanted])
                for guess, row in zip(guessed, rows[wanted:], strict=True):
                    if task.done or task.tokens[-1] != guess:
                        break
                    cache.tokens.append(guess)
                    _give(task, row[None])
            except Exception as error:
                task.end(error)
            except BaseException:
                task.end(Error("another thread was interrupted", "try again", file=self.source))
                raise

    def _keep_what_serves(self, cache: SequenceCache, task: Task) -> None:
        """If the back end cannot go on from there, the text is replayed from where it can."""
        del cache.tokens[self.pool.resume_point(cache, len(cache.tokens), len(task.tokens)) :]

    def _offer_snapshot(self, task: Task) -> None:
        if self.backend.is_recurrent and task.outlasts:
            cache = self._running[task]
            position = len(cache.tokens)
            self.backend.keep_snapshot(cache.sequence, position, position in task.branches)
            if task.ends_with_question and task.branches == [position]:
                self.backend.hold_snapshot(cache.sequence, position)
            task.branches = [branch for branch in task.branches if branch > position]

    def _make_room(self) -> None:
        """Let every running task grow, within the budget."""
        for task in list(self._running):
            while task in self._running and not self.pool.grow(
                self._running[task], len(task.tokens)
            ):
                self._preempt()

    def _share_places(self) -> None:
        """A call that waits takes a place from one that has at least two more than it has."""
        while self._running and (task := self._waiting.next(counts := self._counts())):
            has_place = len(self._running) < self.parallel and self._fits(task)
            if has_place or max(counts.values()) < counts[task.call] + 2:
                return
            self._preempt()

    def _preempt(self) -> None:
        """The youngest task of the largest call goes back to wait. Its cache may be lost."""
        counts = self._counts()
        task = max(reversed(self._running), key=lambda task: counts[task.call])
        self._waiting.put_back(task)
        self.pool.awaited[task] = cache = self._running.pop(task)
        self.pool.retire(cache, keep=True)

    def _counts(self) -> Counter[object]:
        return Counter(task.call for task in self._running)

    def _plan(self) -> dict[Task, Run]:
        """A token for each task that decodes; then prompts, as far as time allows."""
        runs = {
            task: Run(cache.sequence, len(cache.tokens), 1)
            for task, cache in self._running.items()
            if len(cache.tokens) + 1 == len(task.tokens)
        }
        work = self._pace.allowance - sum(self._pace.work(run.start, 1) for run in runs.values())
        tokens, rows = self.backend.most_step_tokens, self._most_rows
        least = TILE if runs else max(TILE, self.backend.least_prompt_tokens)
        for task in self._prompts([task for task in self._running if task not in runs]):
            cache = self._running[task]
            start = len(cache.tokens)
            stop = next((at for at in task.branches if at > start), len(task.tokens))
            count = min(
                stop - start,
                max(least, self._pace.tokens_within(work, start)),
                tokens,
                task.wanted - start + rows,
            )
            if not self.backend.is_causal and count < stop:  # whole, even if that takes longer
                count = stop if tokens == self.backend.most_step_tokens else 0
            if count:
                runs[task] = Run(cache.sequence, start, count)
            if start + count < stop:
                break
            work -= self._pace.work(start, count)
            tokens, least = tokens - count, max(0, least - count)
            rows -= max(0, stop - max(start, task.wanted))
        return runs

    def _prompts(self, begun: list[Task]) -> Iterator[Task]:
        """The oldest first. While some take several steps, every other one is for the shortest."""
        self._shortest_first = bool(begun) and not self._shortest_first
        if self._shortest_first:
            left: Counter[object] = Counter()  # by call, whose tasks keep their order
            for task in begun:
                left[task.call] += len(task.tokens) - len(self._running[task].tokens)
            if newcomer := self._admit_shortest(left):
                begun.append(newcomer)
                left[newcomer.call] = len(newcomer.tokens) - len(self._running[newcomer].tokens)
            begun.sort(key=lambda task: left[task.call])
        yield from begun
        while first := self._waiting.next(self._counts()):
            if self._admit(first):
                yield first
            elif not first.done:
                return

    def _admit_shortest(self, begun_calls: Container[object]) -> Task | None:
        """Or else the next in turn, once that has been overtaken often enough."""
        others = [t for t in self._waiting.firsts(_MOST_COMPARED) if t.call not in begun_calls]
        if not others:
            return None
        may_overtake = others[0].overtaken < _MOST_OVERTAKEN
        task = min(others, key=lambda task: len(task.tokens)) if may_overtake else others[0]
        if not self._admit(task):
            return None
        others[0].overtaken += task is not others[0]
        return task

    def _admit(self, task: Task) -> bool:
        """Start a waiting task, if it can start now."""
        try:
            cache = self._cache_for(task) if len(self._running) < self.parallel else None
        except Exception as error:
            task.end(error)
            return False
        if cache:
            self._running[task] = cache
            self.pool.awaited.pop(task, None)
            task.reused = len(cache.tokens) if task.reused is None else task.reused
            self._waiting.remove(task)
        return bool(cache)

    def _fits(self, task: Task) -> bool:
        return self.pool.fits(len(task.tokens), task.own_cache)

    def _cache_for(self, task: Task) -> SequenceCache | None:
        cache, known = task.own_cache, task.tokens[: task.wanted]
        if not self._fits(task):
            if self._running:
                return None
            raise self.out_of_room()
        if cache:
            shared = shared_prefix(cache.tokens, known)
            del cache.tokens[shared:]
            self._keep_what_serves(cache, task)
            self._mark_branches(task, cache, shared)
            self.pool.occupy(cache, len(task.tokens))
            return cache
        prefix = self.pool.closest(known, len(task.tokens))
        if longest_sharing(self._running, known, prefix.computed + WORTH_SHARING)[0]:
            return None  # a running task is about to compute more of this prompt
        if any(branches_off(other, known, prefix.length) for other in self._running):
            return None
        cache = self.pool.acquire(len(task.tokens), prefix.source, prefix.length)
        self._mark_branches(task, cache, prefix.seen)
        return cache

    def _mark_branches(self, task: Task, cache: SequenceCache, seen: int) -> None:
        if self.backend.is_recurrent and task.outlasts:
            task.branches = likely_branches(task, len(cache.tokens), seen, self._waiting)


def _batch_of(runs: dict[Task, Run], guesses: dict[Task, list[int]]) -> Batch:
    tokens: list[int] = []
    outputs: list[int] = []
    whole_runs = []
    for task, (sequence, start, count) in runs.items():
        first, guessed = len(tokens) + max(0, task.wanted - start), guesses.get(task, [])
        tokens += task.tokens[start : start + count] + guessed
        outputs += range(first, len(tokens))
        whole_runs.append(Run(sequence, start, count + len(guessed)))
    return Batch(
        np.array(tokens, np.int32),
        whole_runs,
        np.array(outputs, np.int32),
        text_lengths={run.sequence: len(task.tokens) for task, run in runs.items()},
    )


def _give(task: Task, rows: Floats) -> None:
    if len(rows):
        task.take(rows)
        task.wanted += len(rows)
    if task.wanted == len(task.tokens):
        task.end()
