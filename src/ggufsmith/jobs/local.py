"""The default executor: worker processes on this machine."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection

from ggufsmith.jobs.survey import Survey
from ggufsmith.jobs.work import Outcome, work
from ggufsmith.machine import available_memory, thread_count


def default_workers() -> int:
    """Each conversion uses all cores; a few at once hide each other's downloads and waits."""
    return min(thread_count(), 4)


class LocalPool:
    """Each worker is a pool of its own, since one that dies takes its whole pool with it."""

    def __init__(self, workers: int | None) -> None:
        self._asked_workers, self._cores = workers, thread_count()
        self._workers = workers or default_workers()
        self._memory = available_memory()
        self._context = multiprocessing.get_context("spawn")
        self._lifeline, self._our_end = self._context.Pipe(duplex=False)
        self._idle: list[ProcessPoolExecutor] = []
        self._running: dict[Future[Outcome], tuple[ProcessPoolExecutor, Survey]] = {}

    def has_room(self, survey: Survey) -> bool:
        running = (other for future, (_, other) in self._running.items() if not future.done())
        together = [survey, *running]
        # Running a model keeps all cores in step, so it shares them only if it is told to.
        alone = any(s.order.job.runs_the_model and not s.order.job.threads for s in together)
        most = 1 if alone and not self._asked_workers else self._workers
        fits = sum(each.memory for each in together) <= self._memory
        return len(together) == 1 or (len(together) <= most and fits)

    def start(self, survey: Survey, last_user: bool) -> Future[Outcome]:
        for ended in [future for future in self._running if future.done()]:
            self._idle.append(self._running.pop(ended)[0])
        job = survey.order.job
        sharing = self._asked_workers if job.runs_the_model and self._asked_workers else 1
        threads = job.threads or max(1, self._cores // sharing)
        while True:
            pool = self._idle.pop() if self._idle else self._new_worker()
            with suppress(BrokenProcessPool):
                future = pool.submit(work, survey.order, threads, last_user)
                self._running[future] = pool, survey
                return future

    def close(self) -> None:
        ended = (pool for future, (pool, _) in self._running.items() if future.done())
        for pool in (*self._idle, *ended):
            pool.shutdown()
        self._our_end.close()  # which ends the workers that are busy
        for pool, _ in self._running.values():
            pool.shutdown()

    def _new_worker(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, self._context, _end_with_the_batch, (self._lifeline,))


def _end_with_the_batch(lifeline: Connection) -> None:
    """The pipe closes when the batch ends, even by a kill. No output is ever half there."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
