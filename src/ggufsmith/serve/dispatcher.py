"""Between the event loop and the engine: a bounded queue, a thread for steps, and their news."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ggufsmith.runtime.generation import Generation
from ggufsmith.runtime.model import Model
from ggufsmith.serve.refusals import Refusal


class Dispatcher:
    """Lives in the event loop's thread, but for `_run_steps`."""

    def __init__(self, model: Model, max_queue: int) -> None:
        self.prepare, self._engine = model._generations, model._engine
        self.capacity = self._engine.parallel + max_queue
        self.sequences = 0  # running or waiting
        self._tasks: set[Generation] = set()
        self._sleepers: dict[asyncio.Event, Callable[[], bool]] = {}
        self._stopping: Refusal | None = None
        self._loop, self._has_work = asyncio.get_running_loop(), threading.Event()
        self._thread = threading.Thread(target=self._run_steps, name="ggufsmith-steps", daemon=True)
        self._thread.start()

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Room for `count` sequences, now or not at all."""
        if count > self.capacity:
            message = f"{count} sequences are over the limit of {self.capacity}; send fewer at once"
            raise Refusal(400, message, "too_many_sequences")
        if self.sequences + count > self.capacity:
            message = f"the queue is full ({self.capacity} sequences); try again shortly"
            raise Refusal(429, message, "queue_full")
        self.sequences += count
        try:
            yield
        finally:
            self.sequences -= count

    @contextmanager
    def running(self, tasks: Sequence[Generation]) -> Iterator[None]:
        if self._stopping:
            raise self._stopping
        self._tasks.update(tasks)
        try:
            self._engine.submit(tasks)
            self._has_work.set()
            yield
        finally:
            self._tasks.difference_update(tasks)
            for task in tasks:
                task.end()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Sleep until a step, or whatever else calls `wake`, has made the condition true."""
        if condition():
            return
        self._sleepers[event := asyncio.Event()] = condition
        try:
            await event.wait()
        finally:
            del self._sleepers[event]

    def wake(self) -> None:
        for event, condition in self._sleepers.items():
            if condition():
                event.set()

    async def stop(self) -> None:
        """Answer every open request with an error, so that none holds the server up."""
        self._stopping = Refusal(503, "the server is shutting down; try again later")
        for task in self._tasks:
            task.end(self._stopping)
        self.wake()
        self._has_work.set()
        await asyncio.to_thread(self._thread.join)

    def _run_steps(self) -> None:
        while not self._stopping:
            self._has_work.wait()
            self._has_work.clear()
            while self._engine.has_tasks and not self._stopping:
                self._engine.step()
                self._loop.call_soon_threadsafe(self.wake)
