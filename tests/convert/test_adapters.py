"""Adapters as files of their own, and merged into a GGUF file."""

import shutil

import numpy as np
import pytest

from ggufsmith.checkpoint.adapter.gguf_file import adapter_keys
from ggufsmith.container import Tensor, Weights, read_gguf, write_gguf
from ggufsmith.convert import convert, quantize
from ggufsmith.evaluate.verify import verify
from support import peers
from support.adapters import distance, edit, logits_with, trained
from support.command import attempt, refusal, succeed
from support.edits import load_state, without_weights
from support.measures import mean_kl
from support.mock_hub import mock_hub
from support.running import MOST_KL, altered_file
from support.tiny import IDS, tiny, transformers_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = {"tie_word_embeddings": True}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """PEFT's model, and its folder."""
    folder = tmp_path_factory.mktemp("adapters") / "tuned"
    patterns = {"rank_pattern": {"v_proj": 32}, "alpha_pattern": {"up_proj": 1.5}}
    return trained(tiny(), folder, step=0.05, **patterns), folder


def test_no_weights_of_the_base_are_fetched(tuned, tmp_path):
    model, folder = tuned
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit(copy / "adapter_config.json", base_model_name_or_path="owner/base")
    with mock_hub(tmp_path / "cache") as hub:
        hub.add("owner/base", tiny().folder)
        hub.add("owner/tuned", copy)
        (file,) = convert("owner/tuned", tmp_path, adapter_only=True)
        (same,) = convert("owner/base", tmp_path / "b.gguf", lora="owner/tuned", adapter_only=True)
        assert "model.safetensors" not in hub.downloads
        hub.repos["owner/tuned-GGUF"] = {file.name: file.read_bytes()}
        for lora in ("owner/tuned", "owner/tuned-GGUF", f"owner/tuned-GGUF/{file.name}"):
            found = logits_with(tiny().gguf(), lora)
            assert mean_kl(transformers_logits(model, IDS), found) <= MOST_KL
    assert file.name == "tuned-F32-LoRA.gguf" and file.read_bytes() == same.read_bytes()
    assert read_gguf(file).metadata["general.base_model.0.repo_url"].endswith("/owner/base")


def test_each_type_runs_in_llama_cpp(tuned, tmp_path):
    wanted = transformers_logits(tuned[0], IDS)
    files = convert(tuned[1], tmp_path, adapter_only=True, type="F16,BF16,Q8_0")
    for file, type, most in zip(files, ("F16", "BF16", "Q8_0"), (1e-5, 1e-4, 1e-3), strict=True):
        assert read_gguf(file).tensors["blk.0.attn_v.weight.lora_b"].type.name == type
        assert mean_kl(wanted, logits_with(tiny().gguf(), file, "cpu")) <= most
        assert mean_kl(wanted, peers.stock_logits(tiny().gguf(), IDS, lora=file)) <= most


def test_a_plan_writes_nothing_and_no_file_is_overwritten(tuned, tmp_path):
    command = "convert", tuned[1], "--adapter-only", "-o", tmp_path / "a.gguf"
    assert "attn_q.weight.lora_a" in succeed(*command, "--dry-run") and not list(tmp_path.iterdir())
    succeed(*command)
    assert "--force" in refusal(*command)
    weights = tuned[1] / "adapter_model.safetensors"
    assert "input" in refusal(*command[:-1], weights, "--force")


@pytest.mark.parametrize(
    "options",
    [
        ["-t", "Q4_K_M"],
        ["--size", "1MB"],
        ["--tensor-type", "attn_q=F16"],
        ["--fit", "1GB"],
        ["--stream"],
        ["--imatrix", "x"],
        ["--calibrate", "self"],
        ["--split-max-size", "1MB"],
    ],
)
def test_options_that_are_for_a_model_are_refused(options, tuned, tmp_path):
    line = refusal("convert", tuned[1], "--adapter-only", "-o", tmp_path, *options)
    assert "an adapter alone" in line and (options[0] in line or options[1] in line)


