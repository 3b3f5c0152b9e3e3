"""Threads for requests, which nothing waits for once their answers are not wanted."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

from ggufsmith.checkpoint.remote.ranges import CONNECTIONS
from ggufsmith.checkpoint.remote.retries import SECONDS_A_WAIT

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def in_background(work: Callable[[], Outcome]) -> Future[Outcome]:
    """An executor's threads are joined at exit, where a stalled request would hold up Ctrl-C."""
    future: Future[Outcome] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_parallel(work: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
    running: deque[Future[Outcome]] = deque()
    outcomes = []
    for item in items:
        if len(running) == CONNECTIONS:
            outcomes.append(_outcome(running.popleft()))
        running.append(in_background(partial(work, item)))
    return outcomes + list(map(_outcome, running))


def _outcome(future: Future[Outcome]) -> Outcome:
    while not future.done():
        wait([future], SECONDS_A_WAIT)
    return future.result()
