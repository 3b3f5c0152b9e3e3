"""Between the event loop and the engine: a bounded queue, and waking requests that have news."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ggufsmith.runtime.background import Background
from ggufsmith.runtime.generation import Generation
from ggufsmith.runtime.model import Model
from ggufsmith.serve.refusals import Refusal


class Dispatcher:
    """Lives in the event loop's thread."""

    def __init__(self, model: Model, max_queue: int) -> None:
        loop = asyncio.get_running_loop()
        self._background = Background(model, lambda: loop.call_soon_threadsafe(self.wake))
        self.prepare, self.source = self._background.prepare, self._background.source
        self.capacity = self._background.parallel + max_queue
        self.sequences = 0  # running or waiting
        self._jobs: set[Generation] = set()
        self._sleepers: dict[asyncio.Event, Callable[[], bool]] = {}
        self._stopping: Refusal | None = None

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
    def running(self, jobs: Sequence[Generation]) -> Iterator[None]:
        if self._stopping:
            raise self._stopping
        self._jobs.update(jobs)
        try:
            self._background.submit(jobs)
            yield
        finally:
            self._jobs.difference_update(jobs)
            for job in jobs:
                job.end()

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
        for job in self._jobs:
            job.end(self._stopping)
        self.wake()
        await asyncio.to_thread(self._background.stop)