@pytest.mark.parametrize(
    ("name", "changes", "settings", "cause"),
    [
        ("llama", {}, {"use_dora": True}, "use_dora"),
        ("llama", {}, {"trainable_token_indices": [5]}, "trainable_token_indices"),
        ("llama", {}, {"modules_to_save": ["model.norm"]}, "output_norm.weight whole"),
        ("llama", {}, {"modules_to_save": ["lm_head"]}, "output.weight whole"),
        ("llama", {}, {"rows": 520}, "a vocabulary of 520 tokens"),
        ("llama", TIED, {"target_modules": ["lm_head"]}, "output.weight, which llama.cpp cannot"),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}, "where the head is tied"),
        ("qwen2", {}, {"target_modules": ["q_proj"], "lora_bias": True}, "lora_bias"),
        ("qwen2", {}, {"bias": "all"}, "attn_q.bias"),
        ("gpt2", {}, {"target_modules": ["wpe"]}, "would ignore its LoRA of position_embd"),
        ("gemma4", {}, {}, "would ignore its LoRA of per_layer_model_proj"),
        ("opt", {"word_embed_proj_dim": 32}, {}, "only multiplied into token_embd"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_and_merges(
    name, changes, settings, cause, tmp_path
):
    model = trained(tiny(name, **changes), folder := tmp_path / "tuned", step=0.05, **settings)
    line = refusal("convert", folder, "--adapter-only", "-o", tmp_path / "a.gguf")
    assert cause in line and f"convert BASE --lora {folder}" in line
    (merged,) = convert(tiny(name, **changes).folder, tmp_path, lora=folder)
    assert distance(model, merged) <= MOST_KL and not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize(
    ("name", "changes", "tensor", "ignored"),
    [
        ("gpt2", {}, "position_embd", True),
        ("gemma4", {}, "per_layer_model_proj", True),
        ("gemma4", {}, "per_layer_token_embd", True),
        ("llama", TIED, "token_embd", False),
    ],
)
def test_llama_cpp_does_ignore_or_fail_on_those(name, changes, tensor, ignored, tmp_path):
    base = read_gguf(path := tiny(name, **changes).gguf())
    rows, width = base.tensors[f"{tensor}.weight"].shape
    shapes = [(rows, 2), (width, 2)] if "token_embd" in tensor else [(2, width), (rows, 2)]
    names, rng = (f"{tensor}.weight.lora_{x}" for x in "ab"), np.random.default_rng(0)
    tensors = {n: Tensor.of(n, rng.normal(size=s)) for n, s in zip(names, shapes, strict=True)}
    keys = adapter_keys(base.metadata["general.architecture"], 1.0)
    write_gguf(file := tmp_path / "a.gguf", Weights("", keys, tensors))
    for build in ("stock", "llama"):
        if ignored:
            found = peers.stock_logits(path, IDS, build=build, lora=file)
            np.testing.assert_array_equal(found, peers.stock_logits(path, IDS, build=build))
        else:
            with pytest.raises(AssertionError, match="GGML_ASSERT"):
                peers.stock_logits(path, IDS, build=build, lora=file)


def test_pefts_copy_of_a_frozen_head_is_left_out(tmp_path):
    trained(tiny(), folder := tmp_path / "tuned", target_modules=["lm_head"])
    assert b"lm_head.base_layer" in (folder / "adapter_model.safetensors").read_bytes()
    command = "--lora", folder, "--adapter-only", "--dry-run"
    assert attempt("convert", tiny().folder, *command)[::2] == (0, "")
    bare = without_weights(tiny(), tmp_path / "bare")
    assert "taken to be the base's" in attempt("convert", bare, *command).err
    other = tiny(num_hidden_layers=1).folder
    assert load_state(other)["lm_head.weight"].ne(load_state(tiny().folder)["lm_head.weight"]).any()
    assert "holds output.weight whole" in refusal("convert", other, *command)


def test_the_adapters_own_config_and_template(tuned, tmp_path):
    folder = shutil.copytree(tuned[1], tmp_path / "tuned")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    shutil.copy(tiny().folder / "config.json", folder)
    edit(folder / "config.json", max_position_embeddings=4096)
    commands = [
        ("convert", folder, "--adapter-only", "--dry-run"),
        ("run", tiny().gguf(), "a", "-n", 1, "--lora", folder),
    ]
    for command in commands:
        status, _, said = attempt(*command)
        assert status == 0 and "its chat template is not the base's" in said
        assert "is used" not in said
    edit(folder / "config.json", rope_scaling={"rope_type": "linear", "factor": 4.0})
    for command in commands:
        assert "its config.json" in refusal(*command)


def test_a_model_is_no_adapter_and_an_adapter_is_no_model(tuned, tmp_path):
    (file,) = convert(tuned[1], tmp_path, adapter_only=True)
    base = tiny().gguf()
    assert "is a whole model" in refusal("convert", tiny().folder, "--adapter-only")
    assert "GGUF file already" in refusal(
        "convert", tiny().folder, "--lora", file, "--adapter-only"
    )
    assert "is no adapter" in refusal("run", base, "a", "--lora", base)
    inside = tuned[1] / "adapter_model.safetensors"
    assert f"name its folder, {tuned[1]}" in refusal("run", base, "a", "--lora", inside)
    for command in (["run", "a"], ["quantize", "-t", "Q8_0"], ["perplexity", "--text", __file__]):
        assert "this file with --lora" in refusal(command[0], file, *command[1:])
    assert "verify needs a whole model" in refusal("verify", file, "--against", tuned[1])
    assert "name the PEFT adapter" in refusal(
        "verify", base, "--against", tiny().folder, "--lora", file
    )


def test_every_way_to_merge_gives_one_model(tuned, tmp_path):
    model, folder = tuned
    (file,) = convert(folder, tmp_path, adapter_only=True)
    merged = [
        *convert(tiny().folder, tmp_path / "a.gguf", lora=file, name="mine"),
        *quantize(tiny().gguf(), tmp_path / "b.gguf", lora=folder),
    ]
    assert all(distance(model, path) <= 1e-6 for path in merged)
    names = [read_gguf(path).metadata["general.name"] for path in merged]
    assert names == ["mine", "llama + tuned"]
    (small,) = quantize(tiny().gguf(), tmp_path, lora=file, type="Q8_0")
    assert small.name == "tuned-Q8_0.gguf"
    assert verify(small, folder, context=16).proved
    assert not verify(small, tiny().folder, context=16).passed


def test_merging_into_a_quantized_file_must_be_asked_for(tuned, tmp_path):
    command = "quantize", tiny().gguf("Q8_0"), "--lora", tuned[1], "-o", tmp_path / "a.gguf"
    assert "rounding it again may undo the adapter" in refusal(*command, "-t", "Q8_0")
    succeed(*command, "-t", "Q8_0", "--allow-requantize")
    assert distance(tuned[0], tmp_path / "a.gguf") < 0.01


def test_an_adapter_file_merges_into_an_unknown_architecture(tuned, tmp_path):
    (file,) = convert(tuned[1], tmp_path, adapter_only=True)
    named, back = {"general.architecture": "novel"}, {"general.architecture": "llama"}
    base = altered_file(tmp_path / "base.gguf", tiny().gguf(), named)
    lora = altered_file(tmp_path / "lora.gguf", file, named)
    (merged,) = quantize(base, tmp_path / "merged.gguf", lora=lora)
    assert distance(tuned[0], altered_file(tmp_path / "back.gguf", merged, back)) <= 1e-6


@pytest.mark.parametrize("base", ["owner/base", "owner/base-GGUF"])
@pytest.mark.parametrize("lora", ["owner/tuned", "owner/tuned-GGUF"])
def test_every_merge_names_both_sources_and_both_licences(tuned, tmp_path, base, lora):
    with mock_hub(tmp_path / "cache") as hub:
        for repo, folder, card in (
            ("owner/base", tiny().folder, "license: apache-2.0"),
            ("owner/tuned", tuned[1], "license: other\nlicense_name: ours"),
        ):
            hub.add(repo, folder)
            hub.repos[repo]["README.md"] = f"---\n{card}\n---\n".encode()
        (file,) = convert("owner/base", tmp_path / "base-F32.gguf")
        hub.repos["owner/base-GGUF"] = {file.name: file.read_bytes()}
        (file,) = convert("owner/base", tmp_path, lora="owner/tuned", adapter_only=True)
        hub.repos["owner/tuned-GGUF"] = {file.name: file.read_bytes()}
        merge = quantize if base.endswith("GGUF") else convert
        (merged,) = merge(base, tmp_path / "merged.gguf", lora=lora, type="F16")
    keys = read_gguf(merged).metadata
    assert keys["general.license"] == "other AND apache-2.0"
    assert keys["general.license.name"] == "ours AND apache-2.0"
    assert keys["general.source.huggingface.repository"] == "owner/tuned"
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/owner/base"
