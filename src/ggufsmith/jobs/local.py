"""The default executor: worker processes on this machine."""

from concurrent.futures import Future

from ggufsmith.jobs.process import WorkerProcess
from ggufsmith.jobs.survey import Survey
from ggufsmith.jobs.work import Outcome, work
from ggufsmith.machine import available_memory, thread_count


def default_workers() -> int:
    """Each conversion uses all cores; a few at once hide each other's downloads and waits."""
    return min(thread_count(), 4)


class LocalPool:
    def __init__(self, workers: int | None) -> None:
        self._asked_workers, self._cores = workers, thread_count()
        self._workers = workers or default_workers()
        self._memory = available_memory()
        self._idle: list[WorkerProcess] = []
        self._running: dict[Future[Outcome], tuple[WorkerProcess, Survey]] = {}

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
        while self._idle and not self._idle[-1].is_alive:
            self._idle.pop().close()
        worker = self._idle.pop() if self._idle else WorkerProcess()
        future = worker.call(work, survey.order, threads, last_user)
        self._running[future] = worker, survey
        return future

    def close(self) -> None:
        for worker in (*self._idle, *(worker for worker, _ in self._running.values())):
            worker.close()
