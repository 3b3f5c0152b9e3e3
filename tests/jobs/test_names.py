"""The names that a trainer's folders and GGUF files get."""

import shutil

from ggufsmith.jobs.spec import read_batch
from support.batches import job_file, run_here, stamps
from support.tiny import tiny


def names(folder, *models):
    return [job.name for job in read_batch(job_file(folder, *models)).jobs]


def test_a_checkpoint_is_named_after_its_run_unless_that_cannot_be(tmp_path):
    folders = "run/checkpoint-16", "run/checkpoint-32", "two/final", "two/best", "a,b/checkpoint-1"
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    assert names(tmp_path, *folders) == [
        "run-step16",
        "run-step32",
        "final",
        "best",
        "checkpoint-1",
    ]
    assert names(tmp_path, "two/final", "org/checkpoint-16") == ["two", "checkpoint-16"]


def test_work_under_the_folders_own_name_is_not_done_again(tmp_path):
    source, out = tiny().copy(tmp_path / "run" / "final"), tmp_path / "out"
    run_here(job_file(tmp_path, {"source": source, "name": "final"}))
    before = stamps(out)
    assert (run_here(job_file(tmp_path, source))["final"].status, stamps(out)) == (
        "up to date",
        before,
    )
    run_here(job_file(tmp_path, {"source": tiny().folder, "name": "run"}))  # another job's
    assert names(tmp_path, source) == ["final"]
    (out / "final" / "manifest.json").unlink()  # as if it had been stopped
    assert names(tmp_path, source) == ["final"]
    shutil.rmtree(out)
    path = job_file(tmp_path, source, {"source": tiny().folder, "name": "final"})
    assert run_here(path).keys() == run_here(path).keys() == {"run", "final"}


def test_gguf_files_are_named_after_their_model_unless_that_cannot_be(tmp_path):
    sources = "org/a-GGUF", "org/b-gguf:F16", "org/x/c-F16.gguf", "d.BF16.gguf", "d.F16.gguf"
    assert names(tmp_path, *sources) == ["a", "b", "c", "d.BF16", "d.F16"]
    source = shutil.copy(tiny().gguf(), tmp_path / "e-F32.gguf")
    assert names(tmp_path, source) == ["e"]
    run_here(job_file(tmp_path, {"source": source, "name": "e-F32"}))
    assert names(tmp_path, source) == ["e-F32"]
