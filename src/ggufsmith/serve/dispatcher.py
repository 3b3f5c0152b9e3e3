"""Between the event loop and the engine: a bounded queue, a thread for steps, and their news."""

import asyncio
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ggufsmith.errors import Error
from ggufsmith.runtime.model import Model
from ggufsmith.runtime.task import Task
from ggufsmith.serve.bodies import RequestLimits
from ggufsmith.serve.refusals import Refusal


class Dispatcher:
    """Lives in the event loop's thread, but for `_run_steps`."""

    def __init__(self, model: Model, max_queue: int) -> None:
        self._engine = model._engine
        self.capacity = self._engine.parallel + max_queue
        self.sizes = RequestLimits(self.capacity, model.context, model._limits.vocabulary)
        self._requests: dict[int, Sequence[Task]] = {}
        self._sleepers: dict[asyncio.Event, Callable[[], object]] = {}
        self._stopping: Refusal | None = None
        self._loop, self._has_work = asyncio.get_running_loop(), threading.Event()
        self._thread = threading.Thread(target=self._run_steps, name="ggufsmith-steps", daemon=True)
        self._thread.start()

    @property
    def sequences(self) -> int:
        """Those that run or wait. One that is written holds no place, whether it is read or not."""
        return sum(self._unfinished())

    def refuse_without_room(self, count: int) -> None:
        """A request counts for no more than can run at once, so one never fills the queue."""
        if (
            sum(min(each, self._engine.parallel) for each in (count, *self._unfinished()))
            > self.capacity
        ):
            message = f"the queue is full ({self.capacity} sequences); try again shortly"
            raise Refusal(429, message, "queue_full")

    def refuse_if_unfit(self) -> None:
        try:
            self._engine.check_files()
        except Error as error:
            raise Refusal(503, str(Refusal.failure(error))) from error

    @contextmanager
    def running(self, tasks: Sequence[Task]) -> Iterator[None]:
        if self._stopping:
            raise self._stopping
        self.refuse_if_unfit()
        self.refuse_without_room(len(tasks))
        self._requests[id(tasks)] = tasks
        try:
            self._engine.submit(tasks)
            self._has_work.set()
            yield
        finally:
            del self._requests[id(tasks)]
            for task in tasks:
                task.end()

    async def until(self, condition: Callable[[], object]) -> None:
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
        for task in itertools.chain(*self._requests.values()):
            task.end(self._stopping)
        self.wake()
        self._has_work.set()
        await asyncio.to_thread(self._thread.join)

    def _unfinished(self) -> list[int]:
        return [sum(not task.done for task in tasks) for tasks in self._requests.values()]

    def _run_steps(self) -> None:
        while not self._stopping:
            self._has_work.wait()
            self._has_work.clear()
            while self._engine.has_tasks and not self._stopping:
                self._engine.step()
                self._loop.call_soon_threadsafe(self.wake)
