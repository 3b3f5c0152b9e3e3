"""How long the whole batch has left.

Each phase of each job starts with a guess from its size. The time that a phase has really taken, in
any job, then corrects the guesses for that phase in all of them.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping

# Units a second, on a few cores and an ordinary line. They matter only until a phase has run.
_USUAL_SPEEDS = {
    "Reading": 100e6,  # bytes downloaded
    "Writing its own text": 10e9,  # weights times tokens
    "Calibrating": 20e9,  # weights times tokens
    "Writing": 300e6,  # weights, for each output
    "Hashing": 1e9,  # bytes
    "Running the base": 100e9,  # weights times tokens
    "Scoring": 100e9,  # weights times tokens, for each output
    "Uploading": 30e6,  # bytes
}
_TRUST_SECONDS = 1.0  # a guess counts for as much as this long a measurement
_FIRST_SECONDS = 2.0  # of work, before which nothing is said


class TimeLeft:
    def __init__(self, now: float) -> None:
        self._now = now
        self._whole: dict[Hashable, dict[str, float]] = {}  # guessed seconds, by job and phase
        self._left: dict[Hashable, dict[str, float]] = {}
        self._queued = defaultdict[str, float](float)  # the sum of `_left` over the jobs
        # By running job: its phase, and its share of the time since it last advanced.
        self._phases: dict[Hashable, str] = {}
        self._unbooked: dict[Hashable, float] = {}
        # By phase: the guessed seconds of the work that is done, and those that it took.
        self._guessed, self._taken = defaultdict[str, float](float), defaultdict[str, float](float)

    def expect(self, job: Hashable, amounts: Mapping[str, float]) -> None:
        """`amounts` are in the units of `_USUAL_SPEEDS`."""
        guesses = {p: amounts[p] / speed for p, speed in _USUAL_SPEEDS.items() if amounts.get(p)}
        self._whole[job], self._left[job] = guesses, dict(guesses)
        for phase, seconds in guesses.items():
            self._queued[phase] += seconds

    def started(self, job: Hashable, now: float) -> None:
        self._share_out(now)
        self._unbooked[job], self._phases[job] = 0, next(iter(self._whole[job]), "")

    def progressed(self, job: Hashable, phase: str, done: int, total: int, now: float) -> None:
        """A phase also tells that those before it are over."""
        self._share_out(now)
        phases, whole = list(_USUAL_SPEEDS), self._whole[job]
        if (phase := phase.partition(":")[0]) in phases:  # which may go on to name a file
            left = dict.fromkeys(phases[: phases.index(phase)], 0.0)
            left[phase] = whole.get(phase, 0) * (1 - done / max(1, done, total))
            self._phases[job] = phase
            self._advance(job, left)

    def ended(self, job: Hashable, succeeded: bool, now: float) -> None:
        """The time of one that failed says nothing about the work that it left."""
        self._share_out(now)
        if succeeded:
            self._advance(job, dict.fromkeys(_USUAL_SPEEDS, 0.0))
        for phase, seconds in self._left.pop(job).items():
            self._queued[phase] -= seconds
        del self._whole[job], self._phases[job], self._unbooked[job]

    def seconds(self, now: float) -> float | None:
        self._share_out(now)
        if sum(self._taken.values()) + sum(self._unbooked.values()) < _FIRST_SECONDS:
            return None
        left = sum(seconds * self._pace(phase) for phase, seconds in self._queued.items())
        for job, phase in self._phases.items():  # a download or an upload reports only its end
            left -= min(self._unbooked[job], self._left[job].get(phase, 0) * self._pace(phase))
        return max(0, left)

    def _pace(self, phase: str) -> float:
        return (self._taken[phase] + _TRUST_SECONDS) / (self._guessed[phase] + _TRUST_SECONDS)

    def _share_out(self, now: float) -> None:
        """Jobs that run together divide the time, so a pace holds for the batch as a whole."""
        for job in self._unbooked:
            self._unbooked[job] += (now - self._now) / len(self._unbooked)
        self._now = now

    def _advance(self, job: Hashable, left: dict[str, float]) -> None:
        before = self._left[job]
        steps = {p: before[p] - left[p] for p in before if before[p] > left.get(p, before[p])}
        for phase, step in steps.items():
            self._taken[phase] += self._unbooked[job] * step / sum(steps.values())
            self._guessed[phase] += step
            self._queued[phase] -= step
            before[phase] = left[phase]
        if steps:
            self._unbooked[job] = 0
