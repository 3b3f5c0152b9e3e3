"""The disk and the memory that a batch may use, and what its jobs hold of them."""

from collections import Counter

from ggufsmith.checkpoint.hub import Origin
from ggufsmith.errors import Error
from ggufsmith.jobs.spec import BatchSpec
from ggufsmith.jobs.survey import Survey
from ggufsmith.outputs import free_space
from ggufsmith.quantities import human_bytes


class Budget:
    """Disk is what this run adds: outputs for good, and downloads until they are dropped."""

    def __init__(self, batch: BatchSpec, surveys: list[Survey]) -> None:
        self._batch = batch
        self._most_disk = batch.disk or free_space(batch.output)
        self._outputs = self._memory = 0
        self._downloads: dict[Origin | None, int] = {}
        self._users = Counter(survey.order.download for survey in surveys if not survey.finished)

    @property
    def disk(self) -> int:
        return self._outputs + sum(self._downloads.values())

    def fits(self, survey: Survey) -> bool:
        memory = self._memory + survey.memory
        within_memory = self._batch.memory is None or memory <= self._batch.memory
        return within_memory and self.disk + self._growth(survey) <= self._most_disk

    def refuse_if_too_large(self, survey: Survey) -> None:
        """Where the job file sets no limit, the conversion itself will tell."""
        batch = self._batch
        for key, needed, left in (
            ("memory", survey.memory, batch.memory),
            ("disk", self._growth(survey), batch.disk and batch.disk - self.disk),
        ):
            if left is not None and needed > left:
                raise Error(
                    f"it needs {human_bytes(needed)} of {key}, and the budget has "
                    f"{human_bytes(left)} left",
                    f"raise `{key}` in the job file",
                    file=survey.order.job.source,
                )

    def take(self, survey: Survey) -> None:
        self._memory += survey.memory
        self._outputs += sum(survey.planned.values()) + survey.scratch_bytes
        self._downloads.setdefault(survey.order.download, survey.download_bytes)

    def give_back(self, survey: Survey, wrote: bool) -> None:
        self._memory -= survey.memory
        self._outputs -= survey.scratch_bytes
        self._outputs -= survey.replaced_bytes if wrote else sum(survey.planned.values())

    def retire(self, survey: Survey) -> None:
        """The job will not run again."""
        self._users[survey.order.download] -= 1
        if survey.order.job.drop_downloads and not self._users[survey.order.download]:
            self._downloads.pop(survey.order.download, None)

    def _growth(self, survey: Survey) -> int:
        download = 0 if survey.order.download in self._downloads else survey.download_bytes
        return download + sum(survey.planned.values()) + survey.scratch_bytes


def rehearse(batch: BatchSpec, surveys: list[Survey], workers: int) -> tuple[int, dict[str, str]]:
    """The peak disk use if jobs end in the order in which they start, and who would not fit."""
    budget, running, peak, errors = Budget(batch, surveys), list[Survey](), 0, {}
    for survey in (survey for survey in surveys if not survey.finished):
        while running and (len(running) >= workers or not budget.fits(survey)):
            budget.give_back(running[0], wrote=True)
            budget.retire(running.pop(0))
        try:
            budget.refuse_if_too_large(survey)
        except Error as error:
            errors[survey.order.job.name] = str(error)
            continue
        budget.take(survey)
        running.append(survey)
        peak = max(peak, budget.disk)
    return peak, errors
