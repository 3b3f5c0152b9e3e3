"""GGUF files by their names on the Hub: what is fetched, and every place that takes a name."""

import json
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download

import ggufsmith
from ggufsmith.checkpoint.gguf_files import find_gguf
from ggufsmith.container import read_gguf
from ggufsmith.convert import quantize
from ggufsmith.convert.cached import runnable_file
from ggufsmith.errors import Error, TransientError
from support.command import refusal, succeed
from support.mock_hub import mock_hub
from support.tiny import FIXTURES, tiny

REPO, CHECKPOINT, USUAL = "owner/m-GGUF", "owner/m", "m-Q4_K_M.gguf"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    paths = quantize(tiny().gguf(), folder / "m-Q8_0.gguf", type="Q8_0", split_max_size="100kB")
    assert len(paths) > 1
    return {f"Q8_0/{path.name}": path.read_bytes() for path in paths}


@pytest.fixture
def hub(tmp_path, shards, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "own-cache"))
    with mock_hub(tmp_path / "cache") as hub:
        hub.add(CHECKPOINT, tiny().folder)
        others = dict.fromkeys(("config.json", "mmproj-F16.gguf", "README.md"), b"{}")
        hub.repos[REPO] = {USUAL: tiny().gguf().read_bytes()} | shards | others
        yield hub


def test_only_the_named_model_is_fetched_and_only_once(hub, shards):
    address = f"https://huggingface.co/{REPO}/resolve/main/{max(shards)}?download=true"
    (first,) = {find_gguf(name) for name in (f"{REPO}:q8_0", f"hf.co/{REPO}:Q8_0", address)}
    assert sorted(hub.downloads) == sorted(shards)
    assert read_gguf(first).tensors.keys() == read_gguf(tiny().gguf()).tensors.keys()
    theirs = hf_hub_download(REPO, USUAL)
    assert {str(find_gguf(REPO + end)) for end in ("", ":latest", f"/{USUAL}")} == {theirs}
    assert hub.downloads.count(USUAL) == 1


@pytest.mark.parametrize("offline", [False, True])
def test_each_cached_type_serves_without_the_hub_whatever_its_commit(
    hub, monkeypatch, caplog, offline
):
    old = find_gguf(REPO)
    hub.repos[REPO]["README.md"] = b"news"
    new = find_gguf(f"{REPO}:Q8_0")
    hub.trouble = "down"
    hub.requests.clear()
    assert find_gguf(REPO, old.parent.name) == old
    assert not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert (find_gguf(REPO), find_gguf(f"{REPO}:Q8_0")) == (old, new)
    assert bool(hub.requests) == ("using the cached copy" in caplog.text) == (not offline)
    new.unlink()
    with pytest.raises(Error, match="no complete cached copy" if offline else "HTTP 503"):
        find_gguf(f"{REPO}:Q8_0")


def test_what_another_program_fetched_serves_offline(hub, monkeypatch):
    theirs = hf_hub_download(REPO, USUAL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(find_gguf(f"{REPO}:Q4_K_M")) == theirs


def test_a_file_is_held_to_the_hubs_hash(hub, monkeypatch):
    hub.garbled = [USUAL] * 2
    with pytest.raises(TransientError, match="did not arrive whole"):
        find_gguf(REPO)
    with find_gguf(REPO).open("r+b") as file:
        file.write(b"fugg")
    with monkeypatch.context() as patch, pytest.raises(Error, match="is not the file that"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        find_gguf(REPO)
    assert find_gguf(REPO).read_bytes() == hub.repos[REPO][USUAL]


def test_each_refusal_is_one_line_and_fetches_no_weights(hub, shards):
    del hub.repos[REPO][max(shards)]
    for arguments, words in [
        (("run", f"{REPO}:F16", "Hi"), "has no F16; end its name with one of :Q8_0, :Q4_K_M"),
        (("run", f"{REPO}/m.gguf", "Hi"), "has no m.gguf"),
        (("run", f"{REPO}:Q8_0", "Hi"), "lacks the shard Q8_0/"),
        (("run", "out/typo/m.gguf", "Hi"), "out/typo/m.gguf: no such file, and no such repo"),
        (("run", f"hf.co/{REPO}/blob/v9/{USUAL}", "Hi"), "has no revision v9"),
        (("run", f"{CHECKPOINT}:8b", "Hi"), "cannot be converted to 8b; choose from"),
        (("run", f"{CHECKPOINT}:IQ2_M", "Hi"), "--calibrate self"),
        (("inspect", CHECKPOINT), "is a checkpoint, and this needs a GGUF file"),
        (("convert", REPO), "holds GGUF files, and no checkpoint"),
        (("convert", f"{CHECKPOINT}:Q8_0"), f"no type after it, such as {CHECKPOINT}"),
        (("convert", f"{REPO}/{USUAL}"), "this needs a checkpoint"),
    ]:
        assert words in refusal(*arguments)
    assert not hub.downloads
    hub.trouble = "gated"
    assert "gated; accept its terms" in refusal("run", REPO, "Hi")


def test_a_checkpoint_is_converted_once_for_each_type(hub, tmp_path):
    tokenizer = ggufsmith.load_tokenizer(f"{CHECKPOINT}:Q8_0")
    assert tokenizer.encode("Hi") == ggufsmith.load_tokenizer(REPO).encode("Hi")
    assert "model.safetensors" not in hub.downloads
    files = [runnable_file(CHECKPOINT + end) for end in (":q8_0", ":F16", ":latest")]
    assert [read_gguf(file).metadata["general.file_type"] for file in files] == [7, 1, 0]
    hub.requests.clear()
    shutil.rmtree(tmp_path / "cache")
    assert [runnable_file(f"hf.co/{CHECKPOINT}{end}") for end in (":Q8_0", ":F16", "")] == files
    assert not hub.requests


def test_a_repo_with_both_is_its_checkpoint_unless_a_file_of_that_type_is_named(hub):
    hub.repos[CHECKPOINT][USUAL] = b"GGUF"
    assert find_gguf(CHECKPOINT) is find_gguf(f"{CHECKPOINT}:Q8_0") is None
    assert find_gguf(f"{CHECKPOINT}:Q4_K_M").name == USUAL


@pytest.mark.parametrize("name", [f"{REPO}:Q4_K_M", f"{CHECKPOINT}:F32"])
def test_the_commands_take_a_name(hub, name):
    text = ("--text", FIXTURES / "prose.txt", "--context", 16, "--chunks", 1, "--threads", 1)
    succeed("run", name, "Hi", "-n", 1, "--threads", 1)
    assert json.loads(succeed("inspect", name, "--json"))["architecture"] == "llama"
    assert succeed("quantize", name, "-t", "Q8_0").startswith("m-Q8_0.gguf")
    succeed("upgrade", name, "-o", "new.gguf")
    succeed("calibrate", name, "-o", "imatrix.gguf", *text)
    assert "mean KL" in succeed("perplexity", name, "--base", name, *text)
    assert "no such folder" in refusal("verify", name, "--against", "./absent")
