"""A batch that runs again does only what is missing or stale."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from ggufsmith.container.reader import read_gguf
from ggufsmith.convert import convert
from ggufsmith.convert.cached import runnable_file
from support.batches import Here, job_file, published, run_here, stamps
from support.command import succeed
from support.edits import load_state, save_state
from support.tiny import FIXTURES, tiny

BOTH = ["Q4_0", "Q8_0"]


def written(path):
    result = run_here(path)["llama"]
    assert result.outcome.error is None
    return result.outcome.written


def test_files_are_those_of_convert_and_a_second_run_does_nothing(tmp_path, llama):
    path, out = job_file(tmp_path, llama), tmp_path / "out"
    assert written(path) == BOTH
    for alone in convert(llama, tmp_path / "alone", type=BOTH):
        assert (out / "llama" / alone.name).read_bytes() == alone.read_bytes()
    before, engine = stamps(out), Here()
    assert run_here(path, engine)["llama"].status == "up to date"
    assert (engine.started, stamps(out)) == ([], before)


def flip_a_byte(path):
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("damage", [os.unlink, flip_a_byte, lambda path: os.truncate(path, 99)])
def test_only_a_damaged_file_is_made_again(tmp_path, llama, damage):
    path, out = job_file(tmp_path, llama), tmp_path / "out"
    written(path)
    clean = published(out)
    damage(out / "llama" / "llama-Q8_0.gguf")
    assert written(path) == ["Q8_0"]
    assert published(out) == clean


def test_a_copied_output_folder_is_still_up_to_date(tmp_path, llama):
    written(job_file(tmp_path, llama))
    shutil.copytree(tmp_path / "out", tmp_path / "moved")
    assert written(job_file(tmp_path, llama, output="moved")) == []


def test_what_changes_the_bytes_makes_them_stale(tmp_path, llama):
    written(job_file(tmp_path, llama))
    assert written(job_file(tmp_path, llama, threads=1)) == []
    assert written(job_file(tmp_path, llama, types=[*BOTH, "F16"])) == ["F16"]
    assert written(job_file(tmp_path, llama, split_max_size="100kB")) == BOTH
    assert not (tmp_path / "out" / "llama" / "llama-Q8_0.gguf").exists()
    assert written(job_file(tmp_path, llama)) == BOTH
    assert not list(tmp_path.glob("out/llama/*-of-*"))
    state = load_state(llama)
    save_state({name: 2 * tensor for name, tensor in state.items()}, llama / "model.safetensors")
    assert written(job_file(tmp_path, llama)) == BOTH


def test_types_sizes_and_fits_go_together(tmp_path, llama):
    limits = {"size": "200kB", "fit": "110MB", "context": 64}
    assert written(job_file(tmp_path, llama, **limits)) == [*BOTH, "200kB", "fit-110MB"]
    alone = convert(llama, tmp_path / "alone", type=BOTH, **limits)
    assert alone[-1].name == "llama-fit-110MB.gguf"
    for path in alone:
        assert (tmp_path / "out" / "llama" / path.name).read_bytes() == path.read_bytes()
    assert written(job_file(tmp_path, llama, **limits, cache_type="Q8_0")) == ["fit-110MB"]
    assert "64 tokens and a `q8_0` KV" in (tmp_path / "out" / "llama" / "README.md").read_text()
    assert written(job_file(tmp_path, {"source": llama, "size": "150kB"}, **limits)) == ["150kB"]


def test_what_the_first_converter_made_is_made_again(tmp_path, llama, monkeypatch):
    with monkeypatch.context() as earlier:
        for module in ("jobs.survey", "convert.cached"):
            earlier.setattr(f"ggufsmith.{module}.CONVERTER_VERSION", 1)
        written(job_file(tmp_path, llama))
        cached = runnable_file(llama)
    assert written(job_file(tmp_path, llama)) == BOTH
    assert runnable_file(llama).exists() and not cached.exists()


def test_a_changed_calibration_text_makes_them_stale(tmp_path, llama):
    text = shutil.copy(FIXTURES / "prose.txt", tmp_path / "text.txt")
    path = job_file(tmp_path, llama, calibrate="text.txt")
    assert written(path) == BOTH
    text.write_bytes(text.read_bytes().replace(b"\n", b"\r\n"))
    assert written(path) == []
    text.write_text("Once more: " + text.read_text())
    assert written(path) == BOTH


def test_a_new_evaluation_text_converts_nothing(tmp_path, llama):
    written(job_file(tmp_path, llama))
    assert written(job_file(tmp_path, llama, evaluation_text=FIXTURES / "prose.txt")) == []
    assert (tmp_path / "out" / "llama" / "quality.svg").exists()
    assert written(job_file(tmp_path, llama)) == []
    assert not (tmp_path / "out" / "llama" / "quality.svg").exists()


def test_damaged_state_costs_only_work_and_a_newer_one_is_refused(tmp_path, llama):
    path, state = job_file(tmp_path, llama), tmp_path / "out" / ".ggufsmith" / "llama.json"
    written(path)
    assert json.loads(state.read_text())["version"] == 1
    state.write_text(state.read_text()[:50])
    assert written(path) == BOTH
    shutil.rmtree(state.parent)
    assert written(path) == BOTH
    state.write_text('{"version": 2}')
    assert "a newer ggufsmith" in run_here(path)["llama"].outcome.error


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Sources, and what a clean run makes of them."""
    folder = tmp_path_factory.mktemp("clean")
    sources = [tiny(name).folder for name in ("llama", "gemma2", "gptj")]
    run_here(job_file(folder, *sources))
    return sources, published(folder / "out")


