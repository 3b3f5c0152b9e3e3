"""Runs a model's steps in a thread of their own, for a caller that cannot wait for them."""

import threading
from collections.abc import Callable, Sequence

from ggufsmith.runtime.generation import Generation
from ggufsmith.runtime.model import Model


class Background:
    """`after_step` is called in that thread, whenever a job may have moved on."""

    def __init__(self, model: Model, after_step: Callable[[], object]) -> None:
        self.prepare = model._generations
        self._engine = model._engine
        self.parallel, self.source = self._engine.parallel, self._engine.source
        self._after_step = after_step
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="ggufsmith-steps", daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Generation]) -> None:
        self._engine.submit(jobs)
        self._woken.set()

    def stop(self) -> None:
        """Returns when the step under way has ended."""
        self._stopping = True
        self._woken.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping:
            self._woken.wait()
            self._woken.clear()
            while self._engine.has_jobs and not self._stopping:
                self._engine.step()
                self._after_step()
