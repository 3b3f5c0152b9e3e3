"""The time left for a whole batch, on a made-up clock."""

import re

import pytest

from ggufsmith.cli.batch_progress import Log
from ggufsmith.jobs.runner import run_batch
from ggufsmith.jobs.spec import read_batch
from ggufsmith.jobs.time_left import TimeLeft
from support.batches import Here, job_file
from support.tiny import PROSE

SPEEDS = {"Reading": 10e6, "Writing": 3e9, "Uploading": 2e6}  # each far from the first guess


def estimates(sizes, workers):
    """By the second, what was said and the truth. Jobs that run together slow each other down."""
    clock, waiting, running, said = TimeLeft(0), list(enumerate(sizes)), {}, []
    for job, size in waiting:
        clock.expect(job, dict.fromkeys(SPEEDS, size))
    while True:
        now = len(said)
        for job in [job for job, left in running.items() if not left]:
            clock.ended(job, True, now)
            del running[job]
        for job, left in running.items():
            phase = next(iter(left))
            done = sizes[job] - left[phase] if phase == "Writing" else 0  # the others cannot tell
            clock.progressed(job, phase, done, sizes[job], now)
        while waiting and len(running) < workers:
            job, size = waiting.pop(0)
            running[job] = dict.fromkeys(SPEEDS, size)
            clock.started(job, now)
        if not running:
            return [(seconds, now - then) for then, seconds in enumerate(said)]
        said.append(clock.seconds(now))
        for left in running.values():
            phase = next(iter(left))
            left[phase] -= SPEEDS[phase] / len(running)
            if left[phase] <= 0:
                del left[phase]


@pytest.mark.parametrize("workers", [1, 2])
def test_small_models_tell_how_long_the_large_ones_take(workers):
    found = estimates([1e9, 1e9, 5e9, 8e9], workers)
    whole = found[0][1]
    assert found[0][0] is None
    for said, truth in found[whole // 6 :]:
        assert abs(said - truth) < 0.05 * whole


def test_a_failed_job_leaves_the_estimate_and_teaches_it_nothing():
    clock = TimeLeft(0)
    for job in "abc":
        clock.expect(job, {"Writing": 1e11})
    clock.started("a", 0)
    clock.ended("a", True, 100)
    both = clock.seconds(100)
    clock.started("b", 100)
    clock.ended("b", False, 900)
    assert clock.seconds(900) == pytest.approx(both / 2) == pytest.approx(100, rel=0.02)


def test_the_log_gives_it_and_every_phase_is_foreseen(tmp_path, llama, monkeypatch, capsys):
    phases = set()
    monkeypatch.setattr("ggufsmith.jobs.time_left._FIRST_SECONDS", 0)
    monkeypatch.setattr("ggufsmith.jobs.work._reporter", lambda job: lambda p, *_: phases.add(p))
    first = {"source": llama, "name": "first", "calibrate": "self", "calibration_tokens": 512}
    path = job_file(tmp_path, first | {"evaluation_text": PROSE}, llama, types="Q4_0")
    run, _ = run_batch(read_batch(path), Here, Log(2, quiet=False))
    assert {phase.partition(":")[0] for phase in phases} == set(run.survey.amounts)
    ends = [line for line in capsys.readouterr().err.splitlines() if line.startswith("[")]
    assert re.fullmatch(r"\[1/2] first: done \(about \d+ \w+ left in all\)", ends[0])
    assert ends[1:] == ["[2/2] llama: done"]
