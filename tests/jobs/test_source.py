"""Sources that are streamed, and GGUF files as sources."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import ModelCard

from ggufsmith.convert import convert, quantize
from support.adapters import trained
from support.batches import Here, job_file, published, run_here
from support.command import succeed
from support.mock_hub import mock_hub
from support.running import altered_file
from support.streamed import CHUNK, faults
from support.tiny import PROSE, tiny

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("ggufsmith.checkpoint.remote.window.CHUNK_BYTES", CHUNK)
    with mock_hub(tmp_path / "hub") as hub:
        hub.add("org/llama", tiny().folder)
        hub.repos["org/r"] = {"m-F32.gguf": tiny().gguf().read_bytes()}
        yield hub


def cached(tmp_path):
    return [path for path in (tmp_path / "hub").rglob("*") if path.lstat().st_size > 200_000]


@pytest.mark.parametrize("garbled_in", [None, "Writing", "Running the base"])
def test_streamed_it_gives_the_same_folder_and_keeps_no_weights(
    tmp_path, hub, monkeypatch, garbled_in
):
    def progress(phase, *arguments):
        if garbled_in and phase == ("Reading" if garbled_in == "Writing" else "Hashing"):
            hub.fault = faults("garble", at=5 * CHUNK)

    monkeypatch.setattr("ggufsmith.jobs.work._reporter", lambda job: progress)
    settings = {"evaluation_text": PROSE, "size": "200kB"}
    path = job_file(tmp_path / "streamed", "org/llama", stream=True, **settings)
    forecast = json.loads(succeed("batch", path, "--dry-run", "--json"))
    assert forecast["download_bytes"] == 0 and hub.served[WEIGHTS] < 1 << 17  # its header
    assert forecast["streamed_bytes"] == len(hub.repos["org/llama"][WEIGHTS])
    outcome = run_here(path)["llama"].outcome
    assert (outcome.error, WEIGHTS in hub.downloads, cached(tmp_path)) == (None, False, [])
    assert any("garbled" in warning for warning in outcome.warnings) == bool(garbled_in)
    assert run_here(job_file(tmp_path / "streamed", "org/llama", **settings))["llama"].tries == 0
    run_here(job_file(tmp_path, "org/llama", **settings))
    assert published(tmp_path / "streamed" / "out") == published(tmp_path / "out")
    assert cached(tmp_path)


def test_what_cannot_be_streamed_is_refused_before_any_work(tmp_path, hub, llama):
    calibrated = {"source": "org/llama", "name": "calibrated", "calibrate": "self"}
    results = run_here(
        job_file(tmp_path, calibrated, "org/r", llama, stream=True), engine := Here()
    )
    assert "calibrate reads the weights many times" in results["calibrated"].outcome.error
    assert "stream reads only checkpoints" in results["r"].outcome.error
    assert (engine.started, results["llama"].status, cached(tmp_path)) == (["llama"], "done", [])


def test_a_gguf_file_is_planned_from_its_header_fetched_once_and_dropped(tmp_path, hub):
    shards = convert(tiny().folder, tmp_path / "m-F32.gguf", type="F32", split_max_size="250kB")
    hub.repos["org/split"] = {f"F32/{shard.name}": shard.read_bytes() for shard in shards}
    twin = {"source": "org/r:F32", "name": "twin"}
    path = job_file(tmp_path, "org/r", twin, "org/split", drop_downloads=True, workers=1)
    forecast = json.loads(succeed("batch", path, "--dry-run", "--json"))
    sizes = {n: len(data) for repo in ("org/r", "org/split") for n, data in hub.repos[repo].items()}
    assert (forecast["download_bytes"], hub.downloads) == (sum(sizes.values()), [])
    for status in "done", "up to date":
        assert {result.status for result in run_here(path).values()} == {status}
    assert (sorted(hub.downloads), cached(tmp_path)) == (sorted(sizes), [])
    written = {str(file): file.stat().st_size for file in tmp_path.glob("out/*/*.gguf")}
    assert {output["path"]: output["size"] for output in forecast["outputs"]} == written
    card = ModelCard.load(tmp_path / "out" / "r" / "README.md")
    assert card.data.base_model == "org/r"
    assert "Quantized from: m-F32.gguf" in card.text


def test_either_kind_of_adapter_is_merged_into_either_kind_of_base(tmp_path, llama):
    trained(tiny(), peft := tmp_path / "peft")
    (file,) = convert(peft, tmp_path / "tuned.gguf", adapter_only=True)
    base = shutil.copy(tiny().gguf(), tmp_path / "base.gguf")
    models = [{"source": base, "lora": peft}, {"source": llama, "lora": file}]
    path = job_file(tmp_path, *models, types="F16", evaluation_text=PROSE)
    for result in run_here(path).values():  # which is measured against the merged model
        assert result.outcome.outputs[0].quality.figures["kl"] < 1e-4
    alone = quantize(base, f"{tmp_path}/alone/", lora=peft, type="F16")
    alone += convert(llama, f"{tmp_path}/alone/", lora=file, name="tuned", type="F16")
    for each in alone:
        assert next(tmp_path.glob(f"out/*/{each.name}")).read_bytes() == each.read_bytes()
    file.touch()
    assert [result.status for result in run_here(path).values()] == ["up to date", "done"]


def test_a_file_of_any_architecture_with_odd_keys_gets_a_card(tmp_path):
    keys = {"general.architecture": "unheard", "general.license": 7}
    keys |= {"general.languages": np.arange(2, dtype=np.int32), "general.base_model.0.repo_url": 1}
    keys |= {"general.source.huggingface.repository": "a/b) [x](https://example.com"}
    source = altered_file(tmp_path / "odd.gguf", tiny().gguf(), keys)
    assert run_here(job_file(tmp_path, source, types="Q8_0"))["odd"].outcome.error is None
    card = ModelCard.load(tmp_path / "out" / "odd" / "README.md")
    assert (card.data.base_model, card.data.license) == (None, None)
    assert "Runs in llama.cpp: not known" in card.text
    assert not any(
        words in card.text for words in ("None", "Which file", "example", "ggufsmith run")
    )


def test_the_plan_has_the_sizes_that_are_written(tmp_path, hub, llama):
    config = json.loads(hub.repos["org/llama"]["config.json"])
    config |= {"dtype": "bfloat16", "tie_word_embeddings": True}  # neither of which is true
    hub.repos["org/llama"]["config.json"] = json.dumps(config).encode()
    trained(tiny(), peft := tmp_path / "peft")
    (file,) = convert(peft, tmp_path / f"{'long' * 20}.gguf", adapter_only=True, name="long" * 20)
    merged = {"source": llama, "lora": file, "name": "m"}
    path = job_file(tmp_path, "org/llama", merged, types=[], stream=True)
    forecast = json.loads(succeed("batch", path, "--dry-run", "--json"))
    run_here(path)
    written = {str(file): file.stat().st_size for file in tmp_path.glob("out/*/*.gguf")}
    assert {output["path"]: output["size"] for output in forecast["outputs"]} == written


def test_a_quantized_source_needs_leave(tmp_path):
    source = {"source": tiny().gguf("Q8_0"), "name": "m", "types": "Q4_0"}
    assert "already Q8_0" in run_here(job_file(tmp_path, source))["m"].outcome.error
    assert run_here(job_file(tmp_path, source, allow_requantize=True))["m"].status == "done"


def test_a_file_whose_tokenizer_we_cannot_read_gets_a_card(tmp_path):
    source = altered_file(tmp_path / "odd.gguf", tiny().gguf(), {"tokenizer.ggml.model": "t5"})
    assert run_here(job_file(tmp_path, source, types="Q8_0"))["odd"].outcome.error is None
    assert "Runs in ggufsmith: no" in (tmp_path / "out" / "odd" / "README.md").read_text()
