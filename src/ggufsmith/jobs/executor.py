"""What runs the work: a local pool, or a Ray cluster."""

from concurrent.futures import Future
from typing import Protocol

from ggufsmith.jobs.survey import Survey
from ggufsmith.jobs.work import Outcome


class Executor(Protocol):
    def has_room(self, survey: Survey) -> bool:
        """Whether this job should start now, beside those that are running."""

    def start(self, survey: Survey, last_user: bool) -> Future[Outcome]:
        """The future raises if its worker is lost."""

    def close(self) -> None:
        """Stops whatever still runs."""
