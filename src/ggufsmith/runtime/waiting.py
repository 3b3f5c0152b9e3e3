"""The tasks that wait for a place in the steps, in an order that is fair to each caller."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from itertools import chain

from ggufsmith.runtime.task import Task


class WaitingTasks:
    """The tasks of one call keep their order. Only `add` is safe outside the engine's turn."""

    def __init__(self) -> None:
        self._arrived: deque[Sequence[Task]] = deque()
        self._calls: OrderedDict[object, deque[Task]] = OrderedDict()  # in the order of their turns

    def __bool__(self) -> bool:
        return bool(self._arrived or self._calls)

    def __iter__(self) -> Iterator[Task]:
        self._take_in()
        return chain.from_iterable(self._calls.values())

    def add(self, tasks: Sequence[Task]) -> None:
        if tasks:
            call = object()
            for task in tasks:
                task.call = call
            self._arrived.append(tuple(tasks))

    def firsts(self, most: int) -> list[Task]:
        """The next task of each call, for up to `most` calls."""
        self._take_in()
        firsts: list[Task] = []
        over = []
        for call, tasks in self._calls.items():
            if len(firsts) == most:
                break
            while tasks and tasks[0].done:
                tasks.popleft()
            if tasks:
                firsts.append(tasks[0])
            else:
                over.append(call)
        for call in over:
            del self._calls[call]
        return firsts

    def next(self, running: Counter[object]) -> Task | None:
        """Of the call that has the fewest tasks `running`."""
        return min(self.firsts(len(running) + 1), key=lambda task: running[task.call], default=None)

    def remove(self, task: Task) -> None:
        """`task` is one of `firsts`. Its call goes to the back."""
        self._calls[task.call].popleft()
        if self._calls[task.call]:
            self._calls.move_to_end(task.call)
        else:
            del self._calls[task.call]

    def put_back(self, task: Task) -> None:
        if task.call not in self._calls:
            self._calls[task.call] = deque()
            self._calls.move_to_end(task.call, last=False)
        self._calls[task.call].appendleft(task)

    def clear(self) -> None:
        self._arrived.clear()
        self._calls.clear()

    def _take_in(self) -> None:
        while self._arrived:
            tasks = self._arrived[0]
            self._calls[tasks[0].call] = deque(tasks)
            self._arrived.popleft()
