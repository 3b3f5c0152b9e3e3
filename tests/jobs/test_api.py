"""Batches from Python."""

import json
import subprocess
import sys

import pytest

from ggufsmith import Error
from ggufsmith.jobs import batch
from support.batches import job_file, published, run_here
from support.command import succeed


def test_a_dict_does_what_a_job_file_does(tmp_path, llama, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    jobs = {"types": ("Q4_K_M",), "lora": None, "model": [{"source": llama}, {"source": "./none"}]}
    path = job_file(tmp_path / "file", llama, types="Q4_K_M")
    assert batch(path, dry_run=True) == json.loads(succeed("batch", path, "--dry-run", "--json"))
    assert not list(tmp_path.rglob("out"))
    phases = []
    report = batch(jobs, progress=lambda phase, done, total: phases.append(phase))
    assert [model["status"] for model in report["models"]] == ["done", "failed"]
    assert report == json.loads((tmp_path / "out" / "report.json").read_text())
    assert "llama: Checking" in phases
    assert report["models"][0]["warnings"] == caplog.messages != []
    run_here(path)
    assert published(tmp_path / "out") == published(tmp_path / "file" / "out")


def test_a_fault_in_a_dict_is_an_error():
    with pytest.raises(Error, match="the job, model 1: there is no key 'type'; did you mean types"):
        batch({"model": [{"source": "a/b", "type": "Q8_0"}]})


def test_a_script_needs_no_main_guard_and_runs_once(tmp_path, llama):
    job_file(tmp_path, llama)
    script = "from ggufsmith.jobs import batch; print('once'); print(batch('jobs.toml')['failed'])"
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path) == b"once\n0\n"
