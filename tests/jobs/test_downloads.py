"""Repos as sources, on a stand-in Hub."""

import json

import pytest

from ggufsmith.checkpoint.hub import Origin, has_weights, locate
from ggufsmith.jobs.downloads import Download, borrowed
from support.batches import Here, job_file, run_here
from support.command import succeed
from support.mock_hub import mock_hub
from support.releases import since
from support.tiny import PROSE, tiny

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "cache"))
    with mock_hub(tmp_path / "hub") as hub:
        for name in ("llama", "opt"):
            hub.add(f"org/{name}", tiny(name).folder)
        yield hub


def cached(repo):
    return has_weights(locate(repo, weights=False))


def test_a_repo_is_fetched_once_dropped_and_not_fetched_again(tmp_path, hub):
    locate("org/opt")
    hub.downloads.clear()
    twin = {"source": "org/llama", "name": "twin", "types": "F16"}
    path = job_file(tmp_path, "org/llama", "org/opt", twin, drop_downloads=True)
    assert {result.status for result in run_here(path).values()} == {"done"}
    assert (cached("org/llama"), cached("org/opt")) == (False, True)  # the user had that one
    assert {result.status for result in run_here(path).values()} == {"up to date"}
    assert hub.downloads.count(WEIGHTS) == 1
    manifest = json.loads((tmp_path / "out" / "twin" / "manifest.json").read_text())
    assert (manifest["source"], manifest["revision"]) == ("org/llama", hub.commit("org/llama"))


def test_a_gguf_file_is_a_source_by_any_of_its_names(tmp_path, hub):
    hub.repos["org/r"] = {"m-F32.gguf": tiny().gguf().read_bytes()}
    (tmp_path / "here").mkdir()
    (local := tmp_path / "here" / "m-F32.gguf").write_bytes(hub.repos["org/r"]["m-F32.gguf"])
    sources = "org/r:F32", "hf.co/org/r/blob/main/m-F32.gguf", "here:F32", "org/llama:F16"
    results = run_here(path := job_file(tmp_path, *sources, types="Q8_0"))
    assert 'source = "org/llama" and types = "F16"' in results["llama"].outcome.error
    files = ("r/r-Q8_0.gguf", "m/m-Q8_0.gguf", "here/here-Q8_0.gguf")
    assert len({(tmp_path / "out" / file).read_bytes() for file in files}) == 1
    assert hub.downloads == ["m-F32.gguf"]
    local.touch()
    assert [name for name, result in run_here(path).items() if result.status == "done"] == ["here"]


def test_a_new_commit_is_stale(tmp_path, hub):
    run_here(path := job_file(tmp_path, "org/llama"))
    hub.repos["org/llama"]["README.md"] = b"---\nlicense: mit\n---\n"
    assert run_here(path)["llama"].outcome.written == ["Q4_0", "Q8_0"]
    assert "license: mit" in (tmp_path / "out" / "llama" / "README.md").read_text()


def test_a_dry_run_fetches_no_weights_and_counts_them(tmp_path, hub):
    def peak(**settings):
        path = job_file(tmp_path, "org/llama", "org/opt", workers=1, **settings)
        return json.loads(succeed("batch", path, "--dry-run", "--json"))

    kept, dropped = peak(), peak(drop_downloads=True)
    assert WEIGHTS not in hub.downloads
    run_here(job_file(tmp_path, "org/llama", "org/opt"))
    sizes = {str(file): file.stat().st_size for file in tmp_path.glob("out/*/*.gguf")}
    assert {output["path"]: output["size"] for output in kept["outputs"]} == sizes
    weights = [len(files[WEIGHTS]) for files in hub.repos.values()]
    assert kept["peak_disk_bytes"] == sum(sizes.values()) + sum(weights)
    assert dropped["peak_disk_bytes"] < kept["peak_disk_bytes"]


def test_a_broken_download_is_tried_again_and_a_missing_repo_is_not(tmp_path, hub):
    class Mending(Here):
        def will_retry(self, result):
            hub.trouble = None

    hub.trouble = WEIGHTS
    results = run_here(job_file(tmp_path, "org/llama", "org/none"), Mending()).values()
    assert [(result.status, result.tries) for result in results] == [("done", 2), ("failed", 1)]


def test_whoever_ends_last_drops_a_shared_download(hub):
    download = Download(Origin("org/llama", hub.commit("org/llama")))
    with borrowed(download, last=False):
        with borrowed(download, last=True):
            locate("org/llama")
        assert cached("org/llama")
    assert not cached("org/llama")


@since("huggingface_hub", "2.9", "does not learn of Xet from the listing")
def test_weights_that_are_stored_in_xet_leave_the_disk_too(tmp_path, hub, monkeypatch):
    fetched = []

    def transfer(*, incomplete_path, **details):  # Xet's own protocol is all that is left out
        fetched.append(incomplete_path.write_bytes(hub.repos["org/llama"][WEIGHTS]))

    hub.xet = True
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr("huggingface_hub.file_download.xet_get", transfer)
    run_here(job_file(tmp_path, "org/llama", drop_downloads=True))
    (size,) = fetched
    assert max(path.lstat().st_size for path in (tmp_path / "hub").rglob("*")) < size / 2


def test_a_repo_that_will_be_run_is_planned_before_its_weights_are_here(tmp_path, hub):
    """Tracing this OPT reads a tensor. No more memory is asked for than the text has chunks for."""
    settings = {"evaluation_text": PROSE, "evaluation_chunks": 10**7, "memory": "1GB"}
    path = job_file(tmp_path, "org/opt", calibrate=PROSE, **settings)
    assert json.loads(succeed("batch", path, "--dry-run", "--json"))["errors"] == {}
    assert WEIGHTS not in hub.downloads
