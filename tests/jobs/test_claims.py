"""A batch replaces only what a batch wrote."""

import pytest

from ggufsmith import Error
from ggufsmith.convert import convert, upgrade
from support.batches import job_file, run_here
from support.command import refusal
from support.tiny import PROSE


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "llama" / "llama-Q8_0.gguf"


def outcome(folder, source, **settings):
    return run_here(job_file(folder, source, **settings))["llama"].outcome


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("theirs")


def when_planned(patch, action):
    def converting(*arguments, on_plan, **options):
        def planned(output):
            on_plan(output)
            if output.mix.name == "Q8_0":  # the last
                action()

        return convert(*arguments, on_plan=planned, **options)

    patch.setattr("ggufsmith.jobs.source.convert", converting)


def is_kept(path, *job, **settings):
    return "no batch wrote" in outcome(*job, **settings).error and path.read_text() == "theirs"


@pytest.mark.parametrize("made_before", [False, True])
def test_a_file_that_appears_meanwhile(tmp_path, llama, output, monkeypatch, made_before):
    if made_before:
        outcome(tmp_path, llama)
        output.unlink()
    with monkeypatch.context() as patch:
        when_planned(patch, lambda: put(output))
        assert "already exists" in outcome(tmp_path, llama).error
    assert is_kept(output, tmp_path, llama)


def test_a_name_that_a_failed_job_never_wrote(tmp_path, llama, output, monkeypatch):
    def fail():
        raise Error("no good")

    with monkeypatch.context() as patch:
        when_planned(patch, fail)
        assert "no good" in outcome(tmp_path, llama).error
    put(output)
    assert is_kept(output, tmp_path, llama)


def test_the_name_of_an_output_that_was_deleted(tmp_path, llama, output):
    outcome(tmp_path, llama)
    output.unlink()
    outcome(tmp_path, llama, types="Q4_0")
    put(output)
    assert is_kept(output, tmp_path, llama)


def test_a_page_that_no_batch_wrote(tmp_path, llama, output):
    outcome(tmp_path, llama)
    put(plot := output.with_name("quality.svg"))
    assert is_kept(plot, tmp_path, llama, evaluation_text=PROSE)


def test_an_edited_output_is_set_aside(tmp_path, llama, output):
    outcome(tmp_path, llama)
    clean = output.read_bytes()
    upgrade(output, output, keys={"general.name": "Edited"}, force=True)
    edited, warnings = output.read_bytes(), outcome(tmp_path, llama).warnings
    (kept,) = tmp_path.glob("out/.ggufsmith/*.gguf")
    assert (output.read_bytes(), kept.read_bytes()) == (clean, edited)
    assert any(str(kept) in warning for warning in warnings)


def test_one_models_force_does_not_reach_the_report(tmp_path, llama):
    put(report := tmp_path / "out" / "report.json")
    path = job_file(tmp_path, {"source": llama, "force": True, "output": "else"})
    assert "already exists" in refusal("batch", path)
    assert report.read_text() == "theirs"
