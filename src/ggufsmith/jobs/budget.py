"""The disk and the memory that a batch may use, and what its jobs hold of them."""

import os
from collections import Counter
from pathlib import Path

from ggufsmith.errors import Error
from ggufsmith.jobs.downloads import Download
from ggufsmith.jobs.spec import BatchSpec
from ggufsmith.jobs.survey import Survey
from ggufsmith.outputs import free_space
from ggufsmith.quantities import human_bytes


class Budget:
    """Disk is what this run adds: outputs and downloads, until they are dropped."""

    def __init__(self, batch: BatchSpec, surveys: list[Survey]) -> None:
        self._batch = batch
        self._most_disk = batch.disk or free_space(batch.output)
        self._memory = self._dropping = 0  # of the running jobs: bytes, and how many drop outputs
        self._outputs: dict[Path, int] = {}  # by folder
        self._downloads: dict[Download | None, int] = {}
        self._users = Counter(survey.order.download for survey in surveys if not survey.finished)

    @property
    def disk(self) -> int:
        return sum(self._outputs.values()) + sum(self._downloads.values())

    def fits(self, survey: Survey) -> bool:
        if survey.order.job.drop_outputs and self._dropping and not self._batch.workers:
            return False  # so that the disk holds one model's outputs at a time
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
        self._dropping += survey.order.job.drop_outputs
        self._outputs[survey.order.job.folder] = sum(survey.planned.values()) + survey.scratch_bytes
        self._downloads.setdefault(survey.order.download, survey.download_bytes)

    def give_back(self, survey: Survey, wrote: bool) -> None:
        job = survey.order.job
        self._memory -= survey.memory
        self._dropping -= job.drop_outputs
        if wrote and job.drop_outputs:
            left = -sum(survey.droppable.values())
        else:  # a job may have failed after it wrote them, as in its upload
            left = sum(n for path, n in survey.planned.items() if wrote or os.path.lexists(path))
        self._outputs[job.folder] = left - survey.replaced_bytes

    def retire(self, survey: Survey) -> None:
        """The job will not run again."""
        self._users[survey.order.download] -= 1
        if survey.order.job.drop_downloads and not self._users[survey.order.download]:
            self._downloads.pop(survey.order.download, None)

    def _growth(self, survey: Survey) -> int:
        download = 0 if survey.order.download in self._downloads else survey.download_bytes
        written = max(0, self._outputs.get(survey.order.job.folder, 0))  # in an earlier try
        return download + sum(survey.planned.values()) + survey.scratch_bytes - written


def rehearse(batch: BatchSpec, surveys: list[Survey], workers: int) -> tuple[int, dict[str, str]]:
    """The peak disk use if jobs end in the order in which they start, and who would not fit."""
    budget, running, peak, errors = Budget(batch, surveys), list[Survey](), 0, {}
    for survey in sorted((s for s in surveys if not s.finished), key=lambda s: not s.droppable):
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