def test_stopped_before_any_rename_it_ends_with_the_same_bytes(tmp_path, three, monkeypatch):
    (source, *_), clean = three
    stop_at = 0
    while True:
        path, left = job_file(tmp_path / str(stop_at), source), iter(range(stop_at))

        def name_or_stop(give_name, *arguments, left=left, **options):
            if not options and next(left, None) is None:  # with options, it names a hidden file
                raise KeyboardInterrupt
            give_name(*arguments, **options)

        with monkeypatch.context() as patch:
            for name in "replace", "link":
                patch.setattr(os, name, partial(name_or_stop, getattr(os, name)))
            try:
                run_here(path)
                break
            except KeyboardInterrupt:
                stop_at += 1
        assert published(path.with_name("out")).items() <= clean.items()
        run_here(path)
        assert published(path.with_name("out")) == {k: v for k, v in clean.items() if "llama" in k}
    assert stop_at >= 8  # two files, three pages and three states


def command(path):
    arguments = [sys.executable, "-m", "ggufsmith", "batch", path]
    return subprocess.Popen(arguments, stderr=subprocess.DEVNULL, start_new_session=True)


@pytest.mark.parametrize(("files", "kill"), [(1, os.killpg), (4, os.kill), (7, os.killpg)])
def test_killed_and_run_again_it_ends_with_the_same_bytes(tmp_path, three, files, kill):
    sources, clean = three
    path, out = job_file(tmp_path, *sources), tmp_path / "out"
    with command(path) as process:
        while len(list(out.glob("[!.]*/[!.]*"))) < files and process.poll() is None:
            time.sleep(0.001)
        kill(process.pid, signal.SIGKILL)
    for file in out.glob("[!.]*/*.gguf"):
        assert read_gguf(file).tensors
    assert all(result.outcome.error is None for result in run_here(path).values())
    assert published(out) == clean


def test_two_runs_on_one_folder_share_the_work(tmp_path, three):
    sources, clean = three
    arguments = [sys.executable, "-m", "ggufsmith", "batch", job_file(tmp_path, *sources), "--json"]
    runs = [subprocess.Popen(arguments, stdout=subprocess.PIPE) for _ in range(2)]
    reports = [json.loads(run.communicate()[0]) for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    assert sum(len(model["written"]) for r in reports for model in r["models"]) == 6
    assert published(tmp_path / "out") == clean


def test_a_calibrated_batch_can_make_its_float_type_alone(tmp_path, llama):
    path = job_file(tmp_path, llama, types="Q4_0,F16", calibrate=FIXTURES / "prose.txt")
    written(path)
    clean = published(tmp_path / "out")
    (tmp_path / "out" / "llama" / "llama-F16.gguf").unlink()
    assert written(path) == ["F16"]
    assert published(tmp_path / "out") == clean


def test_a_touched_file_is_hashed_only_once(tmp_path, llama):
    written(path := job_file(tmp_path, llama))
    (tmp_path / "out" / "llama" / "llama-Q8_0.gguf").touch()
    assert run_here(path)["llama"].status == "up to date"
    run_here(path, engine := Here())
    assert engine.started == []


def test_logs_and_reports_beside_the_source_change_nothing(llama):
    succeed("batch", path := job_file(llama, ".", output="."))
    (llama / "batch.log").write_text("done")
    assert written(path) == []
