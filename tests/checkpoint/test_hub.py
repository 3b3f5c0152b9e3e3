"""Repo ids: what is fetched, what is recorded, and each kind of trouble."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download

import ggufsmith
from ggufsmith.checkpoint import hub as client
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.container.reader import read_gguf
from ggufsmith.convert import convert
from ggufsmith.errors import Error, TransientError
from support.edits import same_model, without_weights
from support.mock_hub import mock_hub
from support.tiny import tiny

REPO, WEIGHTS = "owner/name", "model.safetensors"


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        hub.add(REPO, tiny().folder)
        yield hub


def test_only_the_needed_files_are_fetched_and_only_once(hub, tmp_path):
    folder = without_weights(tiny(), tmp_path / "sharded")
    tiny().model.save_pretrained(folder, max_shard_size="300KB")
    hub.add(REPO, folder)
    needed = {name: len(data) for name, data in hub.repos[REPO].items()}
    others = ("pytorch_model.bin", "model-00001-of-00009.safetensors", "trainer_state.json", "a.py")
    hub.repos[REPO] |= dict.fromkeys([*others, "onnx/config.json"], b"unneeded")
    assert client.file_sizes(REPO) == needed
    assert sorted(hub.downloads) == ["config.json", "model.safetensors.index.json"]
    for _ in range(2):
        assert same_model(convert(REPO, tmp_path / "m.gguf", force=True)[0], tiny().gguf())
    assert sorted(hub.downloads) == sorted(needed)


def test_a_warning_about_the_tokenizer_names_the_repo_and_not_its_snapshot(hub, tmp_path, caplog):
    hub.add(REPO, tiny(vocab_size=545).folder)
    convert(REPO, tmp_path / "m.gguf")
    assert "no tokenizer file names" in caplog.text and "other token ids" in caplog.text
    assert all(message.startswith(f"{REPO}: ") for message in caplog.messages)


@pytest.mark.parametrize("source", ["name", "https://huggingface.co/name"])
def test_an_id_of_one_part_and_an_address(hub, tmp_path, source):
    hub.repos["name"] = hub.repos.pop(REPO)
    assert convert(source, tmp_path) == [tmp_path / "name-F32.gguf"]


def test_the_name_and_commit_are_recorded_however_the_copy_is_named(hub, tmp_path):
    (path,) = convert(REPO, tmp_path / "by-id")
    metadata, snapshot = read_gguf(path).metadata, client.locate(REPO)
    assert metadata["general.name"] == "name"
    assert metadata["general.source.huggingface.repository"] == REPO
    assert metadata["ggufsmith.source.revision"] == hub.commit(REPO)
    for folder in (snapshot, snapshot.parents[1]):
        assert convert(folder, tmp_path, force=True)[0].read_bytes() == path.read_bytes()


def test_a_new_commit_is_picked_up_and_an_old_one_needs_no_network(hub):
    old = client.locate(REPO)
    hub.repos[REPO]["README.md"] = b"news"
    assert client.locate(REPO).name == hub.commit(REPO) != old.name
    assert hub.downloads.count(WEIGHTS) == 1
    hub.requests.clear()
    assert open_checkpoint(REPO, old.name).folder == old
    assert not hub.requests


def test_a_commit_that_another_program_fetched_in_part_is_completed(hub):
    for name in ("config.json", WEIGHTS):
        hf_hub_download(REPO, name)
    folder = client.locate(REPO, hub.commit(REPO))
    assert {path.name for path in folder.iterdir()} == hub.repos[REPO].keys()


@pytest.mark.parametrize("trouble", ["down", "hung", "offline"])
def test_a_cached_copy_serves_when_the_hub_does_not(hub, monkeypatch, caplog, trouble):
    folder = client.locate(REPO)
    hub.requests.clear()
    hub.trouble = trouble
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    monkeypatch.setattr(client, "_SECONDS_IF_CACHED", 0.2)
    assert open_checkpoint(REPO).folder == folder
    assert len(hub.requests) <= (trouble != "offline")
    assert ("using the cached copy" in caplog.text) == (trouble != "offline")


@pytest.mark.parametrize(
    ("trouble", "repo", "revision", "message", "transient"),
    [
        ("gated", REPO, None, "gated; accept its terms", False),
        (None, "owner/nmae", None, "no such repo", False),
        (None, REPO, "v9", "has no revision v9", False),
        ("offline", REPO, None, "no complete cached copy; unset HF_HUB_OFFLINE", False),
        (402, REPO, None, "refuses it .in its own words", False),
        (403, REPO, None, "refuses it .in its own words", False),
        ("down", REPO, None, "HTTP 503", True),
        (WEIGHTS, REPO, None, "broke off", True),
    ],
)
def test_each_trouble_has_its_message(
    hub, monkeypatch, trouble, repo, revision, message, transient
):
    hub.trouble = trouble
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    with pytest.raises(Error, match=f"{repo}: .*{message}") as caught:
        open_checkpoint(repo, revision)
    assert isinstance(caught.value, TransientError) == transient


def test_a_broken_download_or_cached_file_is_mended_by_the_next_run(hub, tmp_path):
    hub.trouble = WEIGHTS
    with pytest.raises(TransientError):
        client.locate(REPO)
    hub.trouble = None
    (client.locate(REPO) / WEIGHTS).write_bytes(b"cut short")
    assert same_model(convert(REPO, tmp_path / "m.gguf")[0], tiny().gguf())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"architectures": ["MambaForCausalLM"]}', "unknown architecture"),
        ("tokenizer.json", b"{}", "damaged tokenizer"),
    ],
)
def test_no_weights_are_fetched_for_a_model_that_cannot_convert(hub, name, content, message):
    hub.repos[REPO][name] = content
    with pytest.raises(Error, match=message):
        open_checkpoint(REPO)
    assert WEIGHTS not in hub.downloads


def test_the_caches_disk_is_checked_first(hub, monkeypatch):
    client.locate(REPO, weights=False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=9))
    with pytest.raises(Error, match=f"downloading {REPO} needs"):
        client.locate(REPO)


def test_a_repo_of_gguf_files_is_recognised(hub):
    hub.repos[REPO] = {"m.Q4_K_M.gguf": b"GGUF"}
    with pytest.raises(Error, match="holds GGUF files, and no checkpoint"):
        open_checkpoint(REPO)


def test_dropping_weights_spares_what_another_commit_shares(hub, tmp_path):
    old = client.locate(REPO)
    hub.repos[REPO]["README.md"] = b"news"
    new = client.locate(REPO)
    client.drop_weights(old)
    assert (client.has_weights(old), client.has_weights(new)) == (False, True)
    client.drop_weights(new)
    assert max(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < 100_000


def test_an_adapters_repo_fetches_its_base(hub, tmp_path):
    import torch
    from safetensors.torch import save

    module = "base_model.model.model.layers.0.self_attn.q_proj"
    parts = {
        f"{module}.lora_A.weight": torch.ones(1, 64),
        f"{module}.lora_B.weight": torch.ones(64, 1),
    }
    settings = {"r": 1, "lora_alpha": 1, "base_model_name_or_path": REPO}
    hub.repos["owner/tuned"] = {
        "adapter_config.json": json.dumps(settings).encode(),
        "adapter_model.safetensors": save(parts),
    }
    (alone,) = convert("owner/tuned", tmp_path)
    assert alone.name == "tuned-F32.gguf"
    assert read_gguf(alone).metadata["general.base_model.0.version"] == hub.commit(REPO)
    assert same_model(alone, convert(REPO, tmp_path / "m.gguf", lora="owner/tuned")[0])
    assert alone.read_bytes()[-400_000:] != tiny().gguf().read_bytes()[-400_000:]


def test_a_repos_tokenizer_loads_without_its_weights(hub):
    wanted = ggufsmith.load_tokenizer(tiny().gguf()).encode("Hello, <s>world")
    assert ggufsmith.load_tokenizer(REPO).encode("Hello, <s>world") == wanted
    assert WEIGHTS not in hub.downloads
    hub.repos[REPO]["config.json"] = json.dumps(tiny().config | {"vocab_size": 10**12}).encode()
    with pytest.raises(Error, match="vocab_size cannot be"):
        ggufsmith.load_tokenizer(REPO)


def test_a_leftover_adapter_config_costs_no_weights(hub):
    hub.repos[REPO]["adapter_config.json"] = b"{}"
    ggufsmith.load_tokenizer(REPO)
    assert WEIGHTS not in hub.downloads


@pytest.mark.parametrize(
    "option",
    [{"type": "Q4_KM"}, {"layout": "nativ"}, {"size": "4x"}, {"threads": 0}, {"output": __file__}],
)
def test_a_bad_option_costs_no_download(hub, option):
    with pytest.raises(Error):
        convert(REPO, **option)
    assert not hub.requests


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_a_garbled_download_is_fetched_again_or_refused_and_never_kept(hub, tmp_path, name):
    hub.garbled = [name] * 2
    with pytest.raises(TransientError, match=f"{name} did not arrive whole"):
        convert(REPO, tmp_path / "m.gguf")
    assert not list((tmp_path / "cache").rglob(name))
    hub.garbled = [name]
    assert same_model(convert(REPO, tmp_path / "m.gguf")[0], tiny().gguf())


def test_a_copy_that_spoiled_in_the_cache_is_noticed(hub, tmp_path, monkeypatch, caplog):
    with (client.locate(REPO) / WEIGHTS).open("r+b") as file:
        file.seek(-9, 2)
        file.write(bytes(9))
    with monkeypatch.context() as patch, pytest.raises(Error, match="is not the file that"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        convert(REPO, tmp_path / "m.gguf")
    assert same_model(convert(REPO, tmp_path / "m.gguf")[0], tiny().gguf())
    assert "is fetched again" in caplog.text
    kept = Path(re.search(r"is kept as (\S+)", caplog.text)[1])
    assert kept.read_bytes()[-9:] == bytes(9)  # it might have been a trainer's work
