"""Streaming gives the bytes that a download gives, and fetches little twice."""

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

from ggufsmith.checkpoint.remote.window import AHEAD, BEHIND, SlidingWindow
from ggufsmith.container import read_gguf
from ggufsmith.convert import convert
from ggufsmith.errors import Error
from support.adapters import edit, trained
from support.command import refusal, succeed
from support.edits import load_state, with_state, without_weights
from support.mxfp4 import packed_gpt_oss
from support.packing import GPTQ, gptq
from support.skeleton import imatrix_file, random_importance
from support.streamed import CHUNK, REPO, WEIGHTS, assert_as_downloaded, contents, faults
from support.tiny import PROSE, tiny


def sharded(folder):
    tiny().model.save_pretrained(without_weights(tiny(), folder), max_shard_size="300KB")
    return folder


def with_head(tmp_path, change):
    model = tiny(tie_word_embeddings=True)
    state = load_state(model.folder)
    state["lm_head.weight"] = state["model.embed_tokens.weight"] + change
    return with_state(model, tmp_path / "tied", state)


# Transposed, regrouped, fused, and stacked tensors.
@pytest.mark.parametrize("family", ["llama", "gpt2", "gptneox", "gptj", "mixtral", "granitemoe"])
def test_each_byte_is_fetched_about_once(hub, tmp_path, family):
    hub.add(REPO, tiny(family).folder)
    assert len(hub.repos[REPO][WEIGHTS]) > (AHEAD + BEHIND) * CHUNK
    assert 1 <= assert_as_downloaded(hub, tmp_path) < 1.1


def test_shards_to_shards_with_an_importance_matrix(hub, tmp_path):
    hub.add(REPO, sharded(tmp_path / "sharded"))
    imatrix_file(tmp_path / "imatrix", random_importance(read_gguf(tiny().gguf())))
    options = {"type": "Q4_0", "imatrix": tmp_path / "imatrix", "split_max_size": "100kB"}
    assert assert_as_downloaded(hub, tmp_path, **options) < 1.1


@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_head_that_is_saved_too(hub, tmp_path, change):
    hub.add(REPO, with_head(tmp_path, change))
    assert_as_downloaded(hub, tmp_path)


def test_packed_weights_whose_parts_lie_apart(hub, tmp_path):
    state = load_state(tiny().folder)
    for name in [name for name in state if "_proj" in name]:
        parts = gptq(state.pop(name))[0]
        state |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    hub.add(REPO, with_state(tiny(), tmp_path / "gptq", state, quantization_config=GPTQ))
    assert_as_downloaded(hub, tmp_path, threads=4)


def test_mxfp4_experts(hub, tmp_path):
    hub.add(REPO, packed_gpt_oss()[0])
    assert_as_downloaded(hub, tmp_path, type="Q8_0")


@pytest.mark.parametrize("as_source", [False, True])
def test_an_adapter_is_merged_into_a_streamed_base(hub, tmp_path, as_source):
    adapter = tmp_path / "adapter"
    trained(tiny(), adapter, use_dora=as_source, target_modules=["q_proj", "embed_tokens"])
    edit(adapter / "adapter_config.json", base_model_name_or_path=REPO)
    source, options = (adapter, {}) if as_source else (REPO, {"lora": adapter})
    assert_as_downloaded(hub, tmp_path, source, **options)


def test_an_adapter_gguf_leaves_the_base_checked(hub, tmp_path, caplog):
    trained(tiny(), tmp_path / "adapter")
    (adapter,) = convert(tmp_path / "adapter", tmp_path / "adapter.gguf", adapter_only=True)
    hub.fault = faults("garble", at=9 * CHUNK)
    assert_as_downloaded(hub, tmp_path, lora=adapter)
    assert "arrived garbled" in caplog.text


def test_a_merged_model_of_which_only_the_adapter_is_cached(hub, tmp_path):
    trained(tiny(), tmp_path / "adapter")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        hub.repos[REPO][name] = (tmp_path / "adapter" / name).read_bytes()
        hf_hub_download(REPO, name)
    assert_as_downloaded(hub, tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickles(hub, tmp_path, zipped):
    folder, state = without_weights(tiny(), tmp_path / "pickled"), load_state(tiny().folder)
    state["lm_head.weight"] = state["lm_head.weight"].T.contiguous().T
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    hub.add(REPO, folder)
    if zipped:
        assert assert_as_downloaded(hub, tmp_path) < 1.2
    else:
        assert "leave out --stream" in refusal("convert", REPO, "--stream", "-o", tmp_path)


def test_what_is_here_already_is_not_fetched(hub, tmp_path):
    hub.add(REPO, sharded(tmp_path / "sharded"))
    shard = min(name for name in hub.repos[REPO] if name.endswith(".safetensors"))
    hf_hub_download(REPO, shard)
    in_part = contents(tmp_path / "in-part", stream=True)
    assert hub.served[shard] == len(hub.repos[REPO][shard])
    assert in_part == contents(tmp_path / "downloaded")
    hub.served.clear()
    assert in_part == contents(tmp_path / "cached", stream=True)
    assert not hub.served
    assert contents(tmp_path / "a", tiny().folder, stream=True) == contents(
        tmp_path / "b", tiny().folder
    )


@pytest.mark.parametrize("change", [0, 1])
def test_a_dry_run_reads_headers_and_plans_the_same(hub, tmp_path, change):
    hub.add(REPO, with_head(tmp_path, change))
    command = ("convert", REPO, "--size", "400kB", "--dry-run", "-o", tmp_path)
    plan = succeed(*command, "--stream")
    assert hub.served[WEIGHTS] < int.from_bytes(hub.repos[REPO][WEIGHTS][:8], "little") + 2000
    assert plan == succeed(*command)


def test_calibration_is_refused_unless_the_weights_are_here(hub, tmp_path):
    command = ("convert", REPO, "--stream", "-t", "Q4_0", "--calibrate", PROSE, "-o", tmp_path)
    assert "--calibrate reads the weights many times" in refusal(*command)
    assert hub.served[WEIGHTS] < CHUNK
    hf_hub_download(REPO, WEIGHTS)
    succeed(*command, "--dry-run")


def test_offline(hub, tmp_path, monkeypatch):
    convert(REPO, tmp_path, stream=True, dry_run=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Error, match="unset HF_HUB_OFFLINE"):
        convert(REPO, tmp_path, stream=True)


def test_slow_encoders_hold_back_the_fetching(hub, tmp_path, monkeypatch):
    """Which is what bounds the memory."""
    leads, read, reached = [], SlidingWindow.read, 0

    def watched(self, file, offset, count):
        nonlocal reached
        if offset < reached + 2 * CHUNK:  # or it is a detour
            reached = max(reached, offset + count)
        leads.append(hub.served[WEIGHTS] - reached)
        return read(self, file, offset, count)

    monkeypatch.setattr(SlidingWindow, "read", watched)
    monkeypatch.setattr("ggufsmith.checkpoint.remote.window.AHEAD", 3)
    contents(tmp_path, stream=True)
    assert CHUNK < max(leads) < 4 * CHUNK
