"""Failures, retries, budgets, the report and the dry run."""

import json
import os
import signal
from concurrent.futures import Future
from contextlib import closing

import psutil

from ggufsmith.container import read_gguf
from ggufsmith.jobs.local import LocalPool
from ggufsmith.jobs.runner import run_batch
from ggufsmith.jobs.spec import read_batch
from ggufsmith.jobs.work import Outcome
from support.batches import Here, Lost, job_file, run_here
from support.command import attempt, refusal, succeed
from support.tiny import FIXTURES, tiny


def copies(llama, count):
    return [{"source": llama, "name": f"copy{number}"} for number in range(count)]


def test_a_bad_model_stops_no_other(tmp_path, llama):
    cut = tiny("opt").copy(tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 5000)
    status, out, err = attempt("batch", job_file(tmp_path, "./absent", cut, llama))
    assert status == 1
    assert [line.split()[:2] for line in out.splitlines()[1:4]] == [
        ["absent", "failed"],
        ["cut", "failed"],
        ["llama", "done"],
    ]
    assert f"absent failed: {tmp_path / 'absent'}: no such folder" in out
    assert "[3/3] llama: done" in err
    assert "\x1b" not in err
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (report["failed"], [model["tries"] for model in report["models"]]) == (2, [1, 1, 1])
    assert "model.safetensors" in report["models"][1]["error"]
    assert [file["name"] for file in report["models"][2]["files"]] == [
        "llama-Q4_0.gguf",
        "llama-Q8_0.gguf",
    ]


def test_a_mixture_of_experts_gets_the_files_that_convert_writes(tmp_path):
    model = tiny("qwen3moe")
    succeed("batch", job_file(tmp_path, model.folder))
    for type in "Q4_0", "Q8_0":
        ours = read_gguf(tmp_path / "out" / "qwen3moe" / f"qwen3moe-{type}.gguf")
        alone = read_gguf(model.gguf(type))
        for name, tensor in alone.tensors.items():
            assert ours.tensors[name].stored().tobytes() == tensor.stored().tobytes()


def test_only_what_may_pass_is_tried_again(tmp_path, llama):
    class Unlucky(Here):
        def work(self, task, *arguments):
            name = task.job.name
            if name == "copy0":
                return Outcome(error="for good")
            if name == "copy1" or self.started.count(name) == 1:
                raise Lost
            return Here.work(task, *arguments)

    results = run_here(job_file(tmp_path, *copies(llama, 3)), Unlucky()).values()
    assert [(r.status, r.tries) for r in results] == [("failed", 1), ("failed", 3), ("done", 2)]


def test_a_killed_worker_is_replaced(tmp_path, llama):
    class Killing(LocalPool):
        killed = False

        def start(self, *arguments):
            others = set(psutil.Process().children())
            future = super().start(*arguments)
            for child in set(psutil.Process().children()) - others:
                if not self.killed and "jobs.process" in " ".join(child.cmdline()):
                    child.send_signal(signal.SIGKILL)
                    self.killed = True
            return future

    results = run_batch(
        read_batch(job_file(tmp_path, *copies(llama, 2))), lambda: Killing(2), Here()
    )
    assert [(result.status, result.tries) for result in results] == [("done", 2), ("done", 1)]


class Crowd(Here):
    """Ends no job until the runner waits, and notes how many were running."""

    def __init__(self):
        self.pending, self.most = [], 0

    def start(self, survey, last_user):
        self.pending.append(Future())
        self.most = max(self.most, len(self.pending))
        return self.pending[-1]

    def progressed(self, *arguments):
        while self.pending:
            self.pending.pop().set_result(Outcome())


def test_jobs_start_only_within_the_memory_budget(tmp_path, llama, monkeypatch):
    monkeypatch.setattr("ggufsmith.jobs.runner.read_progress", lambda job: ("", 0, 1))
    for memory, most in (("600MiB", 1), ("1100MiB", 2), ("", 4)):
        run_here(job_file(tmp_path, *copies(llama, 4), memory=memory), crowd := Crowd())
        assert crowd.most == most
    error = run_here(job_file(tmp_path, llama, memory="100MB"))["llama"].outcome.error
    assert "needs 524.3 MB of memory" in error


def test_the_pool_runs_as_many_as_it_is_told(tmp_path, llama):
    found = run_here(job_file(tmp_path, llama))["llama"].survey
    with closing(LocalPool(1)) as pool:
        assert pool.has_room(found)
        future = pool.start(found, True)
        assert not pool.has_room(found)
        assert future.result().error is None
        assert pool.has_room(found)


def test_the_disk_budget_is_never_passed(tmp_path, llama):
    path = job_file(tmp_path, *copies(llama, 3))
    each = json.loads(succeed("batch", path, "--dry-run", "--json"))["peak_disk_bytes"] // 3
    path = job_file(tmp_path, *copies(llama, 3), disk=2 * each + 100)
    forecast = attempt("batch", path, "--dry-run")
    assert (forecast.status, "copy2 would fail" in forecast.out) == (1, True)
    results = run_here(path)
    assert [result.status for result in results.values()] == ["done", "done", "failed"]
    assert "raise `disk`" in results["copy2"].outcome.error


def test_a_dry_run_gives_the_exact_sizes_and_writes_nothing(tmp_path, llama):
    path = job_file(tmp_path, llama, {"source": llama, "name": "small", "size": "200kB"})
    forecast = json.loads(succeed("batch", path, "--dry-run", "--json"))
    assert "Peak disk use" in succeed("batch", path, "--dry-run")
    assert not (tmp_path / "out").exists()
    run_here(path)
    sizes = {str(file): file.stat().st_size for file in tmp_path.glob("out/*/*.gguf")}
    assert {output["path"]: output["size"] for output in forecast["outputs"]} == sizes
    assert forecast["peak_disk_bytes"] == sum(sizes.values())
    assert succeed("batch", path, "--dry-run").count("up to date") == 3


def test_files_that_no_batch_wrote_are_safe(tmp_path, llama):
    (tmp_path / "out" / "llama").mkdir(parents=True)
    (card := tmp_path / "out" / "llama" / "README.md").write_text("mine")
    assert "which no batch wrote" in run_here(job_file(tmp_path, llama))["llama"].outcome.error
    assert card.read_text() == "mine"
    assert run_here(job_file(tmp_path, llama, force=True))["llama"].status == "done"
    (mine := card.with_name("llama-F16.gguf")).write_text("mine")
    assert run_here(job_file(tmp_path, llama, types="F16"))["llama"].status == "failed"
    (report := tmp_path / "out" / "report.json").write_text("{}")
    assert "report.json: already exists" in refusal("batch", job_file(tmp_path, llama))
    assert (mine.read_text(), report.read_text()) == ("mine", "{}")
    error = run_here(job_file(tmp_path, llama, output=".", force=True))["llama"].outcome.error
    assert "this is the model's source" in error


def test_a_missing_evaluation_text_fails_before_any_work(tmp_path, llama):
    missing = FIXTURES / "absent.txt"
    error = run_here(job_file(tmp_path, llama, evaluation_text=missing))["llama"].outcome.error
    assert error.startswith(f"{missing}: cannot read")
    assert not (tmp_path / "out").exists()
